"""Calls an ensemble from code that `torch.compile` is tracing.

Dynamo cannot follow `RealModules` and the function mode, so it gets one opaque call, with every
tensor as an argument. The next stage runs that call on fake tensors and records the operations.
The call's other arguments hold all that the result depends on, so that Dynamo guards on them.
"""

import dataclasses
import functools
import uuid
import weakref
from typing import Any

import torch
from torch import Tensor

from parallel_nets._base import compat
from parallel_nets._base.arguments import PerMember, leaves
from parallel_nets._base.outputs import PARTS
from parallel_nets._paths.engine import Root
from parallel_nets._storage.blueprint import BaseLayer
from parallel_nets._storage.selection import Members

_ENSEMBLES: weakref.WeakValueDictionary[str, Root] = weakref.WeakValueDictionary()
_MARK = "parallel_nets.PerMember"
_NONE = "parallel_nets.None"  # older releases of torch refuse None in an opaque call
_RECORD = "parallel_nets.record"
_RECORD_CLASSES: dict[str, Any] = {}


def enrol(ensemble: Root) -> str:
    """A name by which a compiled graph can refer to `ensemble`."""
    token = uuid.uuid4().hex
    _ENSEMBLES[token] = ensemble
    return token


def enrolled(token: str) -> Root:
    return _ENSEMBLES[token]


def original(ensemble: Root) -> Root:
    """The ensemble itself, where `torch.export` has put a proxy in its place."""
    return _ENSEMBLES.get(ensemble._token, ensemble)


def _tensors(ensemble: Root) -> list[Tensor]:
    found = [*ensemble.parameters(), *ensemble.buffers()]
    for module in ensemble.modules():
        if isinstance(module, BaseLayer):
            for values in module._blueprint.own.values():
                found += [value for value in values if isinstance(value, Tensor)]
    return found


def _is_mark(value: Any) -> bool:
    return isinstance(value, dict) and (_MARK in value or _NONE in value)


def _encode(leaf: Any) -> Any:
    if isinstance(leaf, PerMember):
        return {_MARK: compat.tree_map(_encode, leaf.value)}
    return {_NONE: ()} if leaf is None else leaf


def _decode(leaf: Any) -> Any:
    if not _is_mark(leaf):
        return leaf
    if _NONE in leaf:
        return None
    return PerMember(compat.tree_map(_decode, leaf[_MARK], is_leaf=_is_mark))


def _opaque(token: str, guards: Any, tensors: list[Tensor], call: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():  # the graph broke here, and Dynamo is trying again
        return compat.call_eagerly(_opaque, token, guards, tensors, call)
    ensemble = _ENSEMBLES[token]
    ensemble._engine.edits.follow(ensemble.modules())
    pairs = zip(_tensors(ensemble), tensors, strict=True)
    stand_ins = {id(own): given for own, given in pairs if given is not own}
    traced = any(isinstance(x, Tensor) and compat.is_traced(x) for x in leaves((tensors, call)))
    everyone = Members(range(ensemble._size), stand_ins, compiled=traced)
    return _pack(ensemble._compute(everyone, *compat.tree_map(_decode, call, is_leaf=_is_mark)))


def _pack(value: Any) -> Any:
    """An opaque call can return plain containers only, so records and distributions are dicts."""
    make: Any = type(value)
    if isinstance(value, PARTS):
        names, make = list(vars(value)), functools.partial(_with_fields, make)
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.init]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        names = list(value._fields)
    elif isinstance(value, tuple | list):
        return type(value)(map(_pack, value))
    elif isinstance(value, dict):
        return type(value)({key: _pack(item) for key, item in value.items()})
    else:
        return _encode(value)
    key = f"{_RECORD}{id(type(value))}"
    _RECORD_CLASSES.setdefault(key, make)
    return {key: {name: _pack(getattr(value, name)) for name in names}}


def _with_fields(kind: type, /, **fields: Any) -> Any:
    part: Any = object.__new__(kind)
    for name, value in fields.items():
        setattr(part, name, value)
    return part


def _unpack(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)([_unpack(item) for item in value])
    if not isinstance(value, dict):
        return value
    if _NONE in value:
        return None
    items = {key: _unpack(item) for key, item in value.items()}
    for key, fields in items.items():
        if isinstance(key, str) and key.startswith(_RECORD):
            return _RECORD_CLASSES[key](**fields)
    return type(value)(items)


def compiled_call(
    ensemble: Root, indices: list[int] | None, args: Any, kwargs: Any, method: str
) -> Any:
    if not compat.can_call_opaquely():
        everyone = Members(range(ensemble._size))
        return compat.call_eagerly(ensemble._compute, everyone, indices, args, kwargs, method)
    guards = (ensemble._engine.edits.edition, [module.training for module in ensemble.modules()])
    call = compat.tree_map(_encode, (indices, args, kwargs, method))
    return _unpack(compat.call_opaquely(_opaque, ensemble._token, guards, _tensors(ensemble), call))
