"""One table of a `StoreOptimizer`: its layers, its param group, and that group in a state."""

import copy
from typing import Any, NamedTuple

from torch import Tensor

from param_store._base.errors import warn
from param_store._base.optimizers import RowOptimizer
from param_store._connection.client import TablePush
from param_store._torch import stand_ins, step_marks
from param_store._torch.copied_layers import CopiedStandIns
from param_store._torch.gradients import Gradient, TableGradient
from param_store._torch.layers import StoreLayer
from param_store._torch.stand_ins import StandIn

# {identity: {rate: {}}} in each group of a state, but not in those of release 0.1. It has keys
# alone, since torch.distributed.checkpoint would refuse older checkpoints for lacking a new value.
_MADE_FOR = "row_optimizer"
_FROM_TORCH = (
    ", as from a plain torch optimizer. To go on from a run on torch's layers, "
    "load its weights alone"
)


class _Origin(NamedTuple):
    """The row optimizer that a loaded state was taken with, as far as it says."""

    identity: str | None
    rate: str | None

    def may_be(self, optimizer: RowOptimizer) -> bool:
        is_same_kind = self.identity in (None, _identity(optimizer))
        return is_same_kind and self.rate in (None, _rate(optimizer))


class TableGroup:
    def __init__(self, layers: list[StoreLayer]) -> None:
        self.layers, self.table = layers, layers[0].table
        self.gradient = TableGradient([layer._pending for layer in layers])
        self._followed = self.table.optimizer
        self._origin: _Origin | None = None  # until the next step
        self._copied: CopiedStandIns | None = None
        self._packed: dict[str, Any] = {}
        self._shared: dict[str, Any] = {}
        anchors = [layer._anchor for layer in layers]
        self._group = {"params": anchors, "table": self.table.name, **self._followed._options()}

    def show_on_anchor(self, *, is_averaged_late: bool) -> None:
        for layer in self.layers:
            layer._anchor.gradient = None
        first = self.layers[0]._anchor
        first.gradient, first.is_averaged_late = self.gradient, is_averaged_late

    def add_stand_in(self, dense_defaults: dict[str, Any]) -> StandIn:
        """Ties one to all the layers. That of an earlier optimizer of the same layers stays."""
        stand_in = self.layers[0]._stand_in
        if stand_in is None or (stand_in.gradient or self.gradient).layers != self.gradient.layers:
            stand_in = StandIn(self.layers[0]._like.clone(), requires_grad=False)
        for layer in self.layers:
            layer.register_parameter(stand_ins.NAME, stand_in)
        self._copied = CopiedStandIns(self.layers)
        # Where the defaults have betas, a scheduler that cycles momentum reads every group's.
        self._shared = {"betas": dense_defaults["betas"]} if "betas" in dense_defaults else {}
        self._group |= {"params": [stand_in]} | self._shared | self._followed._options()
        return stand_in

    def _optimizer(self) -> RowOptimizer | None:
        """None once the table has been dropped."""
        settings = self.table._client.settings.get(self.table.name)
        return None if settings is None else settings.optimizer

    @property
    def param_group(self) -> dict[str, Any]:
        """It takes the options of a table's new optimizer, unless a state of that came first."""
        now, group = self._optimizer(), self._group
        if now is not None and now is not self._followed:
            was_loaded = self._origin is not None and self._origin.may_be(now)
            if now != self._followed:
                kept = group.keys() if was_loaded else ()
                options = {k: v for k, v in now._options().items() if k not in kept}
                for key in self._followed._options().keys() - now._options().keys():
                    group.pop(key, None)
                group |= {k: v for k, v in self._shared.items() if k not in group} | options
                if "initial_lr" in group and not was_loaded:
                    group["initial_lr"] = group["lr"]
            self._followed = now
        return group

    @param_group.setter
    def param_group(self, group: dict[str, Any]) -> None:
        self._group = group

    def push(self, gradient: Gradient) -> TablePush:
        settings = self.table._settings
        group = self._group if settings.optimizer is self._followed else self.param_group
        usual = vars(settings.optimizer).items()
        options = {key: group[key] for key, value in usual if group.get(key, value) != value}
        return TablePush(settings, *gradient, options, distinct=True, scheduled=True)

    def stepped(self) -> None:
        if self._origin is not None:
            self._group, self._origin = self.param_group, None
        for layer in self.gradient.layers:
            layer.watch.stepped()
        if self._copied is not None:
            self._copied.warn_if_averaged(self.table.name)

    def _mark(self) -> dict[str, int]:
        return {} if self.is_persistent() else step_marks.mark(self.table)

    def is_persistent(self) -> bool:
        """Then the model's state has the rows, and may be loaded after this one."""
        return any(layer.persistent for layer in self.layers)

    def pack(self, first_index: int) -> dict[str, Any]:
        """The group as a state holds it, with its tensors numbered from `first_index`."""
        packed = dict(self.param_group)
        tensors: list[Tensor] = packed["params"]
        packed["params"] = list(range(first_index, first_index + len(tensors)))
        if (optimizer := self._optimizer()) is not None:
            packed[_MADE_FOR] = {_identity(optimizer): {_rate(optimizer): {}}}
        step = self._mark().get(step_marks.KEY)
        if isinstance(tensors[0], StandIn):  # no such state is older, so `dcp.load` may ask for it
            packed[step_marks.KEY] = step
        elif step is not None:
            packed[step_marks.KEY] = {str(step): {}}
        self._packed = dict(packed)
        return packed

    def _is_refilled(self, saved: dict[str, Any]) -> bool:
        """Whether `dcp.load` has put a checkpoint's values into the group that `pack` last gave.

        What that has as keys is then not the checkpoint's.
        """
        made_for = self._packed.get(_MADE_FOR, {})
        return saved.get(_MADE_FOR) is made_for and saved["params"] is not self._packed["params"]

    def check(self, saved: dict[str, Any]) -> None:
        """Warns where a loaded group does not fit the table."""
        if (optimizer := self._optimizer()) is None:
            return
        step = saved.get(step_marks.KEY)
        if isinstance(step, dict):
            step = None if self._is_refilled(saved) else next(map(int, step), None)
        if not self.is_persistent():
            step_marks.check(self.table, {step_marks.KEY: step})
        own, options = _identity(optimizer), optimizer._options()
        if (other := self._origin_of(saved).identity or own) == own:
            if not (missing := sorted(options.keys() - saved.keys())):
                return
            other = f"one without {missing}"
        taken = {key: saved[key] for key in options if key in saved}
        warn(
            f"table {self.table.name!r} has {optimizer}, but the loaded state is of another "
            f"optimizer, {other}. The table keeps its rule, and now steps with {taken}"
        )

    def _origin_of(self, saved: dict[str, Any]) -> _Origin:
        if self._is_refilled(saved) or not saved.get(_MADE_FOR):
            return _Origin(None, None)
        identity, rates = next(iter(saved[_MADE_FOR].items()))
        return _Origin(identity, next(iter(rates), None))

    def load(self, saved: dict[str, Any]) -> None:
        own = {"params": self.param_group["params"], "table": self.table.name}
        self._origin = self._origin_of(saved)
        options = {k: v for k, v in saved.items() if k not in (_MADE_FOR, step_marks.KEY, *own)}
        self._group = own | self._shared | copy.deepcopy(options)


