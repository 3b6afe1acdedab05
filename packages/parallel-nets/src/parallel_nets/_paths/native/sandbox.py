"""Runs Python functions so that they reach nothing but constants and stand-ins.

A function is made anew with other globals, closure and defaults. Whatever it reads is guarded, and
it can change nothing outside. So while the guards hold, running it again would do the same.
"""

import builtins
import dis
import functools
import inspect
import itertools
import math
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from parallel_nets._paths.native.graph import Held
from parallel_nets._paths.native.guards import MISSING, Guards
from parallel_nets._paths.native.stand_ins import (
    Class,
    Function,
    Instance,
    Items,
    Namespace,
    StandIn,
    Untraceable,
    meaning,
    require,
)
from parallel_nets._paths.native.symbols import FUNCTIONS, Symbol

CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
_PURE_BUILTINS = """
abs all any bool dict enumerate float getattr hasattr int iter len list map max min next range
reversed round slice sorted str sum tuple zip
"""
_PURE = {
    id(function)
    for function in (
        *map(vars(builtins).get, _PURE_BUILTINS.split()),
        *filter(callable, vars(math).values()),
        operator.index,
        itertools.islice,
        itertools.pairwise,
    )
}
_HEAP_TYPE = 1 << 9  # the flag of a class that is not built in
# These reach past the stand-ins, or could swallow their refusal or tell them from the real thing.
_FORBIDDEN = frozenset(
    """STORE_GLOBAL DELETE_GLOBAL IMPORT_NAME PUSH_EXC_INFO LOAD_BUILD_CLASS MATCH_CLASS
    MATCH_MAPPING MATCH_SEQUENCE""".split()  # noqa: SIM905
)


@functools.lru_cache(1024)
def _stays_inside(code: types.CodeType, outer: tuple[str, ...]) -> bool:
    """`outer` are the variables of a closure, whose copies would take an assignment."""
    for step in dis.get_instructions(code):
        assigns = step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer
        if assigns or step.opname in _FORBIDDEN:
            return False
    return all(_stays_inside(x, outer) for x in code.co_consts if isinstance(x, types.CodeType))


def _is_plain_class(kind: Any) -> bool:
    """Whether all its state is in attributes, which are looked up in the usual way."""
    in_python = all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1])
    ordinary = kind.__getattribute__ is object.__getattribute__ and not hasattr(kind, "__getattr__")
    return (ordinary and in_python) or kind is types.SimpleNamespace


class _Globals(dict[str, Any]):
    look_up: Callable[[str], Any]

    def __missing__(self, name: str) -> Any:
        return self.look_up(name)


class Sandbox:
    """A subclass provides for the model's own objects."""

    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self._made: dict[int, tuple[Any, Any]] = {}

    def wrap(self, value: Any) -> Any:
        """What traced code gets for `value`, which is the same each time."""
        if type(value) in CONSTANTS or id(value) in _PURE:
            return value
        return self.once(value, lambda: self.stand_in(value))

    def once(self, value: Any, make: Callable[[], Any]) -> Any:
        if id(value) not in self._made:
            self._made[id(value)] = value, make()
        return self._made[id(value)][1]

    def stand_in(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in FUNCTIONS:
            return Function(FUNCTIONS[id(value)][1])
        if value is isinstance or value is super:
            return Function(self._is_instance if value is isinstance else self._super)
        if kind is tuple:
            return tuple(map(self.wrap, value))
        if kind is types.FunctionType:
            return Function(lambda *args, **kwargs: self._remade(value)(*args, **kwargs))
        if issubclass(kind, types.ModuleType):
            return Namespace(lambda name: self._entry(name, vars(value)))
        if issubclass(kind, type):
            return Class(value)
        if kind is list:
            return Items(lambda: tuple(map(self.wrap, self.guards.items(value))))
        if kind is dict and set(map(type, value)) <= {str}:
            return Items(lambda: self.entries(value))
        if kind is types.BuiltinFunctionType:
            return Function(lambda *args, **kwargs: require(False, f"it calls {value.__name__}()"))
        return Instance((self, value)) if _is_plain_class(kind) else StandIn(value)

    def entries(self, held: dict[str, Any]) -> types.MappingProxyType[str, Any]:
        keys = self.guards.items(held)
        return types.MappingProxyType({key: self._entry(key, held) for key in keys})

    def attribute(self, view: Any, value: Any, name: str) -> Any:
        """Of the object that `view` stands for, in Python's order."""
        kind = type(value)
        in_class = inspect.getattr_static(kind, name, MISSING)
        if type(in_class) is types.MemberDescriptorType:
            found = self.guards.attribute(value, name)
        elif type(in_class) is property or not kind.__dictoffset__:
            found = MISSING
        else:
            found = self.guards.entry(self.guards.attribute(value, "__dict__"), name)
        return self.of_class(view, kind, name) if found is MISSING else self.wrap(found)

    def of_class(self, view: Any, kind: type, name: str) -> Any:
        found = inspect.getattr_static(kind, name, MISSING)
        plain = type(found) in (property, types.FunctionType, staticmethod)
        require(plain or not hasattr(type(found), "__get__"), f"{name} is computed")
        value = self.guards.attribute(kind, name)
        if found is MISSING:
            raise AttributeError(name)
        if type(found) is property:
            return self.wrap(found.fget)(view)
        if type(found) is types.FunctionType:
            return Function(functools.partial(self.wrap(value), view))
        return self.wrap(value)

    def class_of(self, item: Any) -> type:
        if type(item) is Symbol:
            require(not isinstance(meaning(item).source, Held), "it asks what a parameter is")
            return Tensor
        if not issubclass(type(item), StandIn):
            return type(item)
        known = [type(value) for value, made in self._made.values() if made is item]
        require(known, "it asks what an object is")
        return known[0]

    def _entry(self, name: str, *scopes: dict[str, Any]) -> Any:
        for scope in scopes:
            if (value := self.guards.entry(scope, name)) is not MISSING:
                return self.wrap(value)
        raise Untraceable(f"it uses {name}, which is not defined yet")

    def _remade(self, function: Any) -> Callable[..., Any]:
        read, wrap = self.guards.attribute, self.wrap
        code = read(function, "__code__")
        library = function.__globals__ is vars(
            torch.nn.functional
        )  # none of the rest can be traced
        require(not library and _stays_inside(code, code.co_freevars), f"it calls {code.co_name}()")
        scope = _Globals(__builtins__={})
        scope.look_up = lambda name: self._entry(name, function.__globals__, vars(builtins))
        cells = [types.CellType(wrap(read(x, "cell_contents"))) for x in function.__closure__ or ()]
        defaults, named = (
            getattr(function, x) and read(function, x) for x in ("__defaults__", "__kwdefaults__")
        )
        remade = types.FunctionType(code, scope, None, wrap(defaults), tuple(cells))
        remade.__kwdefaults__ = {name: self._entry(name, named) for name in named or ()}
        return remade

    def _is_instance(self, item: Any, kinds: Any) -> bool:
        if type(kinds) is tuple:
            return any(self._is_instance(item, kind) for kind in kinds)
        return issubclass(self.class_of(item), meaning(kinds) if type(kinds) is Class else kinds)

    def _super(self, *args: Any) -> Any:
        if not args:
            frame = sys._getframe(2)  # past `Function.__call__`
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        order = self.class_of(args[1]).__mro__
        later = order[order.index(meaning(args[0])) + 1 :]
        return Namespace(
            lambda name: self.of_class(args[1], next(x for x in later if name in vars(x)), name)
        )
