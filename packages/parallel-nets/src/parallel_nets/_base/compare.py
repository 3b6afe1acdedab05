"""Decides whether modules have one architecture, and names the first difference."""

import collections
import functools
import itertools
import types
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from parallel_nets._base import compat, objects

Difference = tuple[str, Any, Any]  # the way to a field, and its two values
_SHOWN_MAX_CHARS = 200
_CONTAINERS = (collections.OrderedDict, dict, set, list)
_STRUCTURE = frozenset(
    ("_parameters", "_buffers", "_modules", "training", compat.CALL_OVERRIDE, *compat.RNN_CACHES)
)


def attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds beside parameters, buffers, children and its mode."""
    return {name: value for name, value in vars(module).items() if name not in _STRUCTURE}


def labels(kind: type) -> tuple[str, ...]:
    """Attributes that `forward` does not read, and in which members may therefore differ."""
    return getattr(kind, "_member_labels", ())


def places(module: nn.Module) -> dict[int, str]:
    """The first path of every submodule, parameter and buffer, by its id."""
    named = (*module.named_modules(), *module.named_parameters(), *module.named_buffers())
    return {id(item): path for path, item in named}


def _fields(value: Any) -> dict[str, Any] | None:
    """What a compound value is made of, by how each part is written. None for a plain value."""
    if objects.is_fixed(value) or isinstance(value, (Tensor, set, *objects.BYTES)):
        return None
    if isinstance(value, functools.partial):
        return {".func": value.func, ".args": value.args, ".keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {".__func__": value.__func__, ".__self__": value.__self__}
    if isinstance(value, types.BuiltinMethodType):
        return {".__name__": value.__name__, ".__self__": value.__self__}
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        names = ("__code__", "__defaults__", "__kwdefaults__")
        found = {f".{name}": getattr(value, name) for name in names}
        return found | {f".<closure>.{name}": objects.cell_value(cell) for name, cell in cells}
    if isinstance(value, weakref.ref):
        return {"()": value()}
    if isinstance(value, np.random.Generator):
        return {".bit_generator": value.bit_generator}
    wrapped = compat.is_wrapped_hook(value)  # a copy has fewer attributes than the original
    held = value.__getstate__() if wrapped else objects.instance_dict(value)
    slots = objects.slots(type(value))  # type: ignore[arg-type]
    found = {f".{slot.__name__}": objects.slot_value(slot, value) for slot in slots}
    found |= {f".{name}": item for name, item in (held or {}).items()}
    if isinstance(value, nn.Module):  # hooks are keyed by a global counter
        found |= {f".{name}": list(vars(value)[name].values()) for name in compat.CALL_HOOKS}
    if isinstance(value, dict):
        keys = [repr(k) if type(k) in objects.ATOMS else f"<{i}>" for i, k in enumerate(value)]
        found |= {f"[{key}]": item for key, item in zip(keys, value.values(), strict=True)}
        odd = [key for key in value if type(key) not in objects.ATOMS]
        return found | {".keys()": odd} if odd else found
    if isinstance(value, tuple | list | collections.deque):
        named = [f".{name}" for name in getattr(value, "_fields", ())]
        found |= dict(zip(named or map("[{}]".format, range(len(value))), value, strict=True))
        return found | {".maxlen": value.maxlen} if isinstance(value, collections.deque) else found
    return None if held is None and not slots else found


def links(value: Any, targets: Container[int]) -> Iterator[bool]:
    """For each reference from `value` to one of `targets`, whether a closure holds it."""
    seen: dict[int, Any] = {}
    pending = [(value, False)]
    while pending:
        item, enclosed = pending.pop()
        if id(item) in targets:
            yield enclosed
        elif id(item) not in seen and not objects.is_fixed(item):
            seen[id(item)] = item
            enclosed = enclosed or isinstance(item, types.FunctionType)
            pending.extend((part, enclosed) for part in objects.parts(item))


def same_values(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors hold the same, NaNs included. Those without values always do."""
    if _describe(a) != _describe(b):
        return False
    if a.is_meta:
        return True
    if a.layout is not torch.strided:
        a, b = (x.detach().to_sparse().coalesce() for x in (a, b))
        return torch.equal(a.indices(), b.indices()) and same_values(a.values(), b.values())
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _equal(a: Any, b: Any) -> bool:
    """By the values' own `==`, which may raise or give an array."""
    try:
        result = a == b
        return isinstance(result, bool | np.bool_) and bool(result or (a != a and b != b))
    except Exception:
        return False