def pack_all(groups: list[TableGroup], first_index: int) -> list[dict[str, Any]]:
    packed = []
    for group in groups:
        packed.append(group.pack(first_index))
        first_index += len(packed[-1]["params"])
    return packed


def in_order(
    groups: list[TableGroup], saved: list[dict[str, Any]], what: str
) -> list[dict[str, Any]]:
    """The saved group of each table: by name, or else those that are left, in their order."""
    names, saved_names = [g.table.name for g in groups], [group.get("table") for group in saved]
    if len(saved) != len(groups):
        raise ValueError(
            f"{what} must have parameter groups for the {len(names)} tables {names}, "
            f"got {len(saved)} for {saved_names}"
            + _FROM_TORCH
            * (what == "state_dict" and not saved)
        )
    places: dict[Any, list[int]] = {}
    for place, name in enumerate(saved_names):
        places.setdefault(name, []).append(place)
    found = [places[name].pop(0) if places.get(name) else None for name in names]
    rest = iter(sorted(set(range(len(saved))) - set(found)))
    order = [next(rest) if place is None else place for place in found]
    if order != sorted(order):
        warn(
            f"the loaded state has the tables {saved_names}, and this optimizer {names}. Its "
            "groups are matched by name, but a scheduler's state goes by position; keep the "
            "layers in their old order"
        )
    return [saved[place] for place in order]


def _identity(optimizer: RowOptimizer) -> str:
    """Its class and settings, apart from the rate: carrying that over is what a state is for."""
    options = (f"{key}={value!r}" for key, value in optimizer._options().items() if key != "lr")
    return f"{type(optimizer).__name__}({', '.join(options)})"


def _rate(optimizer: RowOptimizer) -> str:
    return f"lr={optimizer._options()['lr']!r}"
