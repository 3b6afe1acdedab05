"""Decides whether a member's code needs tensors with a storage of their own.

A slice shares its storage with the other members', so `as_strided` with an offset would read
theirs. A loop cannot see that happen, so code that names such a function gets copies. A storage
that only aliased the slice would point at freed memory after `share_memory_` or `resize_`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from parallel_nets._base import compat
from parallel_nets._base.mentions import names_used
from parallel_nets._storage.blueprint import BaseLayer, Blueprint, Edits

STORAGE_READERS = frozenset(
    """as_strided as_strided_ as_strided_copy as_strided_scatter storage storage_offset
    untyped_storage""".split()  # noqa: SIM905
)


class _Finding(NamedTuple):
    edits: Edits
    hooks: list[int]  # their keys, since adding a hook does not count as an edit
    readers: dict[str, str | None]  # by the method that is called


_FINDINGS: WeakKeyDictionary[Blueprint, _Finding] = WeakKeyDictionary()


def storage_reader(
    layers: Sequence[BaseLayer], arguments: Iterable[Any] = (), method: str = ""
) -> str | None:
    """A function that depends on the storage, if the code of `layers` or `arguments` names one."""
    blueprints = [layer._blueprint for layer in layers]
    hooks = [key for b in blueprints for name in compat.CALL_HOOKS for key in b.settings[name]]
    found = _FINDINGS.get(blueprints[0])
    if found is None or found.edits.edition != "0" or found.hooks != hooks:
        edits = Edits()
        edits.follow(layers)
        found = _FINDINGS[blueprints[0]] = _Finding(edits, hooks, {})
    if method not in found.readers:
        readers = _readers([[b.kind, b.settings, b.own] for b in blueprints], method)
        if any("storage" in b.settings or "storage" in b.own for b in blueprints):
            readers.discard("storage")  # a common name for an attribute
        found.readers[method] = min(readers, default=None)
    functions = list(filter(callable, arguments))
    return found.readers[method] or (min(_readers(functions), default=None) if functions else None)


def _readers(roots: list[Any], method: str = "") -> set[str]:
    return names_used(roots, method.split(".")) & STORAGE_READERS
