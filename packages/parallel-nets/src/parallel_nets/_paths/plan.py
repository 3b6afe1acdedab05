"""The table that `plan()` makes of how each layer runs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from parallel_nets._paths.batched.attempt import static_reason
from parallel_nets._paths.batched.findings import Findings
from parallel_nets._paths.layer_rules import USER_RULES
from parallel_nets._storage.blueprint import BaseLayer, walk

_WAYS = ("batched", "rule", "partly looped", "loop")  # from the best to the worst
_NATIVE = "part of a native program"


class LayerPlan(NamedTuple):
    name: str
    layer: str
    method: str
    reason: str


class Plan(tuple[LayerPlan, ...]):
    """How each layer is run. It prints as a table."""

    def __repr__(self) -> str:
        rows = [LayerPlan._fields, *((row.name or "(model)", *row[1:]) for row in self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def native_plan(root: BaseLayer) -> Plan:
    kinds = ((path, layer._blueprint.kind.__name__) for path, layer in walk(root))
    return Plan(LayerPlan(*kind, "batched", _NATIVE) for kind in kinds)


def slowest(plans: Sequence[Plan]) -> Plan:
    columns = zip(*plans, strict=True)
    return Plan(max(rows, key=lambda row: _WAYS.index(row.method)) for rows in columns)


def plan_of(
    root: BaseLayer,
    name: str,
    found: Findings | None,
    *,
    why_all_loop: str | None,
    why_no_program: str | None,
    is_chain: bool,
    is_native: Callable[[BaseLayer], bool],
) -> Plan:
    """For the method `name`, where the whole call is not a native program."""
    looped, notes = ({}, {}) if found is None else (found.looped, found.notes)
    where = "" if name == "forward" else f"in {name}(), "
    rows: list[LayerPlan] = []
    for path, layer in walk(root):
        kind = layer._blueprint.kind
        outer = next((row for row in rows if _decides_for(row, path)), None)
        cause = (not path and why_all_loop) or static_reason(layer) or looped.get(id(layer))
        if outer is not None:
            method, reason = outer.method, f"{where}it is inside {outer.name or 'the model'}"
        elif cause:
            method, reason = "loop", where + cause
        elif kind in USER_RULES:
            method, reason = "rule", "a registered rule"
        elif id(layer) in notes:
            method, reason = "partly looped", where + notes[id(layer)]
        elif found is not None and (is_native(layer) or _is_inside_native(rows, path)):
            method, reason = "batched", _NATIVE
        elif is_chain:
            method, reason = "batched", "part of a chain of known layers"
        elif found is not None:
            method, reason = "batched", "its forward runs once for all members"
            if why_no_program and not path:
                reason += f"; it is not one program, since {why_no_program}"
        else:
            method, reason = "batched", "expected; the first call will tell"
        rows.append(LayerPlan(path, kind.__name__, method, reason))
    return Plan(rows)


def _is_inside_native(rows: list[LayerPlan], path: str) -> bool:
    return any(row.reason == _NATIVE and _holds(row, path) for row in rows)


def _holds(outer: LayerPlan, path: str) -> bool:
    return not outer.name or path.startswith(outer.name + ".")


def _decides_for(outer: LayerPlan, path: str) -> bool:
    return outer.method in ("loop", "rule") and _holds(outer, path)
