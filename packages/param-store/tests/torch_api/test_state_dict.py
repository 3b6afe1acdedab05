"""A persistent layer's table goes through `state_dict` and comes back whole."""

import copy
import json
import runpy
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from torch import nn

import param_store as ps
from helpers import FIXTURES, OPTIMIZERS, train
from param_store import optim

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

IDS = torch.arange(-40, 40)
STATE_V1 = FIXTURES / "state-v1"
v1 = SimpleNamespace(**runpy.run_path(str(STATE_V1 / "write.py")))


def layer_on(store=None, optimizer=OPTIMIZERS[4], dim=4, name="t", **options):
    table = (store or ps.connect()).table(name, dim, optimizer, **options)
    return ps.Embedding(table, persistent=True)


def trained(*args, **options):
    train((layer := layer_on(*args, **options)).table)
    return layer


def rows_of(layer):
    return layer.table.pull(IDS, create=False)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def through_torch(state, file):
    torch.save(state, file)
    return torch.load(file, weights_only=True)


def through_safetensors(state, file):
    safetensors.torch.save_file(state, file)
    return safetensors.torch.load_file(file)


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_training_goes_on_bit_for_bit(optimizer, dtype, through, tmp_path):
    options = {"dtype": dtype, "admit_after": 2, "max_idle_steps": 3, "max_rows": 20}
    unbroken, resumed = trained(None, optimizer, **options), layer_on(None, optimizer, **options)
    train(resumed.table, range(20, 23), span=90)
    resumed.load_state_dict(through(unbroken.state_dict(), tmp_path / "state"))
    assert_same(train(resumed.table, range(6, 14)), train(unbroken.table, range(6, 14)))
    assert_same(resumed.state_dict(), unbroken.state_dict())
    assert unbroken.state_dict()["table_counts"][[0, 1, 3]].all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_run_moves_to_three_shards_and_back(remote, local, dtype):
    options = {"dtype": dtype, "admit_after": 2, "max_idle_steps": 3}
    unbroken, sharded = trained(local, **options), layer_on(remote, **options)
    sharded.load_state_dict(unbroken.state_dict())
    assert_same(train(sharded.table, range(6, 12)), train(unbroken.table, range(6, 12)))
    assert remote.stats() == local.stats()
    assert all(local.stats()["t"][key] for key in ("rows", "waiting", "evicted_idle"))
    assert_same(sharded.state_dict(), unbroken.state_dict())
    (back := layer_on(**options)).load_state_dict(sharded.state_dict())
    assert_same(train(back.table, range(12, 15)), train(unbroken.table, range(12, 15)))


def test_the_entries_hold_what_torch_would(local):
    layer = layer_on(local, optim.AdamW(0.1), 2, initializer="ones", admit_after=2)
    weight = nn.Parameter(torch.ones(2, 2))
    weight.grad = torch.tensor([[1.0, 2], [3, 4]])
    (adam := torch.optim.AdamW([weight], 0.1)).step()
    layer.table.assign([9, -3], torch.ones(2, 2))
    layer.table.push([9, 5, -3], [[3.0, 4], [7, 7], [1, 2]])
    state = layer.state_dict()
    header = json.loads(bytes(state.pop("table_header").tolist()))
    assert (header["version"], header["settings"]["dim"]) == (1, 2)
    moments = [adam.state[weight][key] for key in ("exp_avg", "exp_avg_sq")]
    torch.testing.assert_close(state.pop("table_rows"), weight.detach())
    torch.testing.assert_close(state.pop("table_slots"), torch.cat(moments, 1))
    assert {key: value.tolist() for key, value in state.items()} == {
        "table_step": 1,
        "table_counts": [2, 1, 0, 0],
        "table_ids": [-3, 9],
        "table_touched": [1, 1],
        "table_waiting_ids": [5],
        "table_waiting_touched": [1],
        "table_waiting_counts": [1],
    }


@pytest.mark.parametrize("file", ["state.pt", "state.safetensors"])
def test_version_1_opens_and_trains_on(store, file):
    load = torch.load if file == "state.pt" else safetensors.torch.load_file
    (model := v1.make(store)).load_state_dict(saved := load(STATE_V1 / file))
    assert model.state_dict().keys() == saved.keys()
    assert_same(
        v1.train(model, range(6, 11)), safetensors.torch.load_file(STATE_V1 / "later.safetensors")
    )


def test_a_state_is_a_snapshot_that_loads_again_and_again(store):
    layer, other = trained(store), trained(store, name="other")
    best, then = layer.state_dict(), rows_of(layer)
    kept = copy.deepcopy(best)
    others = train(other.table, range(6, 8))
    for _ in range(3):
        assert not torch.equal(train(layer.table, range(6, 9), span=80)[40:120], then)
        layer.load_state_dict(best)
        assert_same((rows_of(layer), layer.state_dict(), best), (then, kept, kept))
    best["table_rows"].zero_()
    assert_same((rows_of(layer), rows_of(other)), (then, others))


