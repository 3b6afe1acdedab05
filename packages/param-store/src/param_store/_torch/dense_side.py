"""The torch optimizer inside a `StoreOptimizer`, whose groups and state join the tables'.

Its first groups come before the tables', since trainers log the rate of group 0. Groups added later
come last, as in any optimizer, so that no group changes its place in a scheduler's lists.
"""

import inspect
from typing import Any

import torch

from param_store._base.errors import warn
from param_store._torch.stand_ins import StandIn
from param_store._torch.table_group import TableGroup, pack_all

Group = dict[str, Any]


class DenseSide:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"dense must be a torch optimizer, got {type(optimizer).__name__}")
        for group in optimizer.param_groups:
            _refuse_table(group, "dense")
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise TypeError(
                f"dense must step without a closure, got {type(optimizer).__name__}, which "
                "evaluates the model several times a step; rows take one gradient a step"
            )
        self.optimizer, self._first = optimizer, len(optimizer.param_groups)
        self._has_warned = False

    def release_stand_ins(self) -> None:
        """It has them if it was given `model.parameters()` after an earlier `StoreOptimizer`."""
        for group in self.optimizer.param_groups:
            for place, param in reversed(list(enumerate(group["params"]))):
                if isinstance(param, StandIn):
                    self.optimizer.state.pop(param, None)
                    for key in group.keys() & {"params", "param_names"}:
                        del group[key][place]

    def add_param_group(self, group: Group) -> None:
        if isinstance(group, dict):  # torch refuses the rest
            _refuse_table(group, "param_group")
        self.optimizer.add_param_group(group)
        self.release_stand_ins()

    def step(self, tables: list[TableGroup]) -> None:
        is_scheduled = any("initial_lr" in group for group in self.optimizer.param_groups)
        if is_scheduled and not self._has_warned and "initial_lr" not in tables[0].param_group:
            self._has_warned = True
            warn(
                "dense has a scheduler of its own, which leaves the rows at their first rate. To "
                "schedule both, make it after the StoreOptimizer, and give it that"
            )
        self.optimizer.step()

    def take_groups(self, groups: list[Group]) -> None:
        """From a list like `around`'s."""
        self.optimizer.param_groups = [group for group in groups if not is_of_table(group)]
        self._first = list(map(is_of_table, groups)).index(True)

    def around(self, tables: list[Group]) -> list[Group]:
        groups = self.optimizer.param_groups
        return [*groups[: self._first], *tables, *groups[self._first :]]

    def state_dict(self, tables: list[TableGroup]) -> dict[str, Any]:
        """Its own, with the tables' groups, and all tensors numbered in the order of the groups."""
        state = self.optimizer.state_dict()
        first, later = state["param_groups"][: self._first], state["param_groups"][self._first :]
        count = sum(len(group["params"]) for group in first)
        moved = {key: key + len(tables) for group in later for key in group["params"]}
        state = _renumbered(state, later, moved)
        return state | {"param_groups": first + pack_all(tables, count) + state["param_groups"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        groups = [group for group in state["param_groups"] if not is_of_table(group)]
        keys = (key for group in groups for key in group["params"])
        numbers = {key: number for number, key in enumerate(keys)}
        self.optimizer.load_state_dict(_renumbered(state, groups, numbers))


def is_of_table(group: Group) -> bool:
    return "table" in group


def _refuse_table(group: Group, name: str) -> None:
    if is_of_table(group):
        raise ValueError(
            f"{name} must be for parameters alone, got a group with the key 'table', which marks "
            "a StoreOptimizer's own groups"
        )


def _renumbered(state: dict[str, Any], groups: list[Group], numbers: dict[Any, int]) -> Group:
    groups = [group | {"params": [numbers[key] for key in group["params"]]} for group in groups]
    slots = {numbers.get(key, key): value for key, value in state["state"].items()}
    return state | {"state": slots, "param_groups": groups}
