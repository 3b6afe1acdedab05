"""What a stacked layer holds beside its tensors, and which plans an edit to that outdates."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn

from parallel_nets._base import objects
from parallel_nets._storage.sparse import Layout


@dataclasses.dataclass(eq=False)
class Blueprint:
    """What a layer is, apart from its parameters, buffers and children."""

    kind: type[nn.Module]
    settings: dict[str, Any]  # attributes that all members share
    own: dict[str, list[Any]]  # attributes with a value for each member
    linked: list[str]  # attributes that refer to the model's own modules or tensors
    version: int = 2
    common: list[Any] = dataclasses.field(default_factory=list)  # objects that all members share
    layouts: dict[str, Layout] = dataclasses.field(default_factory=dict)  # of sparse tensors
    edited: set[str] = dataclasses.field(default_factory=set)  # settings that `forward` changed
    tags: list[str] = dataclasses.field(default_factory=list)  # attributes that lie on its tensors
    ignored: tuple[str, ...] = ()  # of the whole model: the names in which members may differ

    def __deepcopy__(self, memo: dict[int, Any]) -> "Blueprint":
        """Tensors that a `forward` has left in attributes are copied without their graphs."""
        for key, (value, _) in objects.reach([self.own, self.settings], memo).items():
            if isinstance(value, Tensor) and not value.is_leaf and key not in memo:
                memo[key] = value.detach().clone()
        copied = memo[id(self)] = object.__new__(Blueprint)
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"tags": [], "ignored": ()} | state)
        if state["version"] == 1:  # where members could hold one list, copied for each call
            self.version, self.common, self.layouts, self.edited = 2, [], {}, set()
            for values in self.own.values():
                values[:] = [copy.copy(x) if type(x) in (list, dict, set) else x for x in values]

    def own_values(self, name: str, size: int) -> list[Any]:
        """The members' values of `name`, which must not be a mutable setting."""
        if name not in self.own:
            self.own[name] = [self.settings.pop(name, Unset)] * size
            self.outdate_plans()
        return self.own[name]

    def note_tag(self, name: str) -> None:
        """Records the attribute `name`, if it is one that lies on a tensor: see `tags`."""
        if "." in name and name not in self.tags:
            self.tags.append(name)

    def outdate_plans(self) -> None:
        STATEFUL.pop(self, None)
        for edits in FOLLOWERS.pop(self, ()):
            edits.edition = str(int(edits.edition) + 1)


class Unset:
    """Stands in `Blueprint.own` for a member that lacks the attribute."""


class BaseLayer(nn.Module):
    """A `StackedLayer`, its only direct subclass, as the modules below that know it."""

    _blueprint: Blueprint

    def _start_afresh(self) -> None:
        """Drops what belongs to the object that this one is a copy of."""


class Edits:
    """Counts the edits to the layers from which one ensemble's plans and graphs were made."""

    def __init__(self) -> None:
        self.edition = "0"  # a string, because Dynamo stops guarding on a number that changes

    def follow(self, layers: Iterable[nn.Module]) -> None:
        """Counts the next edit to each of `layers`, and to those of an ensemble in the members."""
        for layer in layers:
            blueprint = vars(layer).get("_blueprint")
            while isinstance(blueprint, Blueprint):
                FOLLOWERS.setdefault(blueprint, WeakSet()).add(self)
                blueprint = blueprint.settings.get("_blueprint")


# Two ensembles may hold one layer. Kept apart from the layers, so that no copy or pickle has it.
FOLLOWERS: WeakKeyDictionary[Blueprint, WeakSet[Edits]] = WeakKeyDictionary()
# For each layer that has run since its last edit, the settings that hold something mutable.
STATEFUL: WeakKeyDictionary[Blueprint, list[str]] = WeakKeyDictionary()


def is_stacked(module: nn.Module | None) -> TypeGuard[BaseLayer]:
    """False for an ensemble, and for a child that all members share, which stays what it was."""
    return type(module).__base__ is BaseLayer


def walk(root: BaseLayer) -> Iterator[tuple[str, BaseLayer]]:
    """Each stacked layer once, with its path, parents first."""
    shared: tuple[str, ...] = ()
    for path, module in root.named_modules():
        if module is not root and not is_stacked(module):
            shared += (path + ".",)
        elif not path.startswith(shared):
            yield path, module


def stacked_tensors(layers: Iterable[BaseLayer], group: str) -> list[Tensor]:
    """The distinct tensors in the `_parameters` or `_buffers` of `layers`."""
    held = (tensor for layer in layers for tensor in layer.__dict__[group].values())
    return list({id(tensor): tensor for tensor in held if tensor is not None}.values())
