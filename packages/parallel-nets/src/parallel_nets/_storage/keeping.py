"""Keeps what members do to their attributes, when their code runs for one member at a time."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from parallel_nets._base import objects
from parallel_nets._base.compare import Comparison
from parallel_nets._base.snapshot import Snapshot
from parallel_nets._storage import attributes
from parallel_nets._storage.attributes import Key
from parallel_nets._storage.blueprint import BaseLayer, Unset
from parallel_nets._storage.real_modules import RealModules

Change = tuple[BaseLayer, str, Any]  # an attribute's new value, or `Unset`
_NOT_ATTRIBUTES = ("_parameters", "_buffers", "_modules", "training")


class SharedState:
    """Watches the settings that a member could edit in place, and separates those that it does."""

    def __init__(self, layers: Sequence[BaseLayer], size: int) -> None:
        self._layers, self._size = layers, size
        self.separated: set[Key] = set()
        self._watch()

    def _watch(self) -> None:
        self._held = attributes.shared_state(self._layers)
        self._stop: dict[int, Any] = {}
        if self._held:
            self._stop = attributes.structure(self._layers) | attributes.common(self._layers)
        self._snapshot = Snapshot(self._held.values(), self._stop, values=True)

    def is_current(self) -> bool:
        """Whether it can watch another call, since all is as it was at the start of this one."""
        return self._snapshot.is_surely_unchanged()

    def restore(self) -> None:
        self._snapshot.restore()

    def claim(self, index: int, changes: list[Change]) -> bool:
        """After member `index` has run, gives it any settings that it edited, replaced or took."""
        snapshot = self._snapshot
        if not self._held or (not changes and snapshot.is_surely_unchanged()):
            return False
        taken = objects.mutables([value for _, _, value in changes], self._stop)
        ids = snapshot.changed()
        if not snapshot.graph.keys().isdisjoint(taken):
            ids |= objects.leading_to(snapshot.graph, taken)
        keys = {key for key, value in self._held.items() if id(value) in ids}
        keys |= {(layer._blueprint, name) for layer, name, _ in changes} & self._held.keys()
        if not keys:
            return False
        earlier = {key: snapshot.tensors[key][::2] for key in snapshot.written()}
        later = snapshot.rewind()
        self.separated |= attributes.separate(self._layers, keys, index, self._size, earlier)
        snapshot.put_back(later)
        self._watch()
        return True

    def join_again(self) -> None:
        """Settings that every member edited in the same way stay settings."""
        held = [blueprint.own[name] for blueprint, name in self.separated]
        if all(Comparison({}, {}).same(values[0], x) for values in held for x in values[1:]):
            for blueprint, name in self.separated:
                value = blueprint.own.pop(name)[0]
                if value is not Unset:
                    blueprint.settings[name] = value
                blueprint.outdate_plans()

    def join_caches(self) -> None:
        """`join_again` for a first edit, as of a cache. What changes again is state."""
        if any(name in blueprint.edited for blueprint, name in self.separated):
            return
        for blueprint, name in self.separated:
            blueprint.edited.add(name)
        values = [x for blueprint, name in self.separated for x in blueprint.own[name]]
        stop = attributes.structure(self._layers)
        parts = [x for key, (x, _) in objects.reach(values, stop).items() if key not in stop]
        if not any(
            objects.is_opaque(x) or (isinstance(x, Tensor) and x.requires_grad) for x in parts
        ):
            self.join_again()


def changes_of(real: RealModules) -> list[Change]:
    """What a member set, deleted or edited in a per-call copy, in the form that is stored."""
    changes = real.changes()
    if not changes:
        return []
    found = [(layer, name, vars(module).get(name, Unset)) for layer, module, name in changes]
    plain = [change for change in found if change[1] not in _NOT_ATTRIBUTES]
    if not plain:
        return found
    stored = []
    for (layer, name, value), unlinked in zip(plain, real.unlink(plain), strict=True):
        if unlinked is not value and name not in layer._blueprint.linked:
            layer._blueprint.linked.append(name)
        layer._blueprint.note_tag(name)
        stored.append((layer, name, unlinked))
    return stored + [change for change in found if change[1] in _NOT_ATTRIBUTES]
