"""What `StoreOptimizer` saves and loads, and tables that change under it."""

import io
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import param_store as ps
from helpers import FIXTURES
from param_store import optim
from twin_models import Net, assert_same, loss_of, rows_of, twins

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:TypedStorage"
)
either_way = pytest.mark.parametrize("has_dense", [False, True])


def made(store, has_dense, **options):
    model = Net(store, **options)
    dense = torch.optim.Adam(model.parameters()) if has_dense else None
    return model, ps.StoreOptimizer(model, dense=dense)


def train(model, optimizer, steps=range(2)):
    for step in steps:
        loss_of(model, step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        model.zero_grad()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def users_group(optimizer):
    return next(group for group in optimizer.param_groups if group.get("table") == "users")


@either_way
def test_a_state_of_another_step_is_reported_unless_the_store_came_first(
    store, tmp_path, has_dense
):
    model, optimizer = made(store, has_dense)
    train(model, optimizer)
    state = through_a_file(optimizer.state_dict())
    store.save(tmp_path)
    train(model, optimizer, [0])
    with pytest.warns(RuntimeWarning, match="was at step 2.*is at step 3") as said:
        optimizer.load_state_dict(state)
    assert [warning.filename for warning in said] == [__file__] * 2
    store.load(tmp_path)
    optimizer.load_state_dict(state)
    assert "table_step_v1" not in users_group(optimizer)


@either_way
def test_no_step_is_checked_for_an_older_state_or_a_persistent_table(local, has_dense):
    model, optimizer = made(local, has_dense)
    older, marked = optimizer.state_dict(), optimizer.state_dict()
    for group in older["param_groups"][-2:]:
        del group["table_step_v1"]
    _, persistent = made(local, has_dense, persistent=True)
    unmarked = persistent.state_dict()
    train(model, optimizer)
    for loader, state in (optimizer, older), (optimizer, unmarked), (persistent, marked):
        users_group(loader)["lr"] = 0.0
        loader.load_state_dict(state)
        assert users_group(loader)["lr"] == 0.5


@either_way
def test_a_state_outlives_its_store(has_dense):
    with ps.connect() as store:
        _, optimizer = made(store, has_dense)
    optimizer.load_state_dict(optimizer.state_dict())
    assert users_group(optimizer)["lr"] == 0.5


@pytest.mark.parametrize("older", [False, True])
def test_dcp_load_does_not_take_the_templates_step_for_the_checkpoints(local, tmp_path, older):
    model, optimizer = made(local, has_dense=False)
    train(model, optimizer)
    users_group(optimizer)["lr"] = 0.25
    state = optimizer.state_dict()
    if older:
        for group in state["param_groups"]:
            del group["table_step_v1"]
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    local.save(tmp_path / "rows")
    with ps.connect() as store:
        _, resumed = made(store, has_dense=False)
        dcp.load(loaded := resumed.state_dict(), checkpoint_id=tmp_path / "dcp")
        store.load(tmp_path / "rows")
        resumed.load_state_dict(loaded)
    assert users_group(resumed)["lr"] == 0.25


@pytest.mark.parametrize(
    "wrap", [lambda x: x, partial(torch.compile, backend="eager")], ids=["plain", "wrapped"]
)
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("dense", [torch.optim.Adam, torch.optim.SGD])
def test_a_run_resumes_from_a_distributed_checkpoint(local, tmp_path, dense, flat, wrap):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def state_of(model, optimizer):
        pair = get_state_dict(wrap(model), optimizer, options=options)
        return dict(zip(["model_state_dict", "optim_state_dict"], pair, strict=True))

    unbroken, _ = twins(local, dense, optim.Adam(0.1))
    train(*unbroken)
    for group in unbroken[1].param_groups:
        group["lr"] = 0.25
    dcp.save(state_of(*unbroken), checkpoint_id=tmp_path / "dcp")
    local.save(tmp_path / "rows")
    with ps.connect() as store:
        resumed, _ = twins(store, dense, optim.Adam(0.1))
        dcp.load(state := state_of(*resumed), checkpoint_id=tmp_path / "dcp")
        store.load(tmp_path / "rows")
        set_state_dict(wrap(resumed[0]), resumed[1], **state, options=options)
        for side in unbroken, resumed:
            train(*side, range(2, 4))
        assert_same(resumed, unbroken, rtol=0, atol=0)


def test_a_distributed_checkpoint_without_its_rows_is_reported(local, tmp_path):
    model, optimizer = made(local, has_dense=True)
    train(model, optimizer)
    dcp.save({"optimizer": get_state_dict(model, optimizer)[1]}, checkpoint_id=tmp_path)
    model, optimizer = made(ps.connect(), has_dense=True)
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"optimizer": state}, checkpoint_id=tmp_path)
    with pytest.warns(RuntimeWarning, match="was at step 2.*is at step 0"):
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def test_a_state_that_does_not_fit_changes_neither_side(local):
    model, optimizer = made(local, has_dense=True)
    rows_alone, dense_alone = ps.StoreOptimizer(model), torch.optim.Adam(model.head.parameters(), 9)
    users_group(rows_alone)["lr"] = 9
    with pytest.raises(ValueError, match=r"groups for the 2 tables \['users', 'items'\], got 0"):
        optimizer.load_state_dict(dense_alone.state_dict())
    with pytest.raises(ValueError, match="different number of parameter groups"):
        optimizer.load_state_dict(rows_alone.state_dict())
    assert [group["lr"] for group in optimizer.param_groups] == [1e-3, 0.5, 0.5]


