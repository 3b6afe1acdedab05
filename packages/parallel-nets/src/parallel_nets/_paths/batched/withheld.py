"""Stands in for a value that batched code cannot be given, because each member has another."""

import functools
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NoReturn

from parallel_nets._base import objects
from parallel_nets._base.snapshot import is_unchanged

_USES = """
abs add and array bool contains delattr delitem enter eq float floordiv format ge getitem gt
hash index int invert iter le len lt matmul mod mul ne neg next or pow radd repr rfloordiv rmatmul
rmul rpow rsub rtruediv setattr setitem str sub truediv
"""


class Withheld(objects.Inert):
    """A `forward` that never uses it stays batched. Any use calls `refuse`.

    The exception is reading a plain field on which all `values` agree, such as a space's size.
    """

    __slots__ = ("refuse", "values")

    def __init__(self, values: list[Any], refuse: Callable[[], NoReturn]) -> None:
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "refuse", refuse)

    def __getattribute__(self, name: str) -> Any:
        values = object.__getattribute__(self, "values")
        fields = [(objects.instance_dict(x) or {}).get(name, objects.EMPTY) for x in values]
        first = fields[0]
        agree = all(is_unchanged(first, field) for field in fields)
        if agree and first is not objects.EMPTY and objects.is_fixed(first):
            return first
        return _use(self)


def _use(self: Withheld, *args: Any, **kwargs: Any) -> NoReturn:
    refuse: Callable[[], NoReturn] = object.__getattribute__(self, "refuse")
    refuse()


for _name in _USES.split():
    setattr(Withheld, f"__{_name}__", _use)


class WithheldCallable(Withheld):
    """A class apart, so that `callable` tells the truth of the others."""

    __slots__ = ()
    __call__ = _use


def needs_guard(values: list[Any]) -> bool:
    """Whether code might tell these constants apart with `is`, which no stand-in notices."""
    kinds = set(map(type, values))
    return len(kinds) > 1 or not (kinds <= {int, float, str} or isinstance(values[0], PurePath))


def guard_reads(owner: Any, names: list[str]) -> None:
    """Makes it a use to read one of the withheld fields `names`. They can still be set."""
    if names:
        object.__setattr__(owner, "__class__", _guarded(owner.__class__, tuple(names)))


class _Guard:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if owner is None or self._name not in vars(owner):
            raise AttributeError(self._name)
        value = vars(owner)[self._name]
        return _use(value) if issubclass(type(value), Withheld) else value

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self._name] = value


@functools.lru_cache(256)
def _guarded(kind: Any, names: tuple[str, ...]) -> Any:
    # The first base keeps the new class out of any registry that `__init_subclass__` fills. An
    # instance can change to that class only if both got their `__dict__` on top of the same base.
    bare = kind
    while bare.__dictoffset__:
        bare = bare.__base__
    quiet = type(bare)("Quiet", (bare,), {"__init_subclass__": classmethod(lambda _: None)})
    scope = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (quiet, kind), scope | {x: _Guard(x) for x in names})
