"""Tensors whose `grad` is a table's gradient, so that clipping and unscaling reach the rows.

Such a `grad` has a row for each id of the step, whatever the shape of its tensor.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from param_store._base.errors import warn
from param_store._torch import compat
from param_store._torch.gradients import TableGradient, drop
from param_store._torch.handles import Table
from param_store._torch.table_module import TableModule

NAME = "rows_stand_in"


class _ShowsRows(nn.Parameter):
    gradient: TableGradient | None = None  # a copy has none

    def _shown(self) -> Tensor | None:
        raise NotImplementedError

    @property
    def own_grad(self) -> Tensor | None:
        """What torch keeps for this tensor. No backward pass sets it."""
        return super().grad

    @property
    @compat.never_compiled
    def grad(self) -> Tensor | None:
        compat.break_graph_if_inspected("a graph cannot hold the gradient of a store's rows")
        rows = self._shown()
        return self.own_grad if rows is None else rows

    @grad.setter
    @compat.never_compiled
    def grad(self, value: Tensor | None) -> None:
        if self.gradient is not None and self.own_grad is None:
            if value is None:
                drop([self.gradient])
            elif (rows := self._shown()) is not None:
                if not isinstance(value, Tensor) or value.shape != rows.shape:
                    raise ValueError(
                        f"the gradient of a table's rows must stay a tensor of shape "
                        f"{list(rows.shape)}, got {getattr(value, 'shape', value)!r}"
                    )
                self.gradient.replace_shown(value.detach().to(rows))
                return
        Tensor.grad.__set__(self, value)  # type: ignore[union-attr]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.data, self.requires_grad).__reduce_ex__(protocol)


class Anchor(_ShowsRows):
    """The scalar through which a layer joins the graph, and its group's tensor without `dense=`.

    Only torch's clipping and `GradScaler` see the rows: programs count on its having no gradient.
    """

    is_averaged_late = False  # in `step`, so that until then the ranks' gradients differ

    def _shown(self) -> Tensor | None:
        if self.gradient is None or not any(layer.parts for layer in self.gradient.layers):
            return None
        if not compat.is_clipping_or_unscaling():
            return None
        if self.is_averaged_late:
            warn(
                "with process_group and without dense=, the rows' gradients are not in "
                "param_groups, so torch's clipping and GradScaler miss them. Give StoreOptimizer "
                "dense=, or clip with its own clip_grad_norm_"
            )
            return None
        return self.gradient.shown(self.device)


class StandIn(_ShowsRows):
    """A table's place among a model's parameters. It is empty, and never requires a gradient.

    DDP would wait for that gradient. So code that saves and restores `requires_grad`, as
    Lightning's `toggle_optimizer` does, writes False both times, and that alone cannot freeze rows.
    """

    _owners: "weakref.WeakKeyDictionary[object, torch.optim.Optimizer] | None" = None
    _anchors: Sequence[Anchor] = ()  # of the layers that switching it on thaws
    times_switched_off = 0

    def serve(
        self,
        owner: object,
        dense: torch.optim.Optimizer,
        gradient: TableGradient,
        anchors: Sequence[Anchor],
    ) -> None:
        """Shows `gradient` while `owner` lives, and not to a later optimizer of all parameters."""
        if self._owners is None:
            self._owners = weakref.WeakKeyDictionary()
        self._owners[owner], self.gradient, self._anchors = dense, gradient, anchors

    def _shown(self) -> Tensor | None:
        return self.gradient.shown(self.device) if self.gradient and self._owners else None

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.times_switched_off = 0 if value else self.times_switched_off + 1
        for anchor in self._anchors if value else ():
            anchor.requires_grad_()

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    def is_frozen(self, table: str) -> bool:
        """Whether it has been switched off along with all that its optimizers step."""
        if not (self.times_switched_off and self._owners):
            return False
        groups = (group for dense in self._owners.values() for group in dense.param_groups)
        if not any(param.requires_grad for group in groups for param in group["params"]):
            return True
        if self.times_switched_off == 1:  # and so not restored
            self.times_switched_off += 1
            warn(
                f"the rows of table {table!r} are still trained, though requires_grad=False was "
                f"set on its {NAME}. To freeze them, call requires_grad_(False) on their layer"
            )
        return False


class Family(weakref.WeakSet["StandInModule"]):
    """A layer and its copies, which all hold this one set."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class StandInModule(TableModule):
    """A module that may be given a stand-in, and keeps it out of its state."""

    def __init__(self, table: Table, persistent: bool) -> None:
        super().__init__(table, persistent)
        self._family = Family([self])
        self._is_original = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._family.add(self)
        self._is_original = False

    @property
    def _stand_in(self) -> StandIn | None:
        return compat.own_parameters(self).get(NAME)  # type: ignore[return-value]

    @contextlib.contextmanager
    def _without_stand_in(self) -> Iterator[None]:
        parameters = compat.own_parameters(self)
        hidden = {NAME: parameters[NAME]} if NAME in parameters else {}
        try:
            parameters.update(dict.fromkeys(hidden))
            yield
        finally:
            parameters.update(hidden)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self._without_stand_in():
            super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self._without_stand_in():
            super()._load_from_state_dict(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        # Under a wrapper such as DDP, `set_state_dict` wants an entry for each name listed here.
        hidden = self._stand_in
        if hidden is not None and not compat.is_setting_model_state():
            hidden = None
        return (item for item in super().named_parameters(*args, **kwargs) if item[1] is not hidden)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The stand-in follows the model's device and dtype; the rows' gradient keeps its own."""
        with self._without_stand_in():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if (stand_in := self._stand_in) is not None:
            moved = fn(stand_in.data)
            if moved.is_meta == stand_in.is_meta:
                stand_in.data = moved
            else:  # as for any parameter, which its optimizer then no longer holds
                self.register_parameter(NAME, StandIn(moved, requires_grad=False))
        return self
