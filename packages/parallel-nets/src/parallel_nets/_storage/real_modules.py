"""Makes real modules out of stacked layers.

Each is an instance of the layer's own class that holds whatever tensors it is given: one member's
slices, or all members' under vmap. They never get other tensors. So nothing is swapped in and out
of a shared template, which threads, exceptions and recomputation in backward would all disturb.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from parallel_nets._base import compat, objects
from parallel_nets._base.compare import labels
from parallel_nets._base.contents import Contents
from parallel_nets._base.snapshot import Snapshot, is_unchanged
from parallel_nets._storage import attributes, sparse, tags
from parallel_nets._storage.blueprint import BaseLayer, Unset

Convert = Callable[[Tensor], Tensor]  # from a stacked tensor to the one that a module holds
Own = Callable[[str, list[Any], bool], Any]  # from an attribute's name, values and being a label
_CONTAINERS = ("_parameters", "_buffers", "_modules")


class RealModules:
    """Real modules for a layer and all below it, and a record of how they started."""

    def __init__(self, layer: BaseLayer, parameter: Convert, buffer: Convert, own: Own) -> None:
        self._parameter, self._buffer, self._own = parameter, buffer, own
        self.memo: dict[int, Any] = {}
        self.pairs: list[tuple[BaseLayer, nn.Module]] = []
        self._starts: list[dict[str, Any]] = []
        self._linked: list[tuple[BaseLayer, nn.Module, str]] = []
        self._copies: Snapshot | None = None
        self._made: list[Tensor] = []
        self.has_tags = False
        self.was_touched = False  # whether `changes` has met anything, if only an equal value
        self.root = self._make(layer)
        for stacked, module in self.pairs:
            for name in stacked._blueprint.linked:
                if name in module.__dict__:
                    self._linked.append((stacked, module, name))
            if isinstance(module, nn.RNNBase):
                compat.refresh_rnn(module)
            elif isinstance(module, BaseLayer):  # an ensemble inside the members
                module._start_afresh()
        if self._linked:
            values = objects.relink(self.linked_values(), self.memo)
            for (_, module, name), value in zip(self._linked, values, strict=True):
                module.__dict__[name] = value

    def put_tags(self) -> None:
        """Gives the tensors their attributes. They must have been made for these modules."""
        for layer, module in self.pairs if self.has_tags else ():
            tags.write(module.__dict__, layer._blueprint.tags)

    def linked_values(self) -> list[Any]:
        """The attributes that refer to the model's own parts, which are copied for each call."""
        return [module.__dict__[name] for _, module, name in self._linked]

    def tensors(self) -> list[tuple[Tensor, Tensor]]:
        """Each stacked tensor, and the one that the modules were given for it."""
        return [(stacked, self.memo[id(stacked)]) for stacked in self._made]

    def unlink(self, changes: list[tuple[BaseLayer, str, Any]]) -> list[Any]:
        """The new values, with the ensemble's parts in place of these modules and tensors."""
        # The root may be a weak proxy, whose `modules()` begin with the layer itself.
        back: dict[int, Any] = {id(module): next(layer.modules()) for layer, module in self.pairs}
        back.update((id(made), stacked) for stacked, made in self.tensors())
        return objects.relink([value for _, _, value in changes], back)

    def _tensors(self, held: dict[str, Any], convert: Convert) -> dict[str, Any]:
        memo, result = self.memo, {}
        for name, tensor in held.items():
            if tensor is not None and id(tensor) not in memo:
                memo[id(tensor)] = convert(tensor)
                self._made.append(tensor)
            result[name] = memo.get(id(tensor))
        return result

    def _make(self, layer: BaseLayer) -> nn.Module:
        source = layer.__dict__
        blueprint = source["_blueprint"]
        module: nn.Module = object.__new__(blueprint.kind)
        self.memo[id(layer)] = module
        self.pairs.append((layer, module))
        state = module.__dict__
        state.update(blueprint.settings)
        for name, values in blueprint.own.items():
            value = self._own(name, values, name in labels(blueprint.kind))
            if value is not Unset:
                state[name] = value
        if attributes.HOOKS in state:
            attributes.install_hooks(state)
        state["training"] = source["training"]
        if blueprint.tags:
            self.has_tags = True
        if blueprint.layouts:
            self._restore_layouts(source, blueprint.layouts)
        state["_parameters"] = self._tensors(source["_parameters"], self._parameter)
        state["_buffers"] = self._tensors(source["_buffers"], self._buffer)
        children = state["_modules"] = source["_modules"].copy()
        for name, child in children.items():
            if type(child).__base__ is BaseLayer:  # `is_stacked`, without the cost of a call
                made = self.memo.get(id(child))
                children[name] = self._make(child) if made is None else made
        return module

    def _restore_layouts(self, source: dict[str, Any], layouts: dict[str, sparse.Layout]) -> None:
        for group, convert in (("_parameters", self._parameter), ("_buffers", self._buffer)):
            for name, tensor in source[group].items():
                if name not in layouts or tensor is None or id(tensor) in self.memo:
                    continue
                made = self._tensors({name: tensor}, convert)[name]
                if issubclass(type(made), Tensor) and made.is_sparse and made.ndim < tensor.ndim:
                    row = sparse.in_layout(made, layouts[name])
                    if type(made) is nn.Parameter:
                        row = nn.Parameter(row.detach(), made.requires_grad)
                    self.memo[id(tensor)] = row

    def watch(self) -> None:
        """Records every module's attributes, so that `changes` can tell what a call did to them."""
        self.put_tags()
        self._starts, self.was_touched, holders = [], False, []
        for _, module in self.pairs:
            state = module.__dict__
            start = state.copy()
            holders.append(state.values())
            for name in _CONTAINERS:
                start[name] = state[name].copy()
                holders.append(state[name].values())
            self._starts.append(start)
        self._contents = Contents(holders)
        made = map(self.memo.__getitem__, map(id, self._made))
        self._marks = [x.__dict__ for x in made if issubclass(type(x), Tensor)]
        self._mark_count = sum(map(len, self._marks))
        if self._linked:
            stop = set(map(id, self.memo.values()))
            self._copies = Snapshot(self.linked_values(), stop, values=False)

    def tensors_are_unmarked(self) -> bool:
        """Whether no tensor has gained an attribute, as one does when it is tagged or frozen."""
        return sum(map(len, self._marks)) == self._mark_count

    def changes(self) -> list[tuple[BaseLayer, nn.Module, str]]:
        """The attributes that were set or deleted, and the per-call copies that were edited."""
        if (
            not (self.has_tags or self._linked)
            and self._contents.are_intact()
            and self.tensors_are_unmarked()
        ):
            return []
        self.was_touched = True
        made = map(self.memo.__getitem__, map(id, self._made))
        if self.has_tags or tags.any_on(made):
            for layer, module in self.pairs:
                tags.update(module.__dict__, layer._blueprint.tags)
        edited = self._copies.changed() if self._copies else ()
        found = [
            (layer, module, name)
            for layer, module, name in (self._linked if edited else ())
            if id(module.__dict__.get(name)) in edited
        ]
        if self._contents.are_intact():
            return found
        for (layer, module), start in zip(self.pairs, self._starts, strict=True):
            state = module.__dict__
            if _is_as_it_started(state, start):
                continue
            for name in state.keys() | start.keys():
                same = _same_items if name in _CONTAINERS else is_unchanged
                if not same(state.get(name, Unset), start.get(name, Unset)):
                    found.append((layer, module, name))
        return found


