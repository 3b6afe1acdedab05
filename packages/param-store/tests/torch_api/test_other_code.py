"""The layers among torch's other parts give torch's results, or say why they cannot."""

import copy
import itertools
import json
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import param_store as ps
from helpers import traced
from param_store import optim

IDS = torch.tensor([11, 12])
STEP_FILES = ("store_optimizer.py", "pushing.py", "table_group.py", "gradients.py")


def layer_on(store, name="t", optimizer=None, **options):
    optimizer = optimizer or optim.SGD(lr=1.0)
    return ps.Embedding(store.table(name, 2, optimizer, **{"initializer": "ones"} | options))


class Hashed(ps.Embedding):
    def forward(self, input):
        return 8 * super().forward(input % 10)


def hooked(layer):
    layer.register_forward_hook(lambda layer, args, output: 3 * output)
    return layer


def prehooked(layer):
    layer.register_forward_pre_hook(lambda layer, args: args[0] + 100)
    return layer


def patched(layer):
    layer.forward = lambda ids, original=layer.forward: original(-ids)
    return layer


@pytest.mark.parametrize("change", [lambda x: Hashed(x.table), hooked, prehooked, patched])
def test_a_collection_runs_what_its_layers_run_alone(store, change):
    alone, inside = (change(layer_on(store, name)) for name in ("alone", "inside"))
    collection = ps.EmbeddingCollection({"x": inside, "plain": layer_on(store)})
    collection.prefetch({"x": IDS, "plain": IDS})
    outputs = [alone(IDS), collection({"x": IDS, "plain": IDS})["x"]]
    assert torch.equal(*outputs)
    sum(outputs).sum().backward()
    ps.StoreOptimizer(nn.ModuleList([alone, collection])).step()
    around = torch.arange(-20, 120)
    assert torch.equal(*(x.table.pull(around, create=False) for x in (alone, inside)))
    assert len(inside.table) == 2


def test_a_hook_on_the_output_leaves_a_prefetch_in_use(local):
    collection = ps.EmbeddingCollection({"x": hooked(layer_on(local))})
    with torch.no_grad():
        collection.prefetch({"x": IDS})
    collection["x"].table.push(IDS, torch.ones(2, 2))
    assert collection({"x": IDS})["x"].tolist() == [[3, 3], [3, 3]]


@pytest.mark.parametrize("collected", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, None])
def test_a_call_that_cannot_train_evicts_nothing(local, mode, collected):
    layer = layer_on(local, max_rows=100).requires_grad_(mode is not None)
    layer.table.push(torch.arange(64), torch.ones(64, 2))
    collection, many = ps.EmbeddingCollection({"x": layer}), torch.arange(1000, 2000)
    with (mode or torch.enable_grad)():
        output = collection({"x": many})["x"] if collected else layer(many)
    assert output.eq(1).all()
    assert len(layer.table) == 64
    assert not layer.table.pull(torch.arange(64)).any()


def test_a_prefetch_for_validation_evicts_nothing(local):
    collection = ps.EmbeddingCollection({"x": layer_on(local, max_rows=10)})
    collection["x"].table.push(IDS, torch.ones(2, 2))
    collection.prefetch(many := {"x": torch.arange(100, 200)})
    with torch.no_grad():
        assert collection(many)["x"].eq(1).all()
    assert not collection["x"].table.pull(IDS).any()


def passes(layer, count, after=lambda: None):
    for _ in range(count):
        layer(IDS).sum().backward()
        after()


def test_rows_without_an_optimizer_are_reported_once(local):
    layer = layer_on(local)
    stepped = copy.deepcopy(layer)
    ps.StoreOptimizer(stepped)
    for unowned in (layer, copy.deepcopy(stepped)):
        with pytest.warns(
            RuntimeWarning, match="'t' are not being trained.*StoreOptimizer"
        ) as said:
            passes(unowned, 10)
        assert len(said) == 1


@pytest.mark.parametrize("calls", [["zero_grad"], ["zero_grad", "step"]])
def test_an_optimizer_that_never_gets_a_gradient_is_reported(local, calls):
    layer = layer_on(local)
    optimizer = ps.StoreOptimizer(layer)
    with pytest.warns(RuntimeWarning, match="not being trained.*Call step"):
        passes(layer, 130, lambda: [getattr(optimizer, name)() for name in calls])


