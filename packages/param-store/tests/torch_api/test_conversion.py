"""`from_torch` and `to_torch`, against torch's layers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import param_store as ps
from helpers import FLAT, IDS, LOOKUPS, OFFSETS
from param_store import optim

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ALL = torch.arange(10)


def stock_with(**options):
    """Its padding row is not zero, as in any model that initialises its weights itself."""
    layer = (nn.EmbeddingBag if "mode" in options else nn.Embedding)(10, 5, **options)
    nn.init.normal_(layer.weight, generator=torch.Generator().manual_seed(0))
    return layer


def convert(layer, store, name="t", **options):
    kind = ps.EmbeddingBag if isinstance(layer, nn.EmbeddingBag) else ps.Embedding
    return kind.from_torch(layer, store, name, **options)


@pytest.mark.parametrize(("options", "args"), LOOKUPS)
def test_a_converted_layer_trains_as_torchs_and_converts_back(local, options, args):
    stock = stock_with(**options)
    ours = convert(stock, local, optimizer=optim.SGD(0.1))
    optimizers = ps.StoreOptimizer(ours), torch.optim.SGD(stock.parameters(), 0.1)
    for _ in range(3):
        outputs = ours(*args), stock(*args)
        torch.testing.assert_close(*outputs)
        for output, optimizer in zip(outputs, optimizers, strict=True):
            optimizer.zero_grad()
            output.square().sum().backward()
            optimizer.step()
    back = ours.to_torch(ALL)
    assert (type(back), repr(back)) == (type(stock), repr(stock))
    torch.testing.assert_close(back.weight, stock.weight)
    torch.testing.assert_close(back(*args), stock(*args))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_dtype_and_every_bit_are_kept(store, dtype):
    stock = stock_with(dtype=dtype, padding_idx=-1)
    ours = convert(stock, store)
    for layer in (ours, ours.to_torch(ALL)):
        torch.testing.assert_close(layer(ALL), stock(ALL), rtol=0, atol=0)
    assert (len(ours.table), ours.table.step, ours.persistent) == (10, 0, True)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_freezing_and_training_mode_are_kept(local, frozen, training):
    ours = convert(stock_with(sparse=True).requires_grad_(not frozen).train(training), local)
    for layer in (ours, ours.to_torch(ALL)):
        assert (layer(IDS).requires_grad, layer.training) == (not frozen, training)


def test_neither_way_shares_memory_or_draws_random_numbers(local):
    stock = stock_with(padding_idx=0)
    weight, random = stock.weight.detach().clone(), torch.get_rng_state()
    ours = convert(stock, local)
    stock.weight.data.zero_()
    ours.to_torch(ALL).weight.data.zero_()
    assert torch.equal(ours(ALL), weight)
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("fresh", [nn.init.zeros_, nn.init.ones_])
def test_a_padding_row_comes_back_with_the_state(local, persistent, fresh):
    saved = convert(stock_with(padding_idx=0), local, persistent=persistent)
    fresh((restarted := stock_with(padding_idx=0)).weight)
    resumed = convert(restarted, local, persistent=persistent)
    resumed.load_state_dict(saved.state_dict())
    assert torch.equal(resumed(IDS), saved(IDS))


def test_a_zero_padding_row_needs_no_entry_and_comes_back_too(local):
    stock = nn.Embedding(10, 5, padding_idx=0)
    assert convert(stock, local, persistent=False).state_dict() == {}
    resumed = convert(stock_with(padding_idx=0), ps.connect())
    resumed.load_state_dict(convert(stock, local).state_dict())
    assert torch.equal(resumed(IDS), stock(IDS))


def test_a_table_that_exists_keeps_its_rows(store):
    first = convert(stock_with(), store, optimizer=optim.Adam(0.1))
    first.table.push([3, 77], torch.ones(2, 5))
    before = first.state_dict()
    for again in (nn.Embedding(20, 5), nn.Embedding(10, 5, device="meta")):
        torch.testing.assert_close(convert(again, store).state_dict(), before, rtol=0, atol=0)
    for layer, options, difference in (
        (nn.Embedding(10, 6), {}, "dim=5, not 6"),
        (stock_with(dtype=torch.float64), {}, "dtype='float32', not 'float64'"),
        (stock_with(), {"optimizer": optim.SGD()}, "optimizer=Adam"),
    ):
        with pytest.raises(ValueError, match=f"already exists with {difference}"):
            convert(layer, store, **options)


def test_an_empty_table_that_exists_is_pointed_out(local):
    local.table("t", 5)
    with pytest.warns(RuntimeWarning, match="did not take the layer's weight"):
        assert len(convert(stock_with(), local).table) == 0


def test_ranks_that_race_all_get_one_ranks_weights(remote, cluster):
    layers = [nn.Embedding(3000, 8) for _ in range(3)]

    def rank(layer):
        with ps.connect(cluster.addresses) as store:
            return convert(layer, store).table.pull(torch.arange(3000), create=False)

    with ThreadPoolExecutor(3) as pool:
        seen = list(pool.map(rank, layers))
    assert any(all(torch.equal(rows, layer.weight) for rows in seen) for layer in layers)


def test_a_read_only_client_attaches(remote, cluster):
    convert(stock := stock_with(), remote)
    with ps.connect(cluster.addresses, read_only=True) as store:
        assert torch.equal(convert(nn.Embedding(10, 5), store)(ALL), stock.weight)
        with pytest.raises(PermissionError):
            convert(stock, store, "other")


class Scaled(nn.Embedding):
    def forward(self, input):
        return 2 * super().forward(input)


class Marked(torch.Tensor):
    pass


def altered(change):
    change(layer := stock_with())
    return layer


def with_weight(weight):
    return altered(lambda layer: setattr(layer, "weight", nn.Parameter(weight)))


REFUSED = {
    "max_norm=1.5": lambda: stock_with(max_norm=1.5),
    "max_norm=1 and scale_grad_by_freq=True": lambda: stock_with(
        mode="sum", max_norm=1, scale_grad_by_freq=True
    ),
    r"its own forward \(Scaled\)": lambda: Scaled(10, 5),
    r"its own forward \(Embedding\)": lambda: altered(lambda x: setattr(x, "forward", abs)),
    "forward hooks": lambda: altered(lambda x: x.register_forward_hook(print)),
    "backward hooks": lambda: altered(lambda x: x.register_full_backward_hook(print)),
    "gradient hooks": lambda: altered(lambda x: x.weight.register_hook(print)),
    "pruning": lambda: prune.l1_unstructured(stock_with(), "weight", 0.5),
    "a parametrization": lambda: parametrizations.weight_norm(stock_with()),
    r"tensors \['scale'\]": lambda: altered(lambda x: x.register_buffer("scale", torch.ones(1))),
    "weight of type Marked": lambda: with_weight(torch.ones(10, 5).as_subclass(Marked)),
    "dtype torch.complex64": lambda: stock_with(dtype=torch.complex64),
    "must be finite": lambda: with_weight(torch.full((10, 5), torch.inf)),
    "meta device": lambda: nn.Embedding(10, 5, device="meta"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_we_lack_is_refused_by_name_and_makes_no_table(local, message):
    with pytest.raises(ValueError, match=message):
        convert(REFUSED[message](), local)
    assert local.stats() == {}


def test_a_subclass_that_only_initialises_is_taken(local):
    class Ones(nn.Embedding):
        def reset_parameters(self):
            nn.init.ones_(self.weight)

    assert convert(Ones(10, 5), local)(ALL).eq(1).all()


def test_wrong_arguments_are_named_and_make_no_table(local):
    stock = stock_with()
    for message, arguments, options in (
        (
            "layer must be an nn.Embedding, got EmbeddingBag",
            (stock_with(mode="sum"), local, "t"),
            {},
        ),
        ("store must come from", (stock, ps.connect().table("t", 5), "t"), {}),
        ("name must be a str", (stock, local, None), {}),
        ("persistent must be a bool", (stock, local, "t"), {"persistent": "yes"}),
        ("optimizer must be made by", (stock, local, "t"), {"optimizer": torch.optim.SGD}),
    ):
        with pytest.raises(TypeError, match=message):
            ps.Embedding.from_torch(*arguments, **options)
    assert local.stats() == {}


def test_to_torch_orders_rows_as_the_ids_and_stores_none(store):
    layer = ps.EmbeddingBag(store.table("t", 5), "mean", padding_idx=-7)
    ids = torch.tensor([2**62, 5, -7, 5, 0, 1, 2, 3, -(2**63), 4])
    plain = layer.to_torch(ids.tolist())
    assert (plain.padding_idx, len(layer.table)) == (2, 0)
    assert not plain.weight[2].any()
    torch.testing.assert_close(plain(FLAT, OFFSETS), layer(ids[FLAT], OFFSETS))
    assert layer.to_torch(range(3)).padding_idx is None
    assert layer.to_torch([]).weight.shape == (0, 5)


def test_to_torch_refuses_ids_that_make_no_layer(local):
    bag = ps.EmbeddingBag(local.table("t", 5), padding_idx=0)
    with pytest.raises(ValueError, match=r"ids must have one dimension, got shape \[\]"):
        bag.to_torch(10)
    with pytest.raises(TypeError, match="ids must be integers"):
        bag.to_torch([0.5])
    with pytest.raises(ValueError, match=r"padding_idx 0 once.*got it 2 times"):
        bag.to_torch([0, 1, 0])


EXPORTS = {
    "export": lambda model: torch.export.export(model, (IDS,)),
    "strict export": lambda model: torch.export.export(model, (IDS,), strict=True),
    "fx": torch.fx.symbolic_trace,
    "trace": lambda model: torch.jit._trace.trace(model, IDS),
    "script": lambda model: torch.jit._script.script(model),
}


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("options", [{}, {"mode": "sum"}])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("way", EXPORTS)
@pytest.mark.slow
def test_every_export_points_to_to_torch_and_then_works(local, way, persistent, options):
    layer = convert(stock_with(**options), local, persistent=persistent)
    model = nn.Sequential(layer, nn.Linear(5, 1))
    with pytest.raises(RuntimeError, match=r"put layer.to_torch\(ids\) in the place"):
        EXPORTS[way](model)
    (plain := copy.deepcopy(model))[0] = layer.to_torch(ALL)
    exported = EXPORTS[way](plain)
    exported = exported.module() if "export" in way else exported
    torch.testing.assert_close(exported(IDS), model(IDS))
