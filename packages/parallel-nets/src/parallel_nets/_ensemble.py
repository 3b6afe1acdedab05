"""n modules of one architecture as one module."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from parallel_nets._base import compat
from parallel_nets._base.arguments import as_method, marked
from parallel_nets._base.compare import as_ignored
from parallel_nets._base.member_axis import batch_first
from parallel_nets._paths.compiled import compiled_call, enrol, original
from parallel_nets._paths.engine import Engine, Root
from parallel_nets._paths.loop import run_loop
from parallel_nets._paths.plan import Plan
from parallel_nets._paths.routing import route_rows
from parallel_nets._storage import editing
from parallel_nets._storage.blueprint import stacked_tensors
from parallel_nets._storage.real_modules import plain_copy
from parallel_nets._storage.selection import Members, Selection, as_index, as_indices, mark_zeroed
from parallel_nets._storage.stacked import stack_into


class _UnlessMembersHaveIt:
    """A method that gives way to a submodule, tensor or attribute of the members with its name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._name = function, function.__name__

    def __get__(self, ensemble: Any, kind: type | None = None) -> Any:
        if ensemble is None:
            return self._function
        blueprint, name = ensemble._blueprint, self._name
        tensors = ensemble._parameters, ensemble._buffers
        for held in (ensemble._modules, *tensors, blueprint.settings):
            if name in held:
                return held[name]
        return functools.partial(self._function, ensemble)