def test_entries_are_plain_and_share_no_memory():
    state = trained(admit_after=2).state_dict()
    assert {(type(v), v.is_contiguous(), v.requires_grad) for v in state.values()} == {
        (torch.Tensor, True, False)
    }
    assert len({value.untyped_storage().data_ptr() for value in state.values()}) == len(state)
    assert all(value.untyped_storage().nbytes() == value.nbytes for value in state.values())


@pytest.mark.parametrize("steps", [0, 3])
def test_empty_entries_may_be_left_out(store, steps):
    source, target = layer_on(None, optim.SGD(0.1)), trained(store, optim.SGD(0.1))
    train(source.table, range(steps))
    target.load_state_dict({k: v for k, v in source.state_dict().items() if v.numel()})
    assert_same(target.state_dict(), source.state_dict())


def test_the_state_decides_what_unseen_ids_read():
    source, target = trained(seed=1, initializer="normal", init_scale=2), layer_on(seed=2)
    target.load_state_dict(source.state_dict())
    assert_same(train(target.table, span=99), train(source.table, span=99))


def test_a_table_keeps_its_name_and_rate(local):
    source, target = trained(local), layer_on(local, optim.Adam(0.003), name="other")
    target.load_state_dict(source.state_dict())
    assert (target.table.name, target.table.optimizer) == ("other", optim.Adam(0.003))
    for key in ("table_ids", "table_rows", "table_slots", "table_step"):
        assert_same(target.state_dict()[key], source.state_dict()[key])


def test_another_optimizer_takes_the_rows_with_fresh_slots():
    adagrad = optim.Adagrad(0.1, initial_accumulator_value=0.3)
    source, target = trained(), layer_on(None, adagrad)
    with pytest.warns(RuntimeWarning, match=r"with fresh slots.*own optimizer=Adagrad.*not Adam"):
        target.load_state_dict(source.state_dict())
    weight = nn.Parameter(rows_of(source))
    weight.grad = torch.ones_like(weight)
    torch.optim.Adagrad([weight], 0.1, initial_accumulator_value=0.3).step()
    target.table.push(IDS, weight.grad)
    torch.testing.assert_close(rows_of(target), weight.detach())