@pytest.mark.parametrize("clipped", [False, True])
def test_a_long_accumulation_is_not_called_untrained_and_hides_no_later_loss(local, clipped):
    layer = layer_on(local)
    optimizer = ps.StoreOptimizer(nn.ModuleList([copy.deepcopy(layer), layer]))
    passes(layer, 1, optimizer.zero_grad)
    with pytest.warns(RuntimeWarning, match="129 backward passes are waiting.*call step") as said:
        passes(layer, 200, lambda: clipped and optimizer.clip_grad_norm_([], 1e9))
    assert len(said) == 1
    optimizer.step()
    passes(layer, 200)
    optimizer.step()
    assert layer.table.pull([11]).tolist() == [[-399, -399]]
    with pytest.warns(RuntimeWarning, match="not being trained"):
        passes(layer, 130, optimizer.zero_grad)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: layer,
        nn.Sequential,
        lambda layer: torch.compile(nn.Sequential(layer), backend="eager"),
        lambda layer: lambda ids: ps.EmbeddingCollection({"x": layer})({"x": ids})["x"],
    ],
)
def test_untrained_rows_are_reported_at_the_users_line(local, wrap):
    with pytest.warns(RuntimeWarning, match="not being trained") as said:
        passes(wrap(layer_on(local)), 4)
    assert [warning.filename for warning in said] == [__file__]


def test_accumulation_and_reading_are_not_reported(local):
    layer = layer_on(local)
    passes(layer, 1, layer.zero_grad)
    optimizer = ps.StoreOptimizer(layer)
    for count in (100, 128, 128):
        passes(layer, count)
        optimizer.step()
    for _ in range(200):
        layer(IDS)
    assert layer.table.pull([11]).tolist() == [[-355, -355]]


def test_saliency_and_training_by_hand_are_not_reported(local):
    passes(layer_on(local).eval(), 10)
    layer = layer_on(local)
    passes(layer, 10, lambda: layer.table.push(IDS, torch.ones(2, 2)))
    assert layer.table.step == 10


def two_ranks(rank, folder):
    import warnings

    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=2)
    alone, _ = dist.new_subgroups(1)
    found = []
    for group in (None, dist.group.WORLD, alone):
        layer = layer_on(ps.connect())
        optimizer = ps.StoreOptimizer(layer, process_group=group)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for _ in range(2):
                layer(torch.tensor([rank])).sum().backward()
                optimizer.step()
        found.append(([str(w.message)[:20] for w in said], layer.table.pull([0, 1])[:, 0].tolist()))
    own = [-1, 1] if rank == 0 else [1, -1]
    assert found == [(["each of the 2 ranks "], own), ([], [0, 0]), ([], own)]
    dist.destroy_process_group()


