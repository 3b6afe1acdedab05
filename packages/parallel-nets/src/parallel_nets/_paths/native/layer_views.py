"""Shows stacked layers to traced code as one member's modules."""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from parallel_nets._base import compat
from parallel_nets._base.arguments import entry_point
from parallel_nets._paths.layer_rules import USER_RULES
from parallel_nets._paths.native.graph import Graph, Held, Value
from parallel_nets._paths.native.guards import MISSING, Guards
from parallel_nets._paths.native.sandbox import Sandbox
from parallel_nets._paths.native.stand_ins import Instance, StandIn, meaning, require
from parallel_nets._paths.native.symbols import Symbol
from parallel_nets._storage.blueprint import BaseLayer, is_stacked

_LOOKUPS = ("__getattribute__", "__getattr__")


class LayerView(Instance):
    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        box, layer = meaning(self)
        box.require_plain_call(layer)
        return self.forward(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        kind = meaning(self)[1]._blueprint.kind
        if type(key) is slice and kind in (nn.ModuleList, nn.Sequential):
            return (_Sequence if kind is nn.Sequential else _Layers)(list(self)[key])
        return Instance.__getitem__(self, key)


class _Layers(StandIn):
    """A slice of a container."""

    __slots__ = ()

    def __len__(self) -> int:
        return len(meaning(self))

    def __iter__(self) -> Any:
        return iter(meaning(self))


class _Sequence(_Layers):
    __slots__ = ()

    def __call__(self, input: Any) -> Any:
        return functools.reduce(lambda x, layer: layer(x), meaning(self), input)


class ModelSandbox(Sandbox):
    def __init__(self, guards: Guards, graph: Graph) -> None:
        super().__init__(guards)
        self._graph = graph
        self._root: BaseLayer | None = None

    def call(self, layer: BaseLayer, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        self._root = layer
        try:
            return entry_point(self.once(layer, lambda: self._view(layer)), method)(*args, **kwargs)
        finally:
            self._made.clear()  # a cycle, which would keep the ensemble's memory until a collection
            self._root = None

    def _view(self, layer: BaseLayer) -> LayerView:
        kind = layer._blueprint.kind
        require(not issubclass(kind, BaseLayer), "it holds an ensemble")
        ordinary = all(getattr(kind, name) is getattr(nn.Module, name) for name in _LOOKUPS)
        require(ordinary, f"{kind.__name__} computes its attributes")
        return LayerView((self, layer))

    def stand_in(self, value: Any) -> Any:
        return self._view(value) if is_stacked(value) else super().stand_in(value)

    def class_of(self, item: Any) -> type:
        if type(item) is not LayerView:
            return super().class_of(item)
        kind: type = meaning(item)[1]._blueprint.kind
        return kind

    def require_plain_call(self, layer: BaseLayer) -> None:
        kind, settings = layer._blueprint.kind, layer._blueprint.settings
        require(kind not in USER_RULES, f"{kind.__name__} has a rule")
        require(self.guards.attribute(kind, "__call__") is nn.Module.__call__, "it has __call__")
        hooks = [*compat.global_hooks(), *(settings[name] for name in compat.CALL_HOOKS)]
        require(not any(map(self.guards.length, hooks)), f"{kind.__name__} has hooks")

    def attribute(self, view: Any, layer: Any, name: str) -> Any:
        """A setting that comes or goes outdates all plans, so that needs no guard."""
        if type(view) is not LayerView:
            return super().attribute(view, layer, name)
        state, blueprint = vars(layer), layer._blueprint
        in_class = inspect.getattr_static(blueprint.kind, name, MISSING)
        if isinstance(in_class, property):
            return self.of_class(view, blueprint.kind, name)
        require(name not in blueprint.own, f"each member has its own {name}")
        if name == "training":
            # The root's mode is part of a trace's key, and its dict would close a cycle.
            return state[name] if layer is self._root else self.guards.entry(state, name)
        if name == "_modules":
            return self.entries(state[name])
        if name in blueprint.settings:
            return self._entry(name, blueprint.settings)
        if in_class is not MISSING:
            return self.of_class(view, blueprint.kind, name)
        if name in state["_modules"]:
            return self._entry(name, state["_modules"])
        for group in (state["_parameters"], state["_buffers"]):
            if name in group:
                return self._tensor(group, name)
        require(name not in compat.MODULE_INTERNALS, f"it reads {name}")
        for group in ("_modules", "_parameters", "_buffers"):
            self.guards.length(state[group])
        return self.of_class(view, blueprint.kind, name)  # which raises AttributeError

    def _tensor(self, group: dict[str, Any], name: str) -> Any:
        tensor = self.guards.entry(group, name)
        if tensor is None:
            return None
        if tensor.dtype is not torch.float32 or not tensor.is_cpu or tensor.is_sparse:
            for field in ("dtype", "is_cpu"):  # otherwise the kernel checks these in each call
                self.guards.attribute(tensor, field)
            return self.wrap(tensor)
        shape = tuple(tensor.shape[1:])
        return self.once(tensor, lambda: Symbol(Value(self._graph, shape, Held(tensor, shape))))
