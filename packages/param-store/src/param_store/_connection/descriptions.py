"""What the shards' descriptions say together, when a change may have reached only some of them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from param_store._base.errors import DataLossError

Description: TypeAlias = dict[str, Any]


def merge(shards: Sequence[Description]) -> Description:
    """One description of a whole store. Counts add up; where steps differ, the highest wins.

    While a table is being configured or replaced, the first shard's settings stand for all.
    """
    tables: dict[str, dict[str, Any]] = {}
    notes: dict[str, Any] = {}
    hidden = remnants(shards)
    for shard in shards:
        for name, table in shard["tables"].items():
            if name in hidden:
                continue
            if name not in tables:
                tables[name] = dict(table)
                continue
            merged = tables[name]
            if merged["settings"] != table["settings"] and len(set(lineages(shards, name))) == 1:
                raise ValueError(
                    f"the shards hold different definitions of table {name!r}; "
                    "repeat the configure or the load that did not finish"
                )
            merged["step"] = max(merged["step"], table["step"])
            for count in ("rows", "waiting", "evicted_idle", "evicted_full"):
                merged[count] += table[count]
        for key, value in shard["notes"].items():
            notes[key] = max(value, notes.get(key, value))
    return {"tables": tables, "notes": notes}


def remnants(shards: Sequence[Description]) -> set[str]:
    """The parts that an unfinished import or drop left, which are no table.

    A shard's part is provisional during an import or a drop, or until its next change.
    """
    marked = [set(shard.get("provisional", ())) for shard in shards]
    found = set()
    for name in set().union(*marked):
        held = [name in own for own, s in zip(marked, shards, strict=True) if name in s["tables"]]
        if all(held) and len(held) < len(shards):
            found.add(name)
    return found


def is_unfinished(shards: Sequence[Description], name: str) -> bool:
    """Whether an import or a drop of `name` is under way, or was cut short."""
    return name in remnants(shards) or any(name in shard.get("staged", ()) for shard in shards)


def lineages(shards: Sequence[Description], name: str) -> list[tuple[str, int]]:
    """Each shard's token of the table's last load, and version of its settings."""
    return [tuple(shard.get("lineage", {}).get(name, ("", 0))) for shard in shards]


def require_everywhere(shards: Sequence[Description], name: str) -> None:
    """Raises unless every shard has its part of one and the same table."""
    for shard in shards:
        if name not in shard["tables"]:
            raise DataLossError(
                f"shard {shard['shard']} has lost all its rows of table {name!r}; "
                "roll back with store.load() or store.restore()"
            )
    merge([shard | {"lineage": {}} for shard in shards])  # raises if the settings differ at all
