"""The options that fastloader adds to torch's loader, whose names a subclass may already use."""

import inspect
from collections.abc import Callable
from typing import Any

DEFAULTS: dict[str, Any] = {
    "use_shared_memory": True,
    "use_buffer_reader": True,
    "seed": None,
    "worker_type": "process",
    "device": None,
    "places": None,
    "return_list": True,
    "feed_list": None,
    "vectorized": False,
}
_CLAIMED = "_fastloader_claimed"  # the names that are a subclass's own attributes
_UNSURE = "_fastloader_unsure"  # those that its constructor set after ours, so perhaps as options


def option(loader: Any, name: str) -> Any:
    """The value that the loader acts on."""
    return DEFAULTS[name] if is_claimed(loader, name) else getattr(loader, name)


def is_claimed(loader: Any, name: str) -> bool:
    return name in vars(loader).get(_CLAIMED, ())


def is_default(name: str, value: Any) -> bool:
    return type(value) is type(DEFAULTS[name]) and value == DEFAULTS[name]


def claim(loader: Any, name: str) -> None:
    vars(loader)[_CLAIMED] = {name, *vars(loader).get(_CLAIMED, ())}


def adopt(loader: Any, name: str, check: Callable[[Any], object]) -> bool:
    """Lets what a constructor assigned after ours act as options, if `check` takes all of it.

    The seed cannot be assigned, `vectorized` would change what the dataset is given, and a name
    that the subclass's own `__iter__` uses is its own.
    """
    own_iter = getattr(inspect.unwrap(type(loader).__iter__), "__code__", None)
    if name in ("seed", "vectorized") or _uses(own_iter, name):
        return False
    state = vars(loader)
    unsure = state[_UNSURE] = {name, *state.get(_UNSURE, ())}
    state[_CLAIMED] -= unsure
    try:
        check(loader)
    except (TypeError, ValueError):
        state[_CLAIMED] |= unsure
        return False
    return True


def _uses(code: object, name: str) -> bool:
    return inspect.iscode(code) and (
        name in code.co_names or any(_uses(inner, name) for inner in code.co_consts)
    )


def store(loader: Any, options: dict[str, Any]) -> None:
    """As plain attributes, from which Lightning rebuilds a loader."""
    for name, value in options.items():
        if is_default(name, value) and (name in vars(loader) or hasattr(type(loader), name)):
            claim(loader, name)
        else:
            setattr(loader, name, value)


def is_subclass_attribute(loader: Any, name: str) -> bool:
    """For `__setattr__`: whether the assignment makes an attribute of the subclass's own.

    Only the stack tells a constructor's `self.device = ...` from a user who reassigns the option.
    The seed cannot be reassigned, so there any method counts.
    """
    kinds = {kind.__name__ for kind in type(loader).__mro__}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        owner = code.co_qualname.rpartition(".")[0].rpartition(".")[2]
        wanted = code.co_name != "__setattr__" if name == "seed" else code.co_name == "__init__"
        mine = wanted and owner in kinds and code.co_argcount
        if mine and frame.f_locals.get(code.co_varnames[0]) is loader:
            return True
    return False
