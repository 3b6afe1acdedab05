"""`compare`: an ensemble of a user's models, against a loop over them and against `vmap`."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parallel_nets._base.arguments import PerMember, as_method, entry_point, map_members
from parallel_nets._base.compare import as_ignored
from parallel_nets._base.member_axis import batch_first
from parallel_nets._base.tables import is_tensor_mapping
from parallel_nets._ensemble import Ensemble
from spec_core.comparing.differences import Difference, difference, unknown, worst
from spec_core.comparing.generators import aside, draws, seeded
from spec_core.comparing.models import Run, copy_of, rows
from spec_core.comparing.report import Comparison
from spec_core.comparing.trial import Trial, Watch
from spec_core.containers import map_leaves


class _Call(NamedTuple):
    method: str
    args: Any
    kwargs: dict[str, Any]
    ignore: tuple[str, ...]


def compare(
    members: Iterable[nn.Module],
    /,
    *args: Any,
    ignore: Iterable[str] = (),
    method: str | None = None,
    **kwargs: Any,
) -> Comparison:
    """Calls copies of `members` as an `Ensemble`, and as torch would. Print the result.

    `ignore` is `Ensemble`'s, `method` is that of `Ensemble.call`, and the rest go to the members.
    """
    if isinstance(members, nn.Sequential | nn.ModuleDict) or not isinstance(members, Iterable):
        raise TypeError(f"members must be a list of modules, got {type(members).__name__}")
    call = _Call("" if method is None else as_method(method), args, kwargs, as_ignored(ignore))
    models = list(members)
    with aside():
        first = _batched(models, call)[1]
        with Watch(models):
            first.forward()  # so that whatever an ensemble refuses is refused first, in its words
        notes, checked = [], models
        if any(model.training for model in models) and _is_random(models, call):
            checked = [copy_of(model, "members").eval() for model in models]
            notes.append("Results were compared in eval(), since training draws random numbers.")
        forward, training = _differences(checked, call)
        if training and (untied := _untied(models)):
            training = untied
            notes.append("Run a shared part once, before the ensemble, and pass in its output.")
        ensemble, ours = _batched(models, call)
        peers = {"a loop": _looped(models, call, list)[1], **_mapped(models, call)}
        found = rows(ours, peers, forward, training)
    if any(row.method in ("loop", "partly looped") for row in ensemble.plan()):
        notes.append("Not all of the model is batched; an Ensemble's plan() says why.")
    return Comparison(found, notes)


def _is_random(models: list[nn.Module], call: _Call) -> bool:
    return draws(_looped(models, call, list)[1].forward)


def _untied(models: list[nn.Module]) -> Difference | None:
    """A parameter that several members train together, of which an ensemble gives each a copy."""
    holders: dict[int, nn.Module] = {}
    for index, model in enumerate(models):
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and holders.setdefault(id(parameter), model) is not model:
                where = f"member {index}'s {name!r}, which is shared, but not in an ensemble"
                return Difference(False, math.inf, where)
    return None


def _differences(models: list[nn.Module], call: _Call) -> tuple[Difference, Difference | None]:
    trial = Trial(models, lambda: _looped(models, call, list)[1])
    ours, theirs = _batched(models, call)[1], _looped(models, call, _stacked)[1]
    forward = difference(seeded(ours.forward), seeded(theirs.forward), "output")
    (ensemble, ours), (copies, theirs) = _batched(models, call), _looped(models, call, _stacked)
    training = difference(seeded(ours.train), seeded(theirs.train), "output")
    stacked = {name: _gradient(p) for name, p in ensemble.named_parameters()}
    for index, model in enumerate(copies):
        own = {name: _gradient(p) for name, p in model.named_parameters()}
        share = {name: gradient[index] for name, gradient in stacked.items()}
        training = worst(training, difference(share, own, f"member {index}'s gradient"))
    forward, training = trial.judged(forward), trial.judged(training)
    if not (forward.equal and training.equal) and _is_random(models, call):
        forward = training = unknown("the output is random even in eval()")
    return forward, training if theirs.has_gradients else None


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()


def _batched(models: list[nn.Module], call: _Call) -> tuple[Ensemble, Run]:
    ensemble = Ensemble(models, ignore=call.ignore)
    args, kwargs = copy_of(call[1:3], "the arguments")
    head = (ensemble, call.method) if call.method else ()
    target: Callable[..., Any] = Ensemble.call if call.method else ensemble
    return ensemble, Run(lambda: target(*head, *args, **kwargs), ensemble.parameters())


def _looped(
    models: list[nn.Module], call: _Call, join: Callable[[list[Any]], Any]
) -> tuple[list[nn.Module], Run]:
    copies = [copy_of(model, "members") for model in models]
    targets = [entry_point(model, call.method) if call.method else model for model in copies]
    shares = [copy_of(_share(call[1:3], i), "the arguments") for i in range(len(models))]

    def loop() -> Any:
        return join([f(*args, **kwargs) for f, (args, kwargs) in zip(targets, shares, strict=True)])

    return copies, Run(loop, (p for model in copies for p in model.parameters()))


def _share(arguments: Any, index: int) -> Any:
    """The arguments of one member."""

    def own(leaf: Any) -> Any:
        return None if leaf is None else leaf.unbind(min(leaf.ndim - 1, 1))[index].contiguous()

    def pick(leaf: Any) -> Any:
        is_own = isinstance(leaf, PerMember)
        return map_leaves(own, leaf.value, is_leaf=is_tensor_mapping) if is_own else leaf

    return map_leaves(pick, arguments)


def _stacked(outputs: list[Any]) -> Any:
    def stack(*leaves: Any) -> Any:
        return torch.stack(leaves) if isinstance(leaves[0], Tensor) else leaves[0]

    return batch_first(map_members(stack, outputs), len(outputs))


class _Calling(nn.Module):
    """`functional_call` reaches only `forward`."""

    def __init__(self, model: nn.Module, method: str) -> None:
        super().__init__()
        self.model, self.target = model, entry_point(model, method)

    def forward(self, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.target(*args, **kwargs)


def _mapped(models: list[nn.Module], call: _Call) -> dict[str, Run]:
    """torch's own recipe for ensembles, if it takes this model and these arguments."""
    callers = [_Calling(copy_of(model, "members"), call.method) for model in models]
    args, kwargs = copy_of(call[1:3], "the arguments")
    axes = [1 if isinstance(arg, PerMember) else None for arg in args]
    args = [arg.value if isinstance(arg, PerMember) else arg for arg in args]

    def one(state: Any, *own: Any) -> Any:
        return torch.func.functional_call(callers[0], state, (own, kwargs))

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # such as that it falls back to a loop
            state = torch.func.stack_module_state(callers)
            mapped = torch.vmap(one, (0, *axes), randomness="different")
            run = Run(lambda: mapped(state, *args), state[0].values())
            run.forward()
            run.train()
    except Exception:
        return {}
    return {"vmap": run}
