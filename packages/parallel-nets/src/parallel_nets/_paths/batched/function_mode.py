"""Lets a hand-written `forward` compute for all members at once.

The code runs once, under vmap, so its tensors have one member's shapes and a hidden member axis.
A function mode sees every torch call and sends it one of three ways: to a rule of ours, to vmap's
rule if that is trusted, or through a loop over the members. Whatever fits none of them raises, and
`engine` then undoes the attempt and loops over the layer that it came from.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parallel_nets._base import compat
from parallel_nets._base.arguments import leaves, map_members, map_tensors
from parallel_nets._paths.batched import distribution_rules, vmap_safe
from parallel_nets._paths.batched.function_rules import COMPOSITES, RULES
from parallel_nets._paths.batched.generators import Generators
from parallel_nets._paths.batched.own_rules import by_own_rule, has_own_rule
from parallel_nets._paths.batched.vmap_safe import DRAWING, TAKING_AXES, TRUSTED, VIEW_OR_COPY
from parallel_nets._storage.own_memory import STORAGE_READERS
from spec_core.containers import map_leaves

_Tensor: Any = Tensor
_VIEWS: dict[Any, Any] = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}
_DATA = _Tensor.data.__get__
_REQUIRES_GRAD = _Tensor.requires_grad.__get__
_AUTOGRAD = (Tensor.backward, Tensor.register_hook, torch.autograd.backward, torch.autograd.grad)
_GRAD = _Tensor.grad.__get__
_SET_FLAG = (Tensor.requires_grad_, _Tensor.requires_grad.__set__)
_EMPTY = (torch.empty, torch.empty_like, Tensor.new_empty)
_UNCHECKED = TRUSTED - DRAWING - TAKING_AXES - {*_EMPTY}
_LAYOUT_READERS = STORAGE_READERS | {"data_ptr", "dim_order", "is_contiguous", "stride"}
READS_LAYOUT = "which depends on how a tensor lies in memory"
SEEDS = "it seeds or rewinds torch's random generator"
DRAWS_IN_PYTHON = "it draws from Python's or NumPy's random generator"
REPLACES_BUFFER = "it replaces a buffer"


class Unbatchable(RuntimeError):
    """Its message completes the phrase "runs in a loop because ..."."""


class ModelUnbatchable(Unbatchable):
    """Looping over one layer would not help."""


class WritesToInput(ModelUnbatchable):
    """Raised before the write. Another attempt can work on `InputCopies`."""


class Changed(ModelUnbatchable):
    """About an attribute. It is found before or after the code has run, so no line raises it."""

    def __init__(self, reason: str, attribute: str) -> None:
        super().__init__(reason)
        self.attribute = attribute


class BatchMode(TorchFunctionMode):
    def __init__(self, n: int, level: int, generators: Generators) -> None:
        self.generators = generators
        self.n = n
        self.level = level
        self.lasting: list[Tensor] = []  # tensors that outlive the call: inputs and buffers
        self.guarded: list[Tensor] = []  # inputs whose autograd history a write could change
        self.unregistered: list[Tensor] = []  # those inside attributes, which all members read
        self.parameters: list[Tensor] = []
        self.copies: list[Tensor] = []  # tensors that may alias otherwise than in a lone member
        self.undo: list[tuple[Tensor, Tensor, bool]] = []  # with old values and `requires_grad`
        self.failure: Exception | None = None  # kept in case `forward` swallows it
        self.on_loop: Callable[[str], None] | None = None
        self._unchecked = _UNCHECKED
        self._saving_hooks = compat.saved_tensor_hooks(False)

    def reveal(self, value: Any) -> Any:
        """Tensors with their member axis in front, of size 1 if they are shared."""
        if isinstance(value, Tensor):
            tensor, axis = compat.reveal_axis(value, self.level)
            if axis is None:
                return tensor.unsqueeze(0)
            return tensor.movedim(axis, 0) if axis else tensor
        if isinstance(value, tuple | list | dict):
            return map_tensors(self.reveal, value)
        return value

    def hide(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return compat.hide_axis(value, 0, self.level) if value.shape[0] == self.n else value[0]
        return map_tensors(self.hide, value)

    def is_batched(self, value: Any) -> bool:
        return isinstance(value, Tensor) and compat.reveal_axis(value, self.level)[1] is not None

    def before_writing(self, tensor: Tensor) -> None:
        if any(compat.shares_memory(tensor, copy) for copy in self.copies):
            raise Unbatchable("it writes in place to a reshaped or unregistered tensor")
        if any(compat.shares_memory(tensor, held) for held in self.unregistered):
            raise ModelUnbatchable("it writes in place to a tensor inside an attribute")
        if any(compat.shares_memory(tensor, held) for held in self.guarded):
            raise WritesToInput("it writes in place to an argument")
        for held in (*self.lasting, *self.parameters):
            if compat.shares_memory(tensor, held) and not any(held is t for t, *_ in self.undo):
                self.remember(held)

    def remember(self, held: Tensor) -> None:
        self.undo.append((held, held.detach().clone(), held.requires_grad))

    def is_checkpointing(self) -> bool:
        return bool(compat.saved_tensor_hooks(False) != self._saving_hooks)

    def refuse_checkpointing(self) -> None:
        """Backward would run the code again, when vmap and the mode are long gone."""
        if self.is_checkpointing():
            raise Unbatchable("it uses activation checkpointing")

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            self.refuse_checkpointing()
            if not kwargs:
                if func in self._unchecked:
                    return func(*args)
                kwargs = {}
            elif kwargs.get("generator") is not None:
                raise ModelUnbatchable("it draws from a generator of its own")
            if func not in DRAWING or kwargs.get("training") is False:
                return self._dispatch(func, args, kwargs)
            if any(isinstance(x, torch.Generator) for x in args):
                raise ModelUnbatchable("it draws from a generator of its own")
            self.before_drawing()
            result = self._dispatch(func, args, kwargs)
            self.generators.drew()
            return result
        except Exception as error:
            self.failure = error
            raise

    def notice(self, value: Any) -> Any:
        """Once a sparse tensor is about, every call is checked for one: vmap's gradients fail."""
        if _is_sparse(value):
            self._unchecked = frozenset()
        return value

    def before_drawing(self) -> None:
        if self.generators.were_set():
            raise ModelUnbatchable(SEEDS)

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        rule = RULES.get(func)
        if rule is None:
            return self._without_rule(func, args, kwargs)
        return self._by_rule(rule, func, args, kwargs)

    def _by_rule(self, rule: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        suspended = compat.suspend_vmap()
        try:
            reveal = self.reveal
            result = rule(self, *map(reveal, args), **{k: reveal(kwargs[k]) for k in kwargs})
        finally:
            compat.resume_vmap(suspended)
        if result is NotImplemented:
            return self._each_member(func, args, kwargs)
        return self.hide(result)

    def _without_rule(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("out") is not None:
            raise Unbatchable("it passes out=")
        if func in vmap_safe.IN_PLACE or (func in TRUSTED and kwargs.get("inplace")):
            self.before_writing(compat.reveal_axis(args[0], self.level)[0])
            return func(*args, **kwargs)
        if not self._unchecked:
            operands = leaves((args, kwargs))
            if any(map(_is_sparse, operands)) and any(map(self.is_batched, operands)):
                return self._each_member(func, args, kwargs)
        if func in _EMPTY:
            return self._for_each_member(func(*args, **kwargs))
        if func in TAKING_AXES and _has_no_axes(args, kwargs):
            return self._each_member(func, args, kwargs)
        if func in TRUSTED or (func in vmap_safe.WITHOUT_AUTOCAST and not compat.autocasting()):
            return func(*args, **kwargs)
        if func in vmap_safe.WITHOUT_SCALARS and not _has_odd_scalar((*args, *kwargs.values())):
            return func(*args, **kwargs)
        if has_own_rule(func, args):
            return by_own_rule(func, args, kwargs, self.n, self.level)
        if func in _VIEWS:
            return self._view(func, args, kwargs)
        if func in VIEW_OR_COPY:
            return self._unsure_alias(args[0], func(*args, **kwargs))
        if func in COMPOSITES:
            known = len(self.copies)
            with self:
                result = COMPOSITES[func](*args, **kwargs)
            del self.copies[known:]  # it returns new tensors, and these would only hold memory
            return result
        if func == _DATA:
            tensor, axis = compat.reveal_axis(args[0], self.level)
            data = tensor.detach() if compat.is_traced(tensor) else tensor.data
            return data if axis is None else compat.hide_axis(data, axis, self.level)
        if func == _REQUIRES_GRAD:
            return compat.reveal_axis(args[0], self.level)[0].requires_grad
        name = _name(func)
        if func in _AUTOGRAD:
            raise Unbatchable(f"it calls {name}")
        batched = any(map(self.is_batched, leaves((args, kwargs))))
        if func.__name__ in _LAYOUT_READERS and batched:
            raise ModelUnbatchable(f"it calls {name}, {READS_LAYOUT}")
        if func == _GRAD and batched:
            raise Unbatchable("it reads .grad")
        if func in _SET_FLAG or func.__name__ == "__set__":
            outliving = (*self.lasting, *self.unregistered)
            if batched or any(args[0] is held for held in outliving):
                raise Unbatchable(f"it sets {'.requires_grad' if func in _SET_FLAG else name}")
            return func(*args, **kwargs)
        in_place = kwargs.get("inplace") or _is_in_place(func.__name__)
        if not batched:
            if in_place and args and isinstance(args[0], Tensor):
                self.before_writing(args[0])
            return self.notice(func(*args, **kwargs))
        if func is compat.all_true() or func is Tensor.__bool__:
            answer = distribution_rules.common_answer(func, self.reveal(args[0]))
            if answer is not None:
                return answer
        elif func in distribution_rules.RULES and self._unchecked:
            return self._by_rule(distribution_rules.RULES[func], func, args, kwargs)
        if in_place:
            raise Unbatchable(f"it calls {name}, which works in place")
        return self._each_member(func, args, kwargs)

    def _for_each_member(self, empty: Tensor) -> Tensor:
        """Room for each member's values, so that filling it with noise gives each its own."""
        plain = empty.layout is torch.strided and not empty.requires_grad
        if self.is_batched(empty) or not (plain and empty.is_floating_point() and empty.numel()):
            return empty
        return compat.hide_axis(empty.new_empty(self.n, *empty.shape), 0, self.level)

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return func(*args, **kwargs)
        except RuntimeError:  # our layers' outputs have other strides than torch's
            return self._unsure_alias(args[0], _VIEWS[func](*args, **kwargs))

    def _unsure_alias(self, source: Tensor, result: Tensor) -> Tensor:
        if self.is_batched(source):
            self.copies += [compat.reveal_axis(x, self.level)[0] for x in (source, result)]
        return result

    def _each_member(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = _name(func)
        sources: list[Tensor] = []

        def split(leaf: Any) -> Any:
            if not self.is_batched(leaf):
                return iter([leaf] * self.n)
            sources.append(self.reveal(leaf))
            return iter(sources[-1].unbind())

        def join(*results: Any) -> Any:
            if all(result is None for result in results) and func.__name__ != "__get__":
                return None
            if not all(isinstance(result, Tensor) for result in results):
                raise Unbatchable(f"it reads a tensor into Python with {name}")
            if any(result.shape != results[0].shape for result in results):
                raise Unbatchable(f"{name} gives each member another shape")
            if results[0].layout is not torch.strided:
                raise Unbatchable(f"{name} gives a sparse tensor")
            stack = torch.stack(results)
            viewed = [x for x in sources if compat.shares_memory(x, results[0])]
            self.copies += [*viewed, stack] if viewed else []
            return stack

        suspended = compat.suspend_vmap()
        try:
            slices = map_leaves(split, (args, kwargs))
            calls = [map_leaves(next, slices) for _ in range(self.n)]
            versions = list(map(compat.version, sources))
            for source in sources:  # a function that we do not know may write to its arguments
                if any(source is held for held in self.lasting):
                    self.before_writing(source)
            result = map_members(join, [func(*a, **k) for a, k in calls])
            if result is None or versions != list(map(compat.version, sources)):
                raise Unbatchable(f"it calls {name} for its side effect")
        finally:
            compat.resume_vmap(suspended)
        if self.on_loop is not None:
            self.on_loop(name)
        return self.hide(result)


def _has_no_axes(args: Any, kwargs: dict[str, Any]) -> bool:
    axes = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
    if axes is None and (kwargs.get("keepdim") or kwargs.get("keepdims") or args[2:]):
        return True
    return any(isinstance(x, tuple | list) and not x for x in (*args[1:], *kwargs.values()))


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is not torch.strided


def _has_odd_scalar(arguments: tuple[Any, ...]) -> bool:
    """Whether a 0-d tensor is an index, or takes part in type promotion."""
    tensors = [x for x in arguments if isinstance(x, Tensor) and x.dtype != torch.bool]
    return any(
        not x.ndim and (not x.is_floating_point() or any(y.dtype != x.dtype for y in tensors))
        for x in tensors
    )


def _name(func: Any) -> str:
    if func.__name__ in ("__get__", "__set__"):
        return f".{func.__self__.__name__}"
    return f"{func.__name__.strip('_') if func.__name__.endswith('__') else func.__name__}()"


def _is_in_place(name: str) -> bool:
    if name.endswith("__"):
        return name.startswith(("__i", "__set")) and name not in ("__int__", "__index__")
    return name.endswith("_")
