"""Plans a change, and above all those that delete from, redefine, drop or replace a table."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from param_store._base.interrupts import Step
from param_store._base.settings import CONFIGURABLE, Settings
from param_store._protocol import table_requests as requests
from param_store._shard.lineage import Lineage, Origin
from param_store._shard.state import State
from param_store._shard.table import ShardTable

# Gives the table that an `Adopt` stands for, or None if the shard did not make that action.
Arrivals: TypeAlias = Callable[[str], ShardTable | None]


def plan(
    state: State, lineage: Lineage, actions: list[Any], number: int, arrivals: Arrivals
) -> list[Step]:
    """As `State.plan`, for change `number`."""
    if not (actions and isinstance(actions[0], requests.TableAction)):
        return state.plan(actions)
    names = {action.table for action in actions if isinstance(action, requests.TableAction)}
    if len(names) != len(actions):
        raise ValueError("a change that manages tables must have one such action for each table")
    steps: list[Step] = []
    revise = partial(setattr, lineage, "revision", number)
    for action in actions:
        name = action.table
        match action:
            case requests.Delete():
                table = _table(state, name)
                state.check_ids(table.settings, action.ids, moves_rows=False)
                steps += [partial(state.provisional.discard, name), *table.plan_delete(action.ids)]
            case requests.Configure():
                steps += [*_plan_configure(state, lineage, action), revise]
            case requests.Mark():
                steps.append(partial(state.mark, name, action.provisional))
            case requests.Remove():
                held: list[dict[str, Any]] = [state.tables, lineage.origins, lineage.versions]
                steps += [partial(each.pop, name, None) for each in (*held, lineage.loads)]
                steps += [partial(state.provisional.discard, name), revise]
            case requests.Adopt() if (staged := arrivals(action.folder)) is not None:
                steps += [partial(state.tables.update, {name: staged}), revise]
                steps.append(partial(state.mark, name, action.provisional))
                steps.append(partial(lineage.loads.pop, name, None))
                steps.append(partial(lineage.origins.update, {name: Origin(**action.origin)}))
            case requests.Join():
                if name not in lineage.origins:
                    raise ValueError(f"table {name!r} has had no restore to join")
                joined = lineage.origins[name].joined(action)
                steps.append(partial(lineage.origins.update, {name: joined}))
            case _:
                raise ValueError(f"there is no staged table for {name!r}")
    return steps


def _table(state: State, name: str) -> ShardTable:
    if (table := state.table(name)).settings.shape is not None:
        raise ValueError(f"{table.settings.label} is not a table")
    return table


def _plan_configure(state: State, lineage: Lineage, action: requests.Configure) -> list[Step]:
    table, wanted = _table(state, action.table), Settings.from_json(action.settings)
    if lineage.versions.get(action.table, 0) > action.replaces:
        return []
    settings = table.settings.with_options({key: getattr(wanted, key) for key in CONFIGURABLE})
    settings.require_same(wanted)
    changed = table.reconfigured(settings, state.shard, state.num_shards)
    return [
        partial(state.tables.update, {action.table: changed}),
        partial(lineage.versions.update, {action.table: action.version}),
        *changed.plan_caps(),
    ]
