"""The torch optimizer that sends the store layers' gradients to their tables."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial, wraps
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from param_store._base.optimizers import real
from param_store._connection.client import Client
from param_store._torch import compat, distributed, gradients, pushing, replicas, table_group
from param_store._torch.averaging import BackwardAverager
from param_store._torch.dense_side import DenseSide, Group, is_of_table
from param_store._torch.freezing import warn_if_left_unfrozen
from param_store._torch.group_list import GroupList
from param_store._torch.layers import StoreLayer, extend_zero_grad
from param_store._torch.table_group import TableGroup


@dataclass(eq=False)
class _Parts:
    """All that changes, in one place: Lightning calls our methods on a proxy of the optimizer."""

    tables: list[TableGroup] = field(default_factory=list)
    dense: DenseSide | None = None
    process_group: dist.ProcessGroup | None = None
    averager: BackwardAverager | None = None
    has_stepped: bool = False


class StoreOptimizer(torch.optim.Optimizer):
    """Steps the tables of every `Embedding` and `EmbeddingBag` in `model`, and `dense` with them.

    There is one param group for each table, beside those of `dense`. It holds the table's
    optimizer's options, and each push uses their current values, so schedulers work. `step` uses
    the rows' gradients up.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        process_group: dist.ProcessGroup | None = None,
        dense: torch.optim.Optimizer | None = None,
    ) -> None:
        tables = [TableGroup(layers) for layers in _layers_by_table(model)]
        side = None if dense is None else DenseSide(dense)
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(f"process_group must be a group with this rank, got {process_group!r}")
        for table in filter(pushing.is_in_process, tables):
            # Programs with neither option may count on this call not being collective.
            if process_group is not None and (side is not None or table.is_persistent()):
                replicas.follow_first_rank(table.table, process_group)
        self._parts = _Parts()
        options = [table.table.optimizer._options() for table in tables]
        shared = {key: value for key, value in options[0].items() if all(key in o for o in options)}
        super().__init__([table.param_group for table in tables], shared)
        self._parts = parts = _Parts(tables, side, process_group)
        extend_zero_grad(model)
        for table in tables:
            for layer in table.gradient.layers:
                layer.watch.has_optimizer, layer.on_backward = True, None
        if side is None:
            for table in tables:
                table.show_on_anchor(is_averaged_late=process_group is not None)
            return
        self.defaults = side.optimizer.defaults
        side.release_stand_ins()
        warn_if_left_unfrozen(model)
        for table in tables:
            anchors = [x._anchor for x in table.layers if not x.table._client.read_only]
            table.add_stand_in(self.defaults).serve(parts, side.optimizer, table.gradient, anchors)
        if process_group is not None:
            parts.averager = BackwardAverager(tables, process_group)
            parts.averager.watch(p for g in side.optimizer.param_groups for p in g["params"])
            parts.averager.take_layers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_parts": _Parts()} | state)  # a copy keeps no tables

    @property
    def param_groups(self) -> list[Group]:
        if not (parts := self._parts).tables:
            own: list[Group] = vars(self)["param_groups"]
            return own
        groups = [table.param_group for table in parts.tables]
        groups = groups if parts.dense is None else parts.dense.around(groups)
        return GroupList(groups, partial(setattr, self, "param_groups"))

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        if not (parts := self._parts).tables:
            vars(self)["param_groups"] = groups
            return
        own = table_group.in_order(parts.tables, self._of_tables(groups), "param_groups")
        for table, group in zip(parts.tables, own, strict=True):
            table.param_group = group
        if parts.dense is not None:
            known = {id(p) for group in parts.dense.optimizer.param_groups for p in group["params"]}
            parts.dense.take_groups(groups)
            if parts.averager is not None:
                params = (
                    p for group in parts.dense.optimizer.param_groups for p in group["params"]
                )
                parts.averager.watch(p for p in params if id(p) not in known)

    def _of_tables(self, groups: list[Group]) -> list[Group]:
        return groups if self._parts.dense is None else list(filter(is_of_table, groups))

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """That of `dense`. The rows' slots are in the store."""
        if (dense := self._parts.dense) is not None:
            return dense.optimizer.state
        own: defaultdict[Tensor, Any] = vars(self).setdefault("state", defaultdict(dict))
        return own

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        if self._parts.dense is None:
            vars(self)["state"] = state
        else:
            self._parts.dense.optimizer.state = state

    def add_param_group(self, param_group: Group) -> None:
        parts = self._parts
        if not parts.tables:
            super().add_param_group(param_group)
        elif parts.dense is None:
            raise ValueError(
                "a StoreOptimizer without dense= steps only tables; give parameters to a torch one"
            )
        else:
            parts.dense.add_param_group(param_group)
            if parts.averager is not None:
                parts.averager.watch(parts.dense.optimizer.param_groups[-1]["params"])

    def zero_grad(self, set_to_none: bool = True) -> None:
        parts = self._parts
        if parts.dense is not None:
            parts.dense.optimizer.zero_grad(set_to_none)
            if parts.averager is not None:
                parts.averager.take_layers()
        elif (caller := self._prober()) is not None:
            for table in parts.tables:
                for layer in table.layers:
                    if layer._anchor.own_grad is not None:
                        layer._anchor.grad = None
            # The probe is over, and this is our last turn before torch looks for our parameters in
            # the model. It hands over only our own kind of state without doing so.
            given = caller.f_locals.get("optim_state_dict")
            if given is not None and not _is_own_state(given):
                raise _refusal(caller)
            return
        gradients.drop([table.gradient for table in parts.tables])

    def _prober(self) -> FrameType | None:
        """`get_state_dict` and `set_state_dict` begin with a made-up step and `zero_grad`.

        Those must leave real gradients alone. They give a gradient to each anchor that takes one.
        """
        for table in self._parts.tables:
            for layer in table.layers:
                if layer._anchor.requires_grad and layer._anchor.own_grad is None:
                    return None
        return compat.distributed_checkpoint_call()

    def state_dict(self) -> dict[str, Any]:
        parts = self._parts
        if not parts.tables:
            return super().state_dict()
        if parts.dense is None and (caller := compat.distributed_checkpoint_call()):
            raise _refusal(caller)  # in place of its KeyError(0)
        for hook in compat.state_hooks(self, "state_dict_pre"):
            hook(self)
        if parts.dense is None:
            state = {"state": {}, "param_groups": table_group.pack_all(parts.tables, 0)}
        else:
            state = parts.dense.state_dict(parts.tables)
        for hook in compat.state_hooks(self, "state_dict_post"):
            state = hook(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Groups go to their tables by name, or by position where the names do not settle it."""
        parts = self._parts
        if not parts.tables:
            super().load_state_dict(state_dict)
            return
        state = dict(state_dict)
        for hook in compat.state_hooks(self, "load_state_dict_pre"):
            state = hook(self, state) or state
        saved = table_group.in_order(
            parts.tables, self._of_tables(state["param_groups"]), "state_dict"
        )
        for table, group in zip(parts.tables, saved, strict=True):
            table.check(group)
        if parts.dense is not None:
            parts.dense.load_state_dict(state)
        for table, group in zip(parts.tables, saved, strict=True):
            table.load(group)
        for hook in compat.state_hooks(self, "load_state_dict_post"):
            hook(self)

    @compat.never_compiled
    def clip_grad_norm_(
        self,
        parameters: Tensor | Iterable[Tensor],
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
    ) -> Tensor:
        """`nn.utils.clip_grad_norm_` over `parameters` and the tables together."""
        max_norm = real(max_norm, "max_norm", below=np.inf) if max_norm != np.inf else max_norm
        given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        tables, group = self._parts.tables, self._parts.process_group
        ours = {id(x) for t in tables for y in t.layers for x in (y._anchor, y._stand_in)}
        clipped = [parameter for parameter in given if id(parameter) not in ours]
        if group is not None:
            gradients.hold([t.gradient for t in tables], distributed.average(tables, group))
        for table in tables:
            if (rows := table.gradient.shown(torch.device("cpu"))) is not None:
                clipped.append(rows.detach())
                clipped[-1].grad = rows
        return nn.utils.clip_grad_norm_(clipped, max_norm, norm_type, error_if_nonfinite)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps `step` in this. Its label for the profiler is a quarter of a small step."""
        watched = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: "StoreOptimizer", *args: Any, **kwargs: Any) -> Any:
            is_watched = torch.compiler.is_compiling() or compat.is_step_watched(self)
            return (watched if is_watched else func)(self, *args, **kwargs)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One call to each shard, for all tables. A table that no backward reached is skipped.

        The rows go first, so that `dense` does not step where the store refuses their gradients.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_rows()
        if self._parts.dense is not None:
            self._parts.dense.step(self._parts.tables)
        return loss

    @compat.never_compiled
    def _step_rows(self) -> None:
        parts = self._parts
        if not parts.tables:
            raise RuntimeError(
                "a copy or a pickle of a StoreOptimizer has no tables to step; make a new "
                "StoreOptimizer, and give it this one's state_dict()"
            )
        if parts.tables[0].param_group.get("lr") == 0 and compat.distributed_checkpoint_call():
            return  # the made-up step with which it begins
        if not parts.has_stepped and parts.process_group is None:
            pushing.warn_if_ranks_drift(parts.tables, has_dense=parts.dense is not None)
        parts.has_stepped = True
        if parts.averager is not None:
            parts.averager.take_layers()
        pushing.step(parts.tables, parts.process_group)


def _layers_by_table(model: nn.Module) -> list[list[StoreLayer]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    by_table: dict[tuple[Client, str], list[StoreLayer]] = {}
    for layer in model.modules():
        if isinstance(layer, StoreLayer):
            by_table.setdefault((layer.table._client, layer.table.name), []).append(layer)
    if not by_table:
        raise ValueError("model must hold an Embedding or EmbeddingBag of param_store, got none")
    return list(by_table.values())


def _is_own_state(state: Any) -> bool:
    groups = state.get("param_groups")
    return bool(groups) and not state.get("state") and all(map(is_of_table, groups))


def _refusal(caller: FrameType) -> TypeError:
    return TypeError(
        f"{caller.f_code.co_name} takes only optimizers of the model's parameters, got a "
        "StoreOptimizer without dense=. Give it dense=, or leave it out and use its own "
        "state_dict() and load_state_dict()"
    )