@pytest.mark.slow
def test_ranks_whose_rows_would_drift_apart_are_told(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(two_ranks, (tmp_path,), nprocs=2)


@pytest.mark.parametrize("strict", [False, True])
def test_export_names_the_layer(local, strict):
    layer = layer_on(local)
    for model, ids in (
        (nn.Sequential(layer), IDS),
        (ps.EmbeddingCollection({"x": layer}), {"x": IDS}),
    ):
        with pytest.raises(RuntimeError, match=r"param_store's Embedding\w* cannot be exported"):
            torch.export.export(model, (ids,), strict=strict)


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_a_trace_would_keep_the_examples_rows_and_is_refused(local):
    bag = ps.EmbeddingBag(layer_on(local).table, "max").requires_grad_(False)
    with pytest.raises(RuntimeError, match="EmbeddingBag cannot be exported or traced"):
        torch.jit._trace.trace(bag, IDS[None], check_trace=False)


def test_get_state_dict_refuses_the_optimizer_by_name_and_leaves_it_working(local):
    model = nn.Sequential(layer_on(local), nn.Linear(2, 1))
    optimizer = ps.StoreOptimizer(model)
    passes(model[0], 1)
    with pytest.raises(TypeError, match="got a StoreOptimizer"):
        get_state_dict(model, [torch.optim.Adam(model.parameters()), optimizer])
    assert model[0].table.step == 0
    assert optimizer.param_groups[0]["params"][0].grad is None
    optimizer.step()
    assert not model[0].table.pull(IDS).any()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("dense", [torch.optim.Adam, torch.optim.SGD])
def test_set_state_dict_refuses_the_optimizer_by_name_and_leaves_it_working(
    local, dense, flat, frozen
):
    model = nn.Sequential(layer_on(local), nn.Linear(2, 1, bias=False))
    ours, theirs = ps.StoreOptimizer(model), dense(model.parameters())
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    weights, state = get_state_dict(model, theirs, options=options)
    passes(model[0], 1)
    model[0].requires_grad_(not frozen)
    with pytest.raises(TypeError, match=r"^set_state_dict .* got a StoreOptimizer.*load_state_d"):
        set_state_dict(model, [theirs, ours], model_state_dict=weights, optim_state_dict=state)
    assert model[0].table.step == 0
    ours.step()
    assert not model[0].table.pull(IDS).any()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
@pytest.mark.parametrize("release_0_1", [False, True])
def test_its_own_state_goes_through_a_distributed_checkpoint(local, tmp_path, release_0_1):
    model = nn.Sequential(layer_on(local), nn.Linear(2, 1))
    state = ps.StoreOptimizer(model).state_dict()
    state["param_groups"][0]["lr"] = 0.25
    if release_0_1:
        del state["param_groups"][0]["row_optimizer"]
    dcp.save(state, checkpoint_id=tmp_path)
    optimizer = ps.StoreOptimizer(model)
    dcp.load(loaded := optimizer.state_dict(), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, optimizer, loaded)
    assert (optimizer.param_groups[0]["lr"], model[0].table.step) == (0.25, 0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (optim.Adam(weight_decay=0.01), optim.AdamW()),
        (optim.AdamW(weight_decay=0), optim.Adam()),
        (optim.Adagrad(), optim.RowWiseAdagrad()),
        (optim.Adam(betas=(0.5, 0.9)), optim.Adam()),
        (optim.SGD(), optim.SGD(momentum=0.9)),
    ],
)
def test_a_swap_between_optimizers_with_the_same_options_is_reported(local, tmp_path, old, new):
    with ps.connect() as other:
        state = json.loads(json.dumps(ps.StoreOptimizer(layer_on(other, "t", old)).state_dict()))
        other.save(tmp_path)
    optimizer, name = ps.StoreOptimizer(layer_on(local, "t", new)), type(old).__name__
    with pytest.warns(RuntimeWarning, match=rf"another optimizer, {name}\(") as said:
        optimizer.load_state_dict(state)
    assert [warning.filename for warning in said] == [__file__]
    with pytest.warns(RuntimeWarning, match=rf"gives table 't' optimizer={name}\("):
        local.load(tmp_path)
    optimizer.load_state_dict(state)  # the table now has that optimizer


def test_scheduled_options_are_no_swap(local):
    layer = layer_on(local, optimizer=optim.AdamW())
    old, new = ps.StoreOptimizer(layer), ps.StoreOptimizer(layer)
    old.param_groups[0].update(lr=0.5, betas=(0.8, 0.9), weight_decay=0.0)
    for optimizer in new, copy.deepcopy(new):
        optimizer.load_state_dict(old.state_dict())
        assert optimizer.state_dict()["param_groups"][0]["betas"] == (0.8, 0.9)
    assert new.param_groups[0].keys() == old.param_groups[0].keys()


def test_an_older_state_of_another_optimizer_is_known_by_its_options(local):
    state = ps.StoreOptimizer(layer_on(local)).state_dict()
    del state["param_groups"][0]["row_optimizer"]
    with pytest.warns(RuntimeWarning, match=r"one without \['betas', 'eps'\]"):
        ps.StoreOptimizer(layer_on(local, "b", optim.Adam())).load_state_dict(state)


