"""What traced code is given in place of real objects. Any use that is not provided for gives up."""

import sys
from typing import Any, NoReturn

_USES = """
bool call contains delattr delitem dir eq float format getitem hash index int iter len ne repr
reversed setattr setitem str
"""


class Untraceable(BaseException):
    """The code does something that no program can. It passes `hasattr` and its kin."""


def require(holds: object, reason: str) -> None:
    if not holds:
        raise Untraceable(reason)


class StandIn:
    """An object whose only property is that it is not None."""

    __slots__ = ("_meaning",)

    def __init__(self, meaning: Any) -> None:
        object.__setattr__(self, "_meaning", meaning)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return own_class(self)
        raise Untraceable(f"it uses .{name}")


def own_class(stand_in: StandIn) -> type:
    """For our own `isinstance`. Traced code, whose globals are no plain dict, would be misled."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__getattribute__":
        frame = frame.f_back
    require(type(frame.f_globals) is dict, "it uses .__class__")
    return type(stand_in)


def meaning(stand_in: StandIn) -> Any:
    return object.__getattribute__(stand_in, "_meaning")


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise Untraceable("it uses a tensor or an object in a way that a program cannot")


for _name in _USES.split():
    setattr(StandIn, f"__{_name}__", _refuse)


class Function(StandIn):
    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return meaning(self)(*args, **kwargs)

    def __bool__(self) -> bool:
        return True


class Class(StandIn):
    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        kind = meaning(self)
        generated = str(getattr(kind.__new__, "__module__", "")).startswith("namedtuple_")
        require(generated and kind.__init__ is object.__init__, f"it makes a {kind.__name__}")
        return Record((kind, tuple.__new__(tuple, kind(*args, **kwargs))))


class Record(StandIn):
    """A named tuple, without the methods that its class may have."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        kind, items = meaning(self)
        if name in kind._fields:
            return items[kind._fields.index(name)]
        return StandIn.__getattribute__(self, name)


class Namespace(StandIn):
    """Something that is only asked for attributes."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return own_class(self) if name == "__class__" else meaning(self)(name)


class Instance(StandIn):
    """An object with attributes and methods. It means a sandbox, and the object."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        box, value = meaning(self)
        return own_class(self) if name == "__class__" else box.attribute(self, value, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return special_method(self, "__call__")(*args, **kwargs)

    def __bool__(self) -> Any:
        kind = meaning(self)[0].class_of(self)
        if hasattr(kind, "__bool__"):
            return special_method(self, "__bool__")()
        return not hasattr(kind, "__len__") or len(self) > 0

    def __len__(self) -> Any:
        return special_method(self, "__len__")()

    def __iter__(self) -> Any:
        return special_method(self, "__iter__")()

    def __contains__(self, key: Any) -> Any:
        return special_method(self, "__contains__")(key)

    def __getitem__(self, key: Any) -> Any:
        return special_method(self, "__getitem__")(key)


def special_method(instance: Instance, name: str) -> Any:
    box = meaning(instance)[0]
    return box.of_class(instance, box.class_of(instance), name)


class Items(StandIn):
    """A list or a dict that can only be read. It means a function that gives its content."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name in ("get", "items", "keys", "values"):
            return getattr(meaning(self)(), name)
        return StandIn.__getattribute__(self, name)

    def __bool__(self) -> bool:
        return len(self) > 0

    def __len__(self) -> int:
        return len(meaning(self)())

    def __iter__(self) -> Any:
        return iter(meaning(self)())

    def __contains__(self, key: Any) -> bool:
        return key in meaning(self)()

    def __getitem__(self, key: Any) -> Any:
        found = meaning(self)()[key]
        return list(found) if type(key) is slice else found
