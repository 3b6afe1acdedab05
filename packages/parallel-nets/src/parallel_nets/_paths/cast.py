"""The real modules that play the members in a loop, kept from call to call where they can be.

Making them costs more than a small model's `forward`. So a call of all members, in plain eager code
on the CPU, leaves them for the next one. That takes them only if the ensemble is still made of the
same layers, tensors and settings. A call holds its cast alone, and gives it back only if it has
succeeded and changed nothing but plain attributes; so threads and exceptions cannot disturb one.
"""

import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from parallel_nets._base import compat
from parallel_nets._base.arguments import leaves
from parallel_nets._base.contents import Contents
from parallel_nets._paths.lasting_slices import LastingSlices, can_last
from parallel_nets._paths.loop_tensors import Slices
from parallel_nets._storage import attributes
from parallel_nets._storage.blueprint import BaseLayer, Edits
from parallel_nets._storage.keeping import Change, SharedState
from parallel_nets._storage.real_modules import RealModules
from parallel_nets._storage.selection import Members

# The method that is called, and whether it is in training, grad and inference mode.
Occasion = tuple[str, bool, bool, bool]
_KEPT: weakref.WeakKeyDictionary[BaseLayer, dict[Occasion, "LastingCast"]]
_KEPT = weakref.WeakKeyDictionary()


class Cast:
    """The modules and tensors for one call."""

    def __init__(
        self, layers: list[BaseLayer], members: Members, slices: Slices, exact_layouts: bool = False
    ) -> None:
        self.layers, self.slices, self.exact_layouts = layers, slices, exact_layouts
        self._members = members

    def shared_state(self, size: int) -> SharedState | None:
        """A watch on the settings from now on, or None if it is known that none is mutable."""
        return SharedState(self.layers, size)

    def member(self, position: int) -> RealModules:
        """Its modules, watched from before its code runs."""
        slices, members = self.slices, self._members
        index = members.indices[position]
        real = RealModules(
            self.layers[0],
            lambda parameter: slices.parameter(parameter, position),
            lambda buffer: slices.buffer(buffer, position),
            lambda name, values, is_label: members.of(values[index]),
        )
        for _, module in real.pairs:
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False
        real.watch()
        return real

    def dismiss(self) -> None:
        """Settings have been separated, so the members that are still to run need new modules."""

    def finish(self, changes: list[tuple[int, Change]]) -> bool:
        """Ends a call that made these `changes`. False if it leaves tensors to be stored."""
        return False

    def keep(self, layer: BaseLayer) -> None:
        """After `finish`, once the attributes that changed have been stored."""

    def check_saved_only(self, output: Any) -> None:
        """Lets a backward from `output` pass an updated parameter whose value it does not need."""


class LastingCast(Cast):
    slices: LastingSlices

    def __init__(self, layers: list[BaseLayer], members: Members, occasion: Occasion) -> None:
        weak_root: Any = weakref.proxy(layers[0])  # this lasts as long as the root, and no longer
        layers = [weak_root, *layers[1:]]
        super().__init__(layers, members, LastingSlices(layers, members))
        self._has_state = bool(attributes.shared_state(layers))
        self._shared: SharedState | None = None
        self._occasion, self._dismissed = occasion, False
        self._modules: dict[int, RealModules] = {}
        self._edits = Edits()
        self._edits.follow(layers)
        self._modes = [layer.training for layer in layers]
        self._sources = Contents(_sources(layers))
        self._own = Contents(_own_values(layers))

    def member(self, position: int) -> RealModules:
        real = self._modules.get(position)
        if real is None:
            real = self._modules[position] = super().member(position)
        return real

    def shared_state(self, size: int) -> SharedState | None:
        if self._has_state and not (self._shared and self._shared.is_current()):
            self._shared = super().shared_state(size)
        return self._shared

    def renew(self, members: Members) -> bool:
        """Readies it for another call, or gives False if the ensemble has changed."""
        return (
            self._edits.edition == "0"
            and members.indices == self._members.indices
            and [layer.training for layer in self.layers] == self._modes
            and self._sources.are_intact()
            and self._own.are_intact()
            and self.slices.renew()
        )

    def dismiss(self) -> None:
        self._modules.clear()
        self._dismissed = True

    def finish(self, changes: list[tuple[int, Change]]) -> bool:
        if self._dismissed or not self.slices.are_intact():
            return False
        if changes and not all(_is_plain_attribute(name) for _, (_, name, _) in changes):
            return False
        for real in self._modules.values():
            if real.was_touched:
                if not real.tensors_are_unmarked():
                    return False
                real.watch()
        self.slices.store_buffers()
        return True

    def keep(self, layer: BaseLayer) -> None:
        if not self._own.are_intact():
            if not all(map(_is_self_contained, self.layers)):
                return
            self._own = Contents(_own_values(self.layers))
        _KEPT.setdefault(layer, {})[self._occasion] = self

    def check_saved_only(self, output: Any) -> None:
        outdate = self.slices.outdate_graphs
        for leaf in leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(lambda _: outdate())


def kept_cast(layer: BaseLayer, members: Members, method: str) -> Cast | None:
    """The cast of an earlier call like this one, if it still serves."""
    kept = _KEPT.get(layer)
    if not (kept and is_plain_call(members)):
        return None
    cast = kept.pop(_occasion(layer, method), None)
    if cast is None or cast.renew(members):
        return cast
    kept.clear()  # the others may hold memory that the ensemble has given up
    return None


def new_cast(layers: list[BaseLayer], members: Members, method: str, exact_layouts: bool) -> Cast:
    layer = layers[0]
    if not exact_layouts and is_plain_call(members):
        if can_be_kept(layers):
            return LastingCast(layers, members, _occasion(layer, method))
        _KEPT.pop(layer, None)
    return Cast(layers, members, Slices(layer, members, exact_layouts), exact_layouts)


def can_be_kept(layers: list[BaseLayer]) -> bool:
    return all(map(_is_self_contained, layers)) and can_last(layers)


def _occasion(layer: BaseLayer, method: str) -> Occasion:
    return method, layer.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def is_plain_call(members: Members) -> bool:
    everyone = type(members.indices) is range and not (members.tensors or members.compiled)
    return everyone and compat.runs_plainly() and not torch.compiler.is_compiling()


def _is_self_contained(layer: BaseLayer) -> bool:
    """Whether a real module needs nothing that is copied or converted for each call."""
    blueprint = layer._blueprint
    special = blueprint.linked or blueprint.tags or blueprint.layouts
    renormalises = blueprint.settings.get("max_norm")
    return not (special or renormalises or issubclass(blueprint.kind, BaseLayer))


def _is_plain_attribute(name: str) -> bool:
    return not (name in compat.MODULE_INTERNALS or name == attributes.HOOKS or "." in name)


def _sources(layers: list[BaseLayer]) -> Iterator[Collection[Any]]:
    """What real modules are made from, and can change without counting as an edit."""
    for layer in layers:
        for group in (layer._parameters, layer._buffers, layer._modules):
            yield group.values()
        for name in compat.CALL_HOOKS:
            yield layer._blueprint.settings[name].values()


def _own_values(layers: list[BaseLayer]) -> Iterator[Collection[Any]]:
    for layer in layers:
        yield from layer._blueprint.own.values()
