"""`compare`: a user's model with its embedding layers in a store, against the model as it is."""

import contextlib
import dataclasses
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from param_store._base.optimizers import FTRL, SGD, Adagrad, Adam, RowOptimizer
from param_store._store import Store, connect
from param_store._torch.layers import Embedding, EmbeddingBag, StoreLayer
from param_store._torch.store_optimizer import StoreOptimizer
from spec_core.comparing.differences import Difference, difference, worst
from spec_core.comparing.generators import aside, seeded
from spec_core.comparing.models import Run, copy_of, rows
from spec_core.comparing.report import Comparison
from spec_core.comparing.trial import Trial

_Layer = nn.Embedding | nn.EmbeddingBag
_SMALL_TABLE = 1 << 20  # values; up to here torch's dense gradients may be the faster
_STILL = 1e-12  # a rate at which the timed steps go nowhere


def compare(
    model: nn.Module,
    /,
    *args: Any,
    optimizer: RowOptimizer | None = None,
    store: Store | None = None,
    **kwargs: Any,
) -> Comparison:
    """Runs `model(*args, **kwargs)` on two copies, one with its tables in `store`.

    `optimizer` is the rows'. Without `store`, the tables are in this process.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(optimizer := SGD() if optimizer is None else optimizer, RowOptimizer):
        raise TypeError(
            f"optimizer must be an instance of one of param_store.optim's, got {optimizer!r}"
        )
    if not isinstance(store, Store | None):
        raise TypeError(f"store must come from param_store.connect(), got {store!r}")
    _check_layers(model)
    with aside(), contextlib.ExitStack() as stack:
        trial = Trial([model], lambda: _Copy(model, args, kwargs))
        ours, theirs = _Copy(model, args, kwargs), _Copy(model, args, kwargs)
        moved = ours.move_to(stack.enter_context(connect()) if store is None else store, stack)
        theirs.make_sparse(lambda layer: True)
        with _named(moved):
            forward = difference(seeded(ours.forward), seeded(theirs.forward), "output")
            training = _step_difference(ours, theirs, moved)
        forward, training = trial.judged(forward), training and trial.judged(training)

        for layer in moved.values():
            layer.table.configure(optimizer=dataclasses.replace(optimizer, lr=_STILL))  # type: ignore[call-arg]
        ours.optimizers = [StoreOptimizer(ours.holder)]
        peers = {theirs.step_as(optimizer): theirs}
        if any(layer.weight.numel() <= _SMALL_TABLE for layer in theirs.layers.values()):
            mixed = _Copy(model, args, kwargs)
            mixed.make_sparse(lambda layer: layer.weight.numel() > _SMALL_TABLE)
            peers[mixed.step_as(optimizer)] = mixed
        # torch's sparse optimizers warn unless they are told whether to check.
        with torch.sparse.check_sparse_tensor_invariants(False):
            return Comparison(rows(ours, peers, forward, training))


@contextlib.contextmanager
def _named(moved: dict[str, Any]) -> Iterator[None]:
    """Says which of the user's layers an error is about, since they never saw its replacement."""
    try:
        yield
    except (AttributeError, ValueError) as error:
        for name, layer in moved.items():
            if isinstance(error, AttributeError) and error.obj is layer:
                raise ValueError(
                    f"{name}.{error.name} is read by the model, and a layer in a store has none; "
                    "expected a model that only calls the layer"
                ) from error
            if layer.table.name in str(error):
                raise ValueError(f"{name}: {error}") from error
        raise


def _check_layers(model: nn.Module) -> None:
    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, StoreLayer):  # its copy would share the table, and train it
            raise ValueError(
                f"{name} is in a store already; expected a model on torch's embedding layers alone"
            )
    layers = {name: x for name, x in model.named_modules() if isinstance(x, _Layer)}
    if not layers:
        raise ValueError(
            "model must hold an nn.Embedding or an nn.EmbeddingBag, "
            f"got a {type(model).__name__} with none"
        )
    holders = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    for name, layer in layers.items():
        if holders[id(layer.weight)] > 1:
            raise ValueError(
                f"model's layer {name!r} shares its weight with another layer, which a table in a "
                "store cannot do; compare a model in which it does not"
            )