class Comparison:
    """Compares settings of two models, in which a reference to a model's own part is its path.

    A `lenient` one passes over what members may differ in: the values of tensors and arrays, the
    state of generators and iterators, and whatever an object's own `==` leaves out. Fields with an
    `ignored` name are passed over too.
    """

    def __init__(
        self,
        first: dict[int, str],
        second: dict[int, str],
        *,
        lenient: bool = False,
        ignored: tuple[str, ...] = (),
    ) -> None:
        self._ignored = ignored
        self._first, self._second, self._lenient = first, second, lenient
        self._seen: dict[tuple[int, int], tuple[Any, Any, Difference | None]] = {}

    def same(self, a: Any, b: Any) -> bool:
        return self.difference(a, b) is None

    def difference(self, a: Any, b: Any) -> Difference | None:
        """The first innermost field in which `a` and `b` differ."""
        if id(a) in self._first or id(b) in self._second:
            return None if self._first.get(id(a)) == self._second.get(id(b)) else ("", a, b)
        if a is b or (type(a) is type(b) and type(a) in _CONTAINERS and not (a or b)):
            return None
        if type(a) in objects.ATOMS:
            return None if self._same_plain(a, b) else ("", a, b)
        if isinstance(a, RemovableHandle) and isinstance(b, RemovableHandle) and a.id != b.id:
            return "", a, b
        stateful = isinstance(a, objects.GENERATORS) or objects.is_opaque(a)
        left, right = (None, None) if stateful else (_fields(a), _fields(b))
        if left is None or right is None:
            return None if self._same_plain(a, b) else ("", a, b)
        key = id(a), id(b)
        if key not in self._seen:
            self._seen[key] = a, b, None
            found = self._among_fields(a, b, left, right)
            if found and self._lenient and not isinstance(a, dict | list | tuple) and _equal(a, b):
                found = None
            self._seen[key] = a, b, found
        return self._seen[key][2]

    def _among_fields(
        self, a: Any, b: Any, left: dict[str, Any], right: dict[str, Any]
    ) -> Difference | None:
        if type(a) is not type(b) and not _same_class(type(a), type(b)):
            return "", a, b
        for name in {**left, **right}:
            if name[1:] in self._ignored:
                continue
            found = self.difference(left.get(name, _MISSING), right.get(name, _MISSING))
            if found is not None:
                return name + found[0], found[1], found[2]
        reordered = isinstance(a, dict) and not self._lenient and list(left) != list(right)
        return ("", a, b) if reordered else None

    def _same_plain(self, a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return _describe(a) == _describe(b) if self._lenient else same_values(a, b)
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            if self._lenient or a.dtype != b.dtype:
                return self._lenient and a.shape == b.shape
            return np.array_equal(a, b, equal_nan=a.dtype.kind in "fc")
        if isinstance(a, Tensor | np.ndarray) or isinstance(b, Tensor | np.ndarray):
            return False
        if isinstance(a, objects.GENERATORS) and type(a) is type(b):
            return self._lenient or objects.generator_state(a) == objects.generator_state(b)
        if objects.is_opaque(a) or type(a) is object:
            return self._lenient and type(a) is type(b)
        return _equal(a, b)


class _Missing:
    __slots__ = ()

    def __repr__(self) -> str:
        return "missing"


_MISSING = _Missing()


def _show(value: Any) -> str:
    if isinstance(value, Tensor):
        return _describe(value)
    if isinstance(value, np.ndarray):
        return f"an array of shape {list(value.shape)}"
    text = repr(value)
    return text if len(text) <= _SHOWN_MAX_CHARS else text[:_SHOWN_MAX_CHARS] + "..."


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "None"
    layout = "" if tensor.layout is torch.strided else f"{tensor.layout}, "
    return f"shape {list(tensor.shape)}, {layout}{tensor.dtype} on {tensor.device}"


def _same_class(a: type, b: type) -> bool:
    # Parametrizations, and classes defined inside a factory, make a new class for each instance.
    if a is b:
        return True
    if (a.__module__, a.__qualname__, a.__bases__) != (b.__module__, b.__qualname__, b.__bases__):
        return False
    if a.__module__ == nn.utils.parametrize.__name__:
        return True
    left, right = (
        {name: item for name, item in vars(kind).items() if name not in ("__dict__", "__weakref__")}
        for kind in (a, b)
    )
    return Comparison({id(a): ""}, {id(b): ""}).same(left, right)


class _Mismatch(NamedTuple):
    what: str
    left: Any
    right: Any
    attribute: str = ""  # the name that `ignore` would need, if that can help


def _differences(
    a: nn.Module, b: nn.Module, gradients: bool, ignored: tuple[str, ...]
) -> Iterator[_Mismatch]:
    first, second = places(a), places(b)
    comparison = Comparison(first, second, lenient=True, ignored=ignored)
    strict = Comparison(first, second)
    pairs = zip(*(m.named_modules(remove_duplicate=False) for m in (a, b)), strict=True)
    for (path, x), (_, y) in pairs:
        prefix = path + "." if path else ""
        where = path or "the model"
        if not _same_class(type(x), type(y)):
            yield _Mismatch(f"the class of {where}", type(x).__qualname__, type(y).__qualname__)
        if first[id(x)] != second[id(y)]:
            yield _Mismatch(f"the layer that {where} is tied to", first[id(x)], second[id(y)])
        left, right = attributes(x), attributes(y)
        for name in {**left, **right}:
            u, v = left.get(name, _MISSING), right.get(name, _MISSING)
            if (
                name in (*ignored, *labels(type(x)))
                or isinstance(u, Tensor)
                or isinstance(v, Tensor)
            ):
                continue
            if name in compat.MODULE_INTERNALS and isinstance(u, dict):
                u, v = list(u.values()), list(v.values())  # hooks are keyed by a global counter
            stored_once = name in compat.MODULE_INTERNALS and name not in compat.CALL_HOOKS
            judge = strict if stored_once else comparison
            if found := judge.difference(u, v):
                _refuse_handle(prefix + name + found[0], found[1], found[2])
                ignorable = "" if name in compat.MODULE_INTERNALS else name
                yield _Mismatch(
                    prefix + name + found[0], _show(found[1]), _show(found[2]), ignorable
                )
        for group in ("_modules", "_parameters", "_buffers"):
            held = [[k for k, item in vars(m)[group].items() if item is not None] for m in (x, y)]
            if held[0] != held[1]:
                yield _Mismatch(f"the {group[1:]} of {where}", held[0], held[1])
        others = {**y._parameters, **y._buffers}
        for name, tensor in {**x._parameters, **x._buffers}.items():
            other = others.get(name)
            if _describe(tensor) != _describe(other):
                yield _Mismatch(prefix + name, _describe(tensor), _describe(other))
            if tensor is not None and other is not None:
                if first[id(tensor)] != second[id(other)]:
                    what = f"the tensor that {prefix}{name} is tied to"
                    yield _Mismatch(what, first[id(tensor)], second[id(other)])
                if gradients and tensor.requires_grad != other.requires_grad:
                    yield _Mismatch(
                        f"{prefix}{name}.requires_grad", tensor.requires_grad, other.requires_grad
                    )


def _refuse_handle(where: str, a: Any, b: Any) -> None:
    if isinstance(a, RemovableHandle) and isinstance(b, RemovableHandle):
        raise ValueError(
            f"{where} is the handle of a hook, which a member cannot keep: an ensemble registers "
            "each hook once for all members, so none can remove its own. Delete the handle, and "
            "the hook will stay"
        )


def check_member(module: Any, name: str) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"{name} must be an nn.Module, got {type(module).__name__}")
    for path, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule) or compat.is_compiled(part):
            raise TypeError(
                f"{name} holds a scripted or compiled module at {path!r}; "
                "pass plain modules, and compile the ensemble"
            )
    for path, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{path} of {name} has no shape yet; call the lazy module once first")