def _is_as_it_started(state: dict[str, Any], start: dict[str, Any]) -> bool:
    """Only the containers, of which `start` has copies, may be other objects than before."""
    others = sum(map(operator.is_not, state.values(), start.values()))
    return (
        len(state) == len(start)
        and others == len(_CONTAINERS)
        and all(_same_items(state[name], start[name]) for name in _CONTAINERS)
    )


def _same_items(a: Any, b: Any) -> bool:
    return a.keys() == b.keys() and all(a[key] is b[key] for key in a)


def plain_copy(root: BaseLayer, index: int) -> nn.Module:
    """Member `index` as a module that shares nothing with `root`."""
    real = RealModules(
        root,
        lambda p: nn.Parameter(p.detach()[index].clone(), p.requires_grad),
        lambda b: b.detach()[index].clone(),
        lambda name, values, is_label: values[index],
    )
    # A copy that outlives the call needs attributes of its own.
    layers = [layer for layer, _ in real.pairs]
    live = {key: x for key, x in attributes.common(layers).items() if objects.is_live(x)}
    memo = attributes.structure(layers) | live | real.memo
    places, values = [], []
    for layer, module in real.pairs:
        blueprint = layer._blueprint
        own = {name: held[index] for name, held in blueprint.own.items()}
        for name, value in (blueprint.settings | own).items():
            if value is Unset:
                continue
            if name in labels(blueprint.kind):
                if type(value) is dict:
                    module.__dict__[name] = dict(value)
                continue
            places.append((module, name))
            values.append(value)
    for (module, name), value in zip(places, objects.copy_values(values, memo), strict=True):
        module.__dict__[name] = value
    real.put_tags()
    for layer, module in real.pairs:
        for name in layer._blueprint.tags:
            module.__dict__.pop(name, None)
        if attributes.HOOKS in module.__dict__:
            attributes.install_hooks(module.__dict__)
    return real.root