class _Copy(Run):
    """A copy of the model, whose `train` ends with a step of the tables alone."""

    def __init__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        own, args, kwargs = copy_of((model, args, kwargs), "model and its arguments")
        holder = self.holder = nn.ModuleDict({"model": own})  # the model may itself be a layer
        super().__init__(lambda: holder["model"](*args, **kwargs), own.parameters())
        self.layers = {name: x for name, x in holder.named_modules() if isinstance(x, _Layer)}
        self.optimizers: list[torch.optim.Optimizer] = []

    def train(self) -> Any:
        output = super().train()
        for optimizer in self.optimizers:
            optimizer.step()
        return output

    def move_to(self, store: Store, stack: contextlib.ExitStack) -> dict[str, Any]:
        """Replaces the layers by ours, whose tables last until `stack` closes."""
        made: dict[str, Any] = {}
        for name, layer in self.layers.items():
            kind: Any = Embedding if isinstance(layer, nn.Embedding) else EmbeddingBag
            table = f"compare-{uuid.uuid4().hex}"
            try:
                made[name] = kind.from_torch(layer, store, table, optimizer=SGD(), persistent=False)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from error
            stack.callback(store.drop, table)
        ours = {id(layer): made[name] for name, layer in self.layers.items()}
        for path, module in list(self.holder.named_modules(remove_duplicate=False)):
            if id(module) in ours:
                self.holder.set_submodule(path, ours[id(module)])
        return made

    def make_sparse(self, wanted: Callable[[_Layer], bool]) -> None:
        for layer in self.layers.values():
            layer.sparse = wanted(layer) and getattr(layer, "mode", "") != "max"

    def step_as(self, optimizer: RowOptimizer) -> str:
        """Takes torch's nearest optimizers, and returns a name for this contender."""
        kinds = {layer.sparse for layer in self.layers.values()}
        for sparse in kinds:
            weights = [layer.weight for layer in self.layers.values() if layer.sparse == sparse]
            self.optimizers.append(_nearest(optimizer, weights, sparse=sparse))
        gradients = " and ".join(sorted("sparse" if sparse else "dense" for sparse in kinds))
        rule = type(self.optimizers[0]).__name__.removeprefix("Sparse")
        return f"torch with {gradients} {rule}"


def _nearest(
    optimizer: RowOptimizer, weights: Iterable[Tensor], *, sparse: bool
) -> torch.optim.Optimizer:
    if isinstance(optimizer, Adam):
        if sparse:
            return torch.optim.SparseAdam(weights, _STILL)
        return torch.optim.Adam(weights, _STILL, fused=True)
    kind = torch.optim.Adagrad if isinstance(optimizer, Adagrad | FTRL) else torch.optim.SGD
    return kind(weights, _STILL)


def _step_difference(ours: _Copy, theirs: _Copy, moved: dict[str, Any]) -> Difference | None:
    """Of the outputs, the parameters' gradients, and the rows after one large step of SGD."""
    stepper = StoreOptimizer(ours.holder)
    found = [difference(seeded(ours.train), seeded(theirs.train), "output")]
    if not theirs.has_gradients:
        return None
    dense = {name: p.grad for name, p in ours.holder["model"].named_parameters()}
    stock = {name: theirs.holder["model"].get_parameter(name).grad for name in dense}
    found.append(difference(dense, stock, "gradient"))

    expected = {}
    groups = {group["table"]: group for group in stepper.param_groups}
    for name, layer in theirs.layers.items():
        if layer.weight.grad is not None:
            gradient = layer.weight.grad.to_sparse(1).coalesce()
            ids, change = gradient.indices()[0], gradient.values()
            before = layer.weight.detach()[ids]
            # The rows move by as much as they are large, so that no error hides in their rounding.
            rate = (_largest(before) or 1) / (_largest(change) or 1)
            groups[moved[name].table.name]["lr"] = rate
            expected[name] = ids, before - rate * change
    stepper.step()
    for name, (ids, wanted) in expected.items():
        got = moved[name].to_torch(ids).weight
        found.append(difference(got, wanted, f"the rows of {name}"))
    return worst(*found)


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0
