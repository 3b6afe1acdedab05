"""How n modules of one architecture are stored.

A tree of `StackedLayer`s mirrors one member's tree of modules. Each holds its layer's parameters
and buffers under their own names with a leading member axis, which is all there is to the
`state_dict` layout. The layer's class and other attributes lie beside them, in a `Blueprint`, so
that real modules can be made again.
"""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from parallel_nets._base import compare, compat
from parallel_nets._storage import attributes, sparse
from parallel_nets._storage.blueprint import BaseLayer, Blueprint, is_stacked
from parallel_nets._storage.blueprint import Unset as Unset  # pickles look for it here
from parallel_nets._storage.train_eval import switch

_FORWARD_SET = (
    "the members will not call a forward that is set on a stacked layer; register a hook on it, or "
    "change the members before making the ensemble"
)


class StackedLayer(BaseLayer):
    """One layer of every member. Its settings can be read and set as on the layer itself."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            blueprint = self.__dict__.get("_blueprint")
            if blueprint is not None and name in blueprint.own:
                raise AttributeError(
                    f"each member has its own {name!r}; read it through member(i)"
                ) from None
            if blueprint is not None and self._is_class_setting(name):
                return getattr(blueprint.kind, name)
            if blueprint is None or name not in blueprint.settings:
                raise
            return blueprint.settings[name]

    def __setattr__(self, name: str, value: Any) -> None:
        blueprint = self.__dict__.get("_blueprint")
        if blueprint is not None and is_stacked(self):
            if name == "forward":
                warnings.warn(_FORWARD_SET, RuntimeWarning, stacklevel=2)
            elif name == compat.BACKWARD_HOOK_KIND:
                blueprint.outdate_plans()
                blueprint.settings[name] = value
        if blueprint is not None and name not in self.__dict__:
            blueprint.outdate_plans()
            is_plain = not isinstance(value, nn.Module) and self._is_class_setting(name)
            if name in blueprint.settings or name in blueprint.own or is_plain:
                if isinstance(value, Tensor):
                    raise TypeError(f"{name} is a plain attribute and cannot be given a tensor")
                blueprint.own.pop(name, None)
                blueprint.settings[name] = value
                return
        super().__setattr__(name, value)

    def _is_class_setting(self, name: str) -> bool:
        """Whether the members have a default in their class, and no value of their own."""
        blueprint = self._blueprint
        if name.startswith("__") or name in blueprint.settings or hasattr(type(self), name):
            return False
        if any(name in held for held in (self._parameters, self._buffers, self._modules)):
            return False
        default = inspect.getattr_static(blueprint.kind, name, Unset)
        return default is not Unset and not hasattr(type(default), "__get__")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"a stacked {self._blueprint.kind.__name__} cannot be called alone; "
            "call the ensemble, or take a plain copy with member(i)"
        )

    def train(self, mode: bool = True) -> Self:
        if self._blueprint.kind.train is nn.Module.train:
            return super().train(mode)
        switch(self, "train", mode)
        return self

    def eval(self) -> Self:
        if self._blueprint.kind.eval is nn.Module.eval:
            return self.train(False)
        switch(self, "eval")
        return self

    def _get_name(self) -> str:
        if is_stacked(self):
            return f"Stacked{self._blueprint.kind.__name__}"
        return type(self).__name__

    def extra_repr(self) -> str:
        held = self._parameters.items()
        return ", ".join(f"{name}={list(p.shape)}" for name, p in held if p is not None)


def stack_into(root: StackedLayer, members: Sequence[nn.Module], ignored: tuple[str, ...]) -> None:
    """Fills the empty `root` with copies of `members`."""
    for i, member in enumerate(members):
        compare.check_member(member, f"member {i}")
        if i:
            compare.require_alike(members[0], member, "member 0", f"member {i}", ignored=ignored)
            _require_same_mode(members[0], member, i)
    memo: dict[int, Any] = {}
    built: list[tuple[BaseLayer, Sequence[nn.Module]]] = []
    _stack_tree(root, members, memo, built)
    root._blueprint.ignored = ignored
    attributes.gather(built)
    for layer, _ in built:
        if layer is not root:  # so that a hook added to the stacked layer reaches every member
            for name in (*compat.CALL_HOOKS, *compat.HOOK_OPTIONS):
                layer.__dict__[name] = layer._blueprint.settings[name]


def _require_same_mode(first: nn.Module, member: nn.Module, i: int) -> None:
    for (path, a), b in zip(first.named_modules(), member.modules(), strict=True):
        if a.training != b.training:
            raise ValueError(
                f"members must be in the same mode, but {path or 'the model'} has "
                f"training={a.training} in member 0 and training={b.training} in member {i}; "
                "call train() or eval() on each first"
            )


def _stack_tree(
    layer: StackedLayer,
    modules: Sequence[nn.Module],
    memo: dict[int, Any],
    built: list[tuple[BaseLayer, Sequence[nn.Module]]],
) -> None:
    first = modules[0]
    memo[id(first)] = layer
    built.append((layer, modules))
    layer.training = first.training
    layer._non_persistent_buffers_set.update(first._non_persistent_buffers_set)
    blueprint = layer.__dict__["_blueprint"] = Blueprint(type(first), {}, {}, [])
    for group in ("_parameters", "_buffers"):
        for name, tensor in vars(first)[group].items():
            if tensor is not None and tensor.layout is not torch.strided:
                blueprint.layouts[name] = sparse.layout_of(tensor)
            if tensor is not None and id(tensor) not in memo:
                stack = sparse.stack([vars(m)[group][name].detach() for m in modules])
                stack = stack if stack.is_sparse else stack.contiguous()
                trainable = group == "_parameters"
                memo[id(tensor)] = nn.Parameter(stack, tensor.requires_grad) if trainable else stack
            vars(layer)[group][name] = None if tensor is None else memo[id(tensor)]
    for name, child in first._modules.items():
        if child is not None and id(child) not in memo:
            children: list[Any] = [module._modules[name] for module in modules]
            if getattr(child, "_is_singleton", False) and all(c is child for c in children):
                memo[id(child)] = child
            else:
                _stack_tree(StackedLayer(), children, memo, built)
        layer._modules[name] = None if child is None else memo[id(child)]