class Ensemble(Root):
    """Copies of `members`, run together.

    `ensemble(x)` equals `torch.stack([member(x) for member in members], dim=1)`, leaf by leaf.
    `ignore` names attributes, at any depth, in which the members may differ. Each keeps its own.
    """

    _forced_loop: ClassVar[str | None] = None
    _member_labels: ClassVar[tuple[str, ...]] = ("_engine", "_token")

    def __init__(self, members: Iterable[nn.Module], *, ignore: Iterable[str] = ()) -> None:
        nn.Module.__init__(self)
        self._stack(members, as_ignored(ignore))

    def _stack(self, members: Iterable[nn.Module], ignored: tuple[str, ...] = ()) -> None:
        if isinstance(members, nn.Sequential) or not isinstance(members, Iterable):
            raise TypeError(f"members must be a list of modules, got a {type(members).__name__}")
        modules = list(members)
        if not modules:
            raise ValueError("members must hold at least one module, got none")
        self._size = len(modules)
        self._start_afresh()
        stack_into(self, modules, ignored)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.__dict__.update(_engine=Engine(), _token=enrol(self))

    def __len__(self) -> int:
        return self._size

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(None, args, kwargs)

    @_UnlessMembersHaveIt
    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """As calling the ensemble, for another method. "actor.get_action" is a submodule's."""
        return self._call(None, args, kwargs, as_method(method))

    def subset(self, indices: Sequence[int] | Tensor) -> "Subset":
        """A live view of some members. Only they are computed, and gradients reach the ensemble."""
        return Subset(self, as_indices(indices, self._size))

    def route(self, index: Sequence[int] | Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Sends row b of every tensor argument through member `index[b]`. Outputs are [B, ...]."""
        if torch.compiler.is_dynamo_compiling():
            return compat.call_eagerly(route_rows, self, index, args, kwargs)
        return route_rows(self, index, args, kwargs)

    def member(self, i: int) -> nn.Module:
        """A plain copy of member `i`, of the original class."""
        return plain_copy(self, as_index(i, self._size, "i"))

    def plan(self, *, method: str | None = None) -> Plan:
        """How each layer is run in the current mode, and why: for `method`, or for all so far."""
        chosen = None if method is None else as_method(method)
        return self._engine.plan(self, self._forced_loop, chosen)

    def init_members(self, fn: Callable[[nn.Module], object]) -> Self:
        """Does `member.apply(fn)` for each member in turn."""
        editing.init_members(self, self._size, fn)
        return self

    def lerp_(self, source: "Ensemble", tau: float) -> Self:
        """Moves every parameter the fraction `tau` towards `source`'s, and copies the buffers."""
        if not isinstance(source, Ensemble):
            raise TypeError(f"source must be an Ensemble, got {type(source).__name__}")
        editing.lerp(self, source, tau)
        return self

    def set_member(
        self, i: int, module: nn.Module, optimizer: editing.MemberState | None = None
    ) -> Self:
        """Replaces member `i` by a copy of `module`, and clears its state in `optimizer`."""
        editing.set_member(self, as_index(i, self._size, "i"), self._size, module, optimizer)
        return self

    def select_(
        self, indices: Sequence[int] | Tensor, optimizer: editing.MemberState | None = None
    ) -> Self:
        """Keeps the members `indices`, in that order. Repeating an index clones its member."""
        kept = as_indices(indices, self._size)
        editing.select(self, kept, optimizer)
        self._resized(len(kept))
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        mark_zeroed(stacked_tensors(self._engine.layers(self), "_parameters"))

    def extra_repr(self) -> str:
        kind = f"{self._size} x {self._blueprint.kind.__name__}"
        return ", ".join(filter(None, (kind, super().extra_repr())))

    def _resized(self, size: int) -> None:
        self._size = size

    def _mark(self, n: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The arguments of one member's `forward`, with each per-member tensor as a `Stack`."""
        if not kwargs and len(args) == 1 and isinstance(args[0], Tensor):
            return args, kwargs
        return marked(n, args, kwargs)

    def _mark_rows(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The same for `route`, where nothing has a member axis."""
        return self._mark(self._size, args, kwargs)

    def _call(
        self, indices: list[int] | None, args: Any, kwargs: dict[str, Any], method: str = ""
    ) -> Any:
        """`method` is "" for a plain call."""
        if torch.compiler.is_dynamo_compiling():
            from parallel_nets._paths.strict_export import exported_call, is_exporting

            if is_exporting():
                return exported_call(self, indices, args, kwargs, method)
            return compiled_call(self, indices, args, kwargs, method)
        everyone = Members(range(self._size))
        if torch.compiler.is_exporting():
            return original(self)._compute(everyone, indices, args, kwargs, method)
        if not compat.is_tracing():
            return self._compute(everyone, indices, args, kwargs, method)
        with warnings.catch_warnings():  # our own reads of sizes only check them or pick a method
            warnings.filterwarnings(
                "ignore",
                "Converting a tensor|torch.tensor results|Iterating",
                module="parallel_nets",
            )
            return self._compute(everyone, indices, args, kwargs, method)

    def _compute(
        self, everyone: Members, indices: list[int] | None, args: Any, kwargs: Any, method: str
    ) -> Any:
        n = self._size if indices is None else len(indices)
        if method in ("", "forward"):
            args, kwargs = self._mark(n, args, kwargs)
        else:  # a subclass knows the arguments of `forward` only
            args, kwargs = marked(n, args, kwargs)
        if not (self._forced_loop or everyone.compiled):
            output = self._engine.run_natively(self, everyone, indices, args, kwargs, method)
            if output is not None:
                return output
        return batch_first(self._run(everyone, indices, args, kwargs, method), n)

    def _run(
        self, everyone: Members, indices: list[int] | None, args: Any, kwargs: Any, method: str = ""
    ) -> Any:
        """The outputs for marked arguments, with a leading member axis of size n or 1."""
        if indices is not None:
            selection = Selection(self._engine.layers(self), indices, everyone)
            output = self._run(selection.members, None, args, kwargs, method)
            selection.write_back()
            return output
        if self._forced_loop:
            return run_loop(self, everyone, self._size, args, kwargs, method=method)
        return self._engine.run(self, everyone, self._size, args, kwargs, method)


class Subset:
    """Some members of an ensemble, called like the ensemble."""

    _indices: list[int] = []  # noqa: RUF012 (Dynamo may call len() on a bare instance)

    def __init__(self, ensemble: Ensemble, indices: list[int]) -> None:
        self._ensemble, self._indices, self._size = ensemble, indices, len(ensemble)

    def __len__(self) -> int:
        return len(self._indices)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs, "")

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """As calling the subset, for another method."""
        return self._call(args, kwargs, as_method(method))

    def _call(self, args: Any, kwargs: dict[str, Any], method: str) -> Any:
        if self._ensemble._size != self._size:
            raise RuntimeError(
                f"this subset was taken from {self._size} members, and the ensemble now has "
                f"{self._ensemble._size}; call subset() again"
            )
        return self._ensemble._call(self._indices, args, kwargs, method)