def test_an_optimizers_state_follows_the_tables_names(local):
    a, b = layer_on(local, "a", optim.SGD(lr=2.0)), layer_on(local, "b", optim.Adam(lr=0.5))
    state = ps.StoreOptimizer(nn.ModuleList([a, b, copy.deepcopy(b)])).state_dict()
    turned = ps.StoreOptimizer(nn.ModuleList([b, copy.deepcopy(b), a]))
    with pytest.warns(RuntimeWarning, match="scheduler's state goes by position"):
        turned.load_state_dict(state)
    assert [(g["table"], g["lr"]) for g in turned.param_groups] == [("b", 0.5), ("a", 2.0)]
    shifted = ps.StoreOptimizer(nn.ModuleList([b, copy.deepcopy(b), layer_on(local, "new")]))
    with pytest.warns(RuntimeWarning, match="scheduler's state goes by position"):
        shifted.load_state_dict(state)
    assert shifted.param_groups[0]["lr"] == 0.5
    renamed = ps.StoreOptimizer(layer_on(local, "c"))
    renamed.load_state_dict(ps.StoreOptimizer(a).state_dict())
    assert [(g["table"], g["lr"]) for g in renamed.param_groups] == [("c", 2.0)]
    with pytest.warns(RuntimeWarning, match="'b' has Adam.*another optimizer"):
        ps.StoreOptimizer(b).load_state_dict(renamed.state_dict())


def test_a_bad_gradient_for_one_store_changes_no_other(local):
    layers = nn.ModuleList([layer_on(local), layer_on(ps.connect())])
    (layers[0](IDS) + torch.nan * layers[1](IDS)).sum().backward()
    with pytest.raises(ValueError, match="gradients"):
        ps.StoreOptimizer(layers).step()
    assert [layer.table.step for layer in layers] == [0, 0]


def interrupt_at(line, call):
    """Whether `call` came to its `line`-th line in the optimizer's own code."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(STEP_FILES):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    try:
        with traced(trace):
            call()
    except KeyboardInterrupt:
        return True
    return False


@pytest.mark.parametrize("method", ["step", "zero_grad", "clip"])
def test_an_interrupt_leaves_the_gradients_of_all_tables_or_of_none(local, method):
    a, b = layer_on(local, "a"), layer_on(local, "b")
    layers = nn.ModuleList([a, b, copy.deepcopy(a), copy.deepcopy(b)])
    optimizer = ps.StoreOptimizer(layers)
    call = getattr(optimizer, method, lambda: optimizer.clip_grad_norm_([], 100))
    for line in itertools.count():
        ids = torch.tensor([line])
        sum(layer(ids) for layer in layers).sum().backward()
        interrupted = interrupt_at(line, call)
        optimizer.step()
        moved = {1 - layer.table.pull(ids)[0, 0].item() for layer in (a, b)}
        assert moved == {2} or (moved == {0} and method != "clip")
        if not interrupted:
            break
    assert line > 10


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        lambda x: [x, x],
        lambda x: [np.uint64(x[0]), *x[1:]],
        lambda x: np.array(x, "O"),
    ],
)
def test_unsigned_hashes_are_taken_by_their_bits_in_any_container(local, form):
    table = local.table("t", dim=2)
    got = table.pull(form([2**63 + 5, 1, -2, 2**64 - 1]))
    assert torch.equal(got, table.pull(torch.tensor([5 - 2**63, 1, -2, -1])).expand_as(got))
    assert len(table) == 4


@pytest.mark.parametrize("ids", [[2**64, 1], [-(2**63) - 1], [1.0, 2], [1, None], ["1"]])
def test_what_is_no_64_bit_integer_is_refused(local, ids):
    with pytest.raises(TypeError, match="ids must be integers"):
        local.table("t", dim=2).pull(ids)


def test_padding_may_be_an_unsigned_hash(local):
    layer = ps.Embedding(layer_on(local).table, padding_idx=2**64 - 1)
    assert layer(torch.tensor([2**64 - 1, 3], dtype=torch.uint64)).tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("kind", ["step_pre_hook", "step_post_hook"])
@pytest.mark.parametrize("is_global", [False, True])
def test_step_hooks_run_once_until_they_are_removed(local, kind, is_global):
    optimizer, calls = ps.StoreOptimizer(ps.Embedding(local.table("t", 1))), []
    module = sys.modules["torch.optim.optimizer"]
    register = getattr(
        *(module, f"register_optimizer_{kind}") if is_global else (optimizer, f"register_{kind}")
    )
    with register(lambda given, *_: calls.append(given)):
        optimizer.step()
    optimizer.step()
    assert calls == [optimizer]


def test_the_profiler_shows_the_step(local):
    optimizer = ps.StoreOptimizer(ps.Embedding(local.table("t", 1)))
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#StoreOptimizer.step" in [event.name for event in profile.function_events]
