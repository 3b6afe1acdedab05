"""Calls an ensemble from code that `torch.compile` is tracing.

Dynamo cannot follow twins and the function mode, so it is given one opaque call, with every tensor
as an argument. The next stage runs that call on fake tensors and records the batched operations.
The call's other arguments hold all that the result depends on, so that Dynamo guards on them.
"""

import dataclasses
import uuid
import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor

from parallel_nets import _compat
from parallel_nets._nests import PerMember
from parallel_nets._stacked import StackedLayer
from parallel_nets._twins import Members

if TYPE_CHECKING:
    from parallel_nets._ensemble import Ensemble

_ENSEMBLES: "weakref.WeakValueDictionary[str, Ensemble]" = weakref.WeakValueDictionary()
_MARK = "parallel_nets.PerMember"
_RECORD = "parallel_nets.record"
_RECORD_CLASSES: dict[str, Any] = {}


def enrol(ensemble: "Ensemble") -> str:
    """A name by which a compiled graph can refer to `ensemble`."""
    token = uuid.uuid4().hex
    _ENSEMBLES[token] = ensemble
    return token


def _tensors(ensemble: "Ensemble") -> list[Tensor]:
    found = [*ensemble.parameters(), *ensemble.buffers()]
    for module in ensemble.modules():
        if isinstance(module, StackedLayer):
            for values in module._blueprint.own.values():
                found += [value for value in values if isinstance(value, Tensor)]
    return found


def _is_mark(value: Any) -> bool:
    return isinstance(value, dict) and _MARK in value


def _opaque(token: str, guards: Any, indices: Any, tensors: list[Tensor], call: Any) -> Any:
    ensemble = _ENSEMBLES[token]
    stand_ins = dict(zip(map(id, _tensors(ensemble)), tensors, strict=True))
    args, kwargs = _compat.tree_map(
        lambda x: PerMember(x[_MARK]) if _is_mark(x) else x, call, is_leaf=_is_mark
    )
    everyone = Members(range(len(ensemble)), stand_ins, compiled=True)
    return _pack(ensemble._compute(everyone, indices, args, kwargs))


def _pack(value: Any) -> Any:
    """An opaque call can return plain containers only, so namedtuples and dataclasses are dicts."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.init]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        names = list(value._fields)
    elif isinstance(value, tuple | list):
        return type(value)(map(_pack, value))
    elif isinstance(value, dict):
        return type(value)({key: _pack(item) for key, item in value.items()})
    else:
        return value
    key = f"{_RECORD}{id(type(value))}"
    _RECORD_CLASSES[key] = type(value)
    return {key: {name: _pack(getattr(value, name)) for name in names}}


def _unpack(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)([_unpack(item) for item in value])
    if not isinstance(value, dict):
        return value
    items = {key: _unpack(item) for key, item in value.items()}
    for key, fields in items.items():
        if isinstance(key, str) and key.startswith(_RECORD):
            return _RECORD_CLASSES[key](**fields)
    return type(value)(items)


def compiled_call(ensemble: "Ensemble", indices: list[int] | None, args: Any, kwargs: Any) -> Any:
    guards = (StackedLayer._edition[0], [module.training for module in ensemble.modules()])
    call = _compat.tree_map(
        lambda x: {_MARK: x.value} if isinstance(x, PerMember) else x, (args, kwargs)
    )
    tensors = _tensors(ensemble)
    return _unpack(_compat.call_opaquely(_opaque, ensemble._token, guards, indices, tensors, call))