@either_way
def test_a_stored_state_with_marks_of_version_1_loads(local, has_dense):
    state = torch.load(FIXTURES / "optimizer-states-v1.pt", weights_only=True)[has_dense]
    model, optimizer = made(local, has_dense)
    with pytest.warns(RuntimeWarning, match="was at step 2.*is at step 0"):
        optimizer.load_state_dict(state)
    assert users_group(optimizer)["lr"] == 0.25
    steps = [slots["step"] for slots in optimizer.state.values()]
    assert steps == ([2, 2] if has_dense else [])
    assert step_size(model, optimizer) == 0.25


def step_size(model, optimizer):
    before = rows_of(model.users)[0, 0]
    model.users(torch.tensor(0)).sum().backward()
    optimizer.step()
    return pytest.approx((before - rows_of(model.users)[0, 0]).item(), abs=1e-6)


@either_way
def test_a_load_that_changes_a_tables_optimizer_changes_its_group(local, tmp_path, has_dense):
    with ps.connect() as other:
        _, saved = made(other, has_dense, rows=optim.SGD(0.25))
        users_group(saved)["lr"] = 0.125
        state = saved.state_dict()
        other.save(tmp_path)
    for order, rate in (["store"], 0.25), (["store", "state"], 0.125), (["state", "store"], 0.125):
        with ps.connect() as store:
            model, optimizer = made(store, has_dense)
            for part in order:
                if part == "state":
                    optimizer.load_state_dict(state)
                else:
                    with pytest.warns(RuntimeWarning, match="optimizer=SGD"):
                        store.load(tmp_path)
            assert step_size(model, optimizer) == rate


@either_way
def test_configure_gives_the_group_the_new_options(store, has_dense):
    model, optimizer = made(store, has_dense, rows=optim.SGD(0.5))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    model.users.table.configure(optimizer=optim.SGD(0.25))
    assert step_size(model, optimizer) == 0.25
    scheduler.step()
    model.users.table.configure(max_rows=1000)
    assert step_size(model, optimizer) == 0.125
    model.users.table.configure(optimizer=optim.Adagrad(0.75))
    assert step_size(model, optimizer) == 0.75
    assert "momentum" not in users_group(optimizer)
    model.users.table.configure(optimizer=optim.SGD(0.5))
    users_group(optimizer)["lr"] /= 8
    assert step_size(model, optimizer) == 0.0625


@either_way
def test_a_dropped_table_stops_only_a_step_that_has_its_gradient(store, has_dense):
    model, optimizer = made(store, has_dense)
    loss_of(model, 0).backward()
    head = model.head.weight.clone()
    store.drop("items")
    with pytest.raises(KeyError, match="items"):
        optimizer.step()
    assert model.users.table.step == 0
    assert torch.equal(model.head.weight, head)
    optimizer.load_state_dict(optimizer.state_dict())
    assert step_size(model, optimizer) == 0.5
