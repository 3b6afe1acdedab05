"""Calls an ensemble from code that `torch.export` is tracing with `strict=True`.

As in `compiled`, Dynamo gets one call that the next stage traces into. Export keeps only tensors
and plain constants in that graph, so nests travel as a flat list of leaves and a `Form`.

The decorators here import Dynamo, which is slow, so this module is imported only while it traces.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from parallel_nets._base.arguments import PerMember
from parallel_nets._paths import compiled
from parallel_nets._paths.engine import Root
from parallel_nets._storage.selection import Members

# ("leaf", position), ("constant", value), or (a class's key, the names of its parts, their forms).
Form: TypeAlias = tuple[Any, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_constant: Callable[[_Function], _Function] = torch.compiler.assume_constant_result
_in_graph: Callable[[_Function], _Function] = torch.compiler.allow_in_graph
_OUTPUT_FORMS: dict[str, Form] = {}  # by token: that of the call that was traced last


class _Kept:
    """Has classes and forms as attributes. Dynamo would not see entries that a dict gains."""


@_constant
def is_exporting() -> bool:
    """Asked outside Dynamo, some releases of which answer True under `torch.compile` too."""
    return torch.compiler.is_exporting()


@_constant
def _is_dataclass(kind: type) -> bool:
    """Asked outside Dynamo, some releases of which cannot ask it of a built-in class."""
    return dataclasses.is_dataclass(kind)


@_constant
def _keep(value: Any) -> str:
    key = f"kept_{id(value)}"
    setattr(_Kept, key, value)
    return key


@_constant
def _keep_output_form(token: str) -> str:
    return _keep(_OUTPUT_FORMS.pop(token))


def _flatten(value: Any, leaves: list[Any]) -> Form:
    names: tuple[Any, ...] | None = None
    if isinstance(value, Tensor | torch.SymInt | torch.SymFloat):
        leaves.append(value)
        return "leaf", len(leaves) - 1
    if isinstance(value, PerMember):
        parts = [value.value]
    elif isinstance(value, dict):
        names, parts = tuple(value), list(value.values())
    elif isinstance(value, tuple | list):
        parts = list(value)
    elif _is_dataclass(type(value)):
        names = tuple([field.name for field in dataclasses.fields(value) if field.init])
        parts = [getattr(value, name) for name in names]
    else:
        return "constant", value
    return _keep(type(value)), names, tuple([_flatten(part, leaves) for part in parts])


def _unflatten(form: Form, leaves: Any) -> Any:
    if form[0] == "leaf":
        return leaves[form[1]]
    if form[0] == "constant":
        return form[1]
    kind, names = getattr(_Kept, form[0]), form[1]
    parts = [_unflatten(part, leaves) for part in form[2]]
    if names is None:
        return kind(*parts) if kind is PerMember or hasattr(kind, "_fields") else kind(parts)
    fields = dict(zip(names, parts, strict=True))
    return kind(fields) if issubclass(kind, dict) else kind(**fields)


@_in_graph
def _recorded(token: str, tensors: list[Tensor], form: Form, leaves: list[Any]) -> Any:
    ensemble = compiled.enrolled(token)
    pairs = zip((*ensemble.parameters(), *ensemble.buffers()), tensors, strict=True)
    everyone = Members(range(ensemble._size), {id(own): given for own, given in pairs})
    outputs: list[Any] = []
    output = ensemble._compute(everyone, *_unflatten(form, leaves))
    _OUTPUT_FORMS[token] = _flatten(output, outputs)
    return tuple(outputs)


def exported_call(
    ensemble: Root, indices: list[int] | None, args: Any, kwargs: Any, method: str
) -> Any:
    leaves: list[Any] = []
    form = _flatten((indices, args, kwargs, method), leaves)
    tensors = [*ensemble.parameters(), *ensemble.buffers()]
    outputs = _recorded(ensemble._token, tensors, form, leaves)
    return _unflatten(getattr(_Kept, _keep_output_form(ensemble._token)), outputs)