def test_other_limits_are_named_and_kept(local):
    source, target = trained(admit_after=3), layer_on(local)
    with pytest.warns(RuntimeWarning, match="keeps its own admit_after=1, not 3"):
        target.load_state_dict(source.state_dict())
    assert local.stats()["t"]["waiting"] == 0
    assert_same(rows_of(target), rows_of(source))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_table_of_another_dtype_casts_the_rows(dtype):
    source, target = trained().state_dict(), layer_on(dtype=dtype)
    target.load_state_dict(source)
    assert_same(target.table.pull(source["table_ids"]), source["table_rows"].to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_state_whose_floats_were_narrowed_loads_and_warns_of_its_slots(dtype):
    state, target = trained().state_dict(), layer_on()
    cast = {k: v.to(dtype) if v.is_floating_point() else v for k, v in state.items()}
    with pytest.warns(RuntimeWarning, match=f"slots of table 't' were cast to {dtype}"):
        target.load_state_dict(cast)
    assert_same(target.table.pull(state["table_ids"]), cast["table_rows"].float())
    target.load_state_dict(cast | {"table_slots": state["table_slots"]})


def test_casting_the_model_leaves_its_state_exact():
    source, target = trained(), layer_on().half()
    target.load_state_dict(source.state_dict())
    assert_same(target.state_dict(), source.state_dict())
    assert_same(target.eval()(IDS), rows_of(source).half())


def test_rows_may_be_filtered_reordered_and_strided():
    state, target = trained().state_dict(), layer_on()
    per_row = ["table_ids", "table_touched", "table_rows", "table_slots"]
    target.load_state_dict(state | {key: state[key].flip(0)[::2] for key in per_row})
    for key in per_row:
        assert_same(target.state_dict()[key], state[key].flip(0)[::2].flip(0))


def test_one_diverged_row_does_not_cost_the_state():
    source, target = layer_on(None, optim.SGD(1e30)), layer_on(None, optim.SGD(1e30))
    source.table.push([1, 2], [[1e30] * 4, [0.0] * 4])
    target.load_state_dict(source.state_dict())
    assert target.table.pull([1, 2]).isfinite().all(1).tolist() == [False, True]


def header(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def changed(key, change):
    return lambda state: state | {key: change(state[key])}


def without(*keys):
    return lambda state: {k: v for k, v in state.items() if k not in keys}


DAMAGES = {
    "table_header must be torch.uint8.*only the floating": lambda s: {k: s[k].float() for k in s},
    "table_ids must be torch.int64": changed("table_ids", torch.Tensor.double),
    "must be distinct": changed("table_ids", torch.zeros_like),
    r"table_rows must have shape \[\d+, 4\], got": changed("table_rows", lambda rows: rows[1:]),
    "table_rows must hold data": changed("table_rows", lambda rows: rows.to("meta")),
    "table_rows must be a plain dense": changed("table_rows", torch.Tensor.to_sparse),
    "table_step must be a plain dense": changed("table_step", int),
    "must be 0 or more": changed("table_step", torch.neg),
    "must be finite": changed("table_rows", lambda rows: rows.double() * 1e300),
    "table_header is damaged": changed("table_header", lambda text: text[:-1]),
    "has version 2, and this release reads 1": changed(
        "table_header", lambda _: header('{"version": 2}')
    ),
    "table_header is missing": without("table_header"),
    "table_slots is missing": without("table_slots"),
    "table_ids is missing": without("table_ids", "table_touched", "table_rows", "table_slots"),
    "the state has dim 5, and the table 4": lambda _: trained(dim=5).state_dict(),
    r"weight must have shape \[n, 4\], got \[3, 5\]": lambda _: {"weight": torch.ones(3, 5)},
    "rows must be finite": lambda _: {"weight": torch.full((3, 4), torch.nan)},
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(store, message):
    train((target := layer_on(store)).table, range(2))
    before = target.state_dict()
    with pytest.raises(RuntimeError, match=f"table 't'.*{message}"):
        target.load_state_dict(DAMAGES[message](trained().state_dict()), strict=False)
    assert_same(target.state_dict(), before)


def test_a_warning_that_is_an_error_changes_nothing():
    target = trained(None, optim.SGD(0.1))
    before = target.state_dict()
    with pytest.raises(RuntimeWarning):
        target.load_state_dict(trained().state_dict())
    assert_same(target.state_dict(), before)


def test_a_state_without_rows_has_missing_keys():
    model = nn.Sequential(trained())
    before = model.state_dict()
    with pytest.raises(RuntimeError, match=r'Missing key.*"0.table_rows"'):
        model.load_state_dict({})
    assert model.load_state_dict({}, strict=False) == (list(before), [])
    assert_same(model.state_dict(), before)


def test_a_layer_that_is_not_persistent_leaves_the_rows_and_says_so(local):
    state, target = trained().state_dict(), ps.Embedding(local.table("t", 4))
    with pytest.warns(RuntimeWarning, match="persistent=False and leaves them"):
        assert target.load_state_dict(state, strict=False) == ([], list(state))
    assert target.load_state_dict({"weight": torch.ones(3, 4)}, strict=False) == ([], ["weight"])
    assert len(target.table) == 0


def test_a_stray_key_is_unexpected():
    state = trained().state_dict() | {"table_extra": torch.ones(1), "weight": torch.ones(1, 4)}
    assert layer_on().load_state_dict(state, strict=False) == ([], ["table_extra", "weight"])


@pytest.mark.parametrize("padding", [0.0, 0.5])
def test_a_checkpoint_of_torchs_layer_loads(store, padding):
    old = nn.Sequential(nn.Embedding(10, 4, padding_idx=2), nn.Linear(4, 1))
    old[0].weight.data[2] = padding
    table = trained(store).table
    new = nn.Sequential(ps.Embedding(table, padding_idx=2, persistent=True), nn.Linear(4, 1))
    new.load_state_dict(old.state_dict())
    assert_same(new(torch.arange(10)), old(torch.arange(10)))
    assert (len(table), table.step) == (10, 0)
    assert not new.state_dict()["0.table_slots"].any()


def test_a_read_only_store_takes_only_the_rows_that_it_has(remote, cluster):
    writer = trained(remote)
    earlier = writer.state_dict()
    with ps.connect(cluster.addresses, read_only=True) as store:
        reader = ps.Embedding(store.table("t"), persistent=True)
        reader.load_state_dict(earlier)
        later = train(writer.table)
        with pytest.raises(PermissionError, match="other rows than table 't'"):
            reader.load_state_dict(earlier)
        assert_same(rows_of(reader), later)


def test_a_load_voids_what_was_prefetched(store):
    layers = ps.EmbeddingCollection({"x": (layer := trained(store))})
    state, then = layers.state_dict(), rows_of(layer)
    train(layer.table)
    layers.prefetch({"x": IDS})
    layers.load_state_dict(state)
    assert_same(layers({"x": IDS})["x"], then)


def test_persistent_is_checked_and_fixed(local):
    with pytest.raises(TypeError, match="persistent must be a bool, got 1"):
        ps.EmbeddingBag(local.table("t", 4), persistent=1)
    with pytest.raises(AttributeError):
        layer_on().persistent = False
