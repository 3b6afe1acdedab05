"""Tells the user, once, which of their lines makes a whole model loop, and what to change."""

import dis
import inspect
import sys
import traceback
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from parallel_nets._base import compat
from parallel_nets._base.mentions import is_library
from parallel_nets._paths.batched.function_mode import (
    DRAWS_IN_PYTHON,
    READS_LAYOUT,
    REPLACES_BUFFER,
    SEEDS,
    Changed,
)
from parallel_nets._storage.blueprint import BaseLayer, Blueprint, walk

_OWN_LAYER = "move that code into a submodule of its own, so that only it loops"
# The first entry whose words are in the reason applies.
_ADVICE = {
    "this release of torch": "use a release of torch that has it",
    "hooks": "register the hook on a submodule, or on the ensemble itself",
    "into Python": f"compute with tensors, as torch.where does, or {_OWN_LAYER}",
    "another shape": f"keep shapes fixed with a mask, or {_OWN_LAYER}",
    SEEDS: "seed outside the model; members get different noise anyway",
    DRAWS_IN_PYTHON: "draw with torch, as torch.rand does",
    "generator of its own": "leave out generator=; members get different noise anyway",
    READS_LAYOUT: "use reshape, unfold or indexing, which do not depend on strides",
    REPLACES_BUFFER: "update the buffer in place, with copy_",
    "inside an attribute": "register the tensor as a buffer",
    "in place": f"use the form that returns a new tensor, or {_OWN_LAYER}",
    "come to differ": "keep the value in a buffer, or give all members the same",
    "it uses": f"keep what differs in buffers, or {_OWN_LAYER}",
}
# For causes that show only after the code has run, the names that the line has.
_NAMES = {
    SEEDS: {"manual_seed", "seed", "set_rng_state", "set_state", "fork_rng"},
    DRAWS_IN_PYTHON: {"random", "choice", "randint", "shuffle", "uniform", "gauss"},
}
_WARNED: WeakKeyDictionary[Blueprint, set[tuple[str, int]]] = WeakKeyDictionary()


class Line(NamedTuple):
    file: str
    number: int
    scope: dict[str, Any]  # the globals of its module


class Cause(NamedTuple):
    """Why a model loops. It holds no frame, and so no activation."""

    reason: str
    line: Line | None = None
    attribute: str | None = None

    @classmethod
    def of(cls, error: Exception, reason: str) -> "Cause":
        lines = [
            Line(frame.f_code.co_filename, number, frame.f_globals)
            for frame, number in traceback.walk_tb(error.__traceback__)
            if not is_library(frame.f_globals.get("__name__"))
        ]
        attribute = error.attribute if isinstance(error, Changed) else None
        return cls(reason, lines[-1] if lines else None, attribute)


def warn_of_loop(root: BaseLayer, method: str, cause: Cause) -> None:
    kind = root._blueprint.kind
    if issubclass(kind, BaseLayer):  # each of the inner ensembles is batched
        return
    line = _line_of(cause, root, method)
    warned = _WARNED.setdefault(root._blueprint, set())
    if line[:2] in warned:
        return
    warned.add(line[:2])
    advice = _advice(cause, root._blueprint.ignored)
    message = (
        f"the ensemble of {kind.__name__} runs in a loop over its members, because of "
        f"{line.file}:{line.number}: {cause.reason}. To batch it, {advice}"
    )
    module = line.scope.get("__name__", "<unknown>")
    warnings.warn_explicit(message, RuntimeWarning, line.file, line.number, module)


def _advice(cause: Cause, ignored: tuple[str, ...]) -> str:
    found = (advice for words, advice in _ADVICE.items() if words in cause.reason)
    if cause.attribute is None or "come to differ" in cause.reason:
        return next(found, f"{_OWN_LAYER}, or give that a rule with register_rule")
    advice = "return the value instead, or keep it in a buffer that is updated in place"
    if cause.attribute in ignored or not cause.attribute.isidentifier():
        return advice
    return f"{advice}, or pass ignore=({cause.attribute!r},) if it holds numbers or tensors"


def _line_of(cause: Cause, root: BaseLayer, method: str) -> Line:
    """The line that raised, or else the first that names the cause, or else the method's first."""
    hooks = [x for name in compat.CALL_HOOKS for x in root._blueprint.settings[name].values()]
    names = {cause.attribute.rpartition(".")[2]} if cause.attribute else _NAMES.get(cause.reason)
    if cause.reason == REPLACES_BUFFER:
        names = set(root._buffers)
    if cause.line is not None and not names:
        return cause.line
    functions = [*_written_by_user(hooks), *_functions(root, method)]
    for operation in ("STORE_ATTR", "") if names else ():
        for function in functions:
            for step in _steps(function.__code__):
                named = isinstance(step.argval, str) and step.argval in (names or ())
                number = step.positions and step.positions.lineno
                if named and number and step.opname.startswith(operation):
                    return Line(function.__code__.co_filename, number, function.__globals__)
    if cause.line is None and functions:
        code = functions[0].__code__
        return Line(code.co_filename, code.co_firstlineno, functions[0].__globals__)
    return cause.line or _caller()


def _steps(code: types.CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield from _steps(step.argval) if isinstance(step.argval, types.CodeType) else (step,)


def _written_by_user(values: list[Any]) -> list[types.FunctionType]:
    plain = [x for x in values if type(x) in (types.FunctionType, types.MethodType)]
    functions = [inspect.unwrap(getattr(x, "__func__", x)) for x in plain]
    return [
        function
        for function in functions
        if type(function) is types.FunctionType
        and not is_library(function.__globals__.get("__name__"))
    ]


def _functions(root: BaseLayer, method: str) -> list[types.FunctionType]:
    """The user's functions that `method` may lead to by their names, the nearest first."""
    path, _, entry = method.rpartition(".")
    layers = sorted(walk(root), key=lambda pair: pair[0] != path)
    kinds = dict.fromkeys(base for _, layer in layers for base in layer._blueprint.kind.__mro__)
    found: dict[types.FunctionType, None] = {}
    pending: list[tuple[str, dict[str, Any]]] = [(entry, {}), ("forward", {})]
    while pending:
        name, scope = pending.pop(0)
        for function in _written_by_user([*(vars(x).get(name) for x in kinds), scope.get(name)]):
            if function not in found and name != "__init__":
                found[function] = None
                pending[:0] = [(used, function.__globals__) for used in function.__code__.co_names]
    return list(found)


def _caller() -> Line:
    lines = [
        Line(frame.f_code.co_filename, number, frame.f_globals)
        for frame, number in traceback.walk_stack(sys._getframe())
    ]
    return next((x for x in lines if not is_library(x.scope.get("__name__"))), lines[-1])