def as_ignored(ignore: Any) -> tuple[str, ...]:
    if isinstance(ignore, str | bytes) or not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be a tuple of names, such as ('optimizer',), got {ignore!r}")
    names = tuple(ignore)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"each of ignore must be an attribute's name, as a str, got {name!r}")
        if not name.isidentifier():
            raise ValueError(
                f"each of ignore must be one attribute's name, got {name!r}; "
                "a name applies at any depth, so it needs no path"
            )
        if name in compat.MODULE_INTERNALS:
            raise ValueError(f"ignore cannot hold {name!r}, which an ensemble keeps once for all")
    return names


def require_alike(
    a: nn.Module,
    b: nn.Module,
    a_name: str,
    b_name: str,
    *,
    gradients: bool = True,
    ignored: tuple[str, ...] = (),
) -> None:
    differences = _differences(a, b, gradients, ignored)
    for first in differences:
        message = (
            "members must have one architecture and the same settings, but they differ in "
            f"{first.what}: {first.left} in {a_name}, {first.right} in {b_name}"
        )
        if first.attribute:
            more = itertools.takewhile(lambda found: found.attribute, differences)
            names = dict.fromkeys([*ignored, first.attribute, *(x.attribute for x in more)])
            message += f". If that is meant, make the ensemble with ignore={tuple(names)!r}"
        raise ValueError(message)
