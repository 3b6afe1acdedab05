"""Taking instants of several shards that belong together, while other clients manage tables.

A load, `configure` or drop reaches the shards one by one, and so does a save. Each instant says
where its tables came from, and which change last redefined one. If no shard has had such a change
by the time that the last has its instant, the instants show the tables as they were defined at one
moment. What is left is to see that nothing was half done at that moment.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from param_store._base.errors import warn
from param_store._connection import descriptions
from param_store._connection.client import Client
from param_store._connection.descriptions import Description
from param_store._protocol import requests

PATIENCE_S = 5.0  # of pauses; the time in which a shard is busy with the other change is extra
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.25
_MAX_NAMES = 20  # in one message

_T = TypeVar("_T")


class _UnsettledError(Exception):
    pass


def records_loads(shards: Sequence[Description]) -> bool:
    """False for one shard, which has no need to, or if any runs release 0.1."""
    return all("provenance" in shard for shard in shards)


class Agreement:
    """`reach` repeats an attempt, which takes the instants and has them checked."""

    def __init__(self, client: Client, only: str | None = None) -> None:
        self._client, self._only = client, only
        self._pause_s, self._left_s = _FIRST_PAUSE_S, PATIENCE_S

    def reach(self, attempt: Callable[[], _T]) -> _T:
        while True:
            try:
                return attempt()
            except _UnsettledError:
                pass
            self._pause()
            # Asking is cheaper than an instant, and uses up none of the bases that shards remember.
            while self._left_s > 0 and not self._is_whole(self._client.describe(self._only)):
                self._pause()

    def _pause(self) -> None:
        time.sleep(self._pause_s)
        self._left_s -= self._pause_s
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)

    def _is_whole(self, shards: Sequence[Description]) -> bool:
        return not (_mixed(shards, self._only) or _incomplete(shards, self._only))

    def check(self, instants: Sequence[Description], *, are_dumps: bool) -> None:
        """Comes after the last instant is fixed. Returns only if they may be written."""
        if len(instants) == 1:
            return
        has_moved = self._has_moved(instants, are_dumps)
        if self._left_s > 0 and (has_moved or not self._is_whole(instants)):
            raise _UnsettledError
        if has_moved:
            raise RuntimeError(
                "nothing was saved, since other clients kept loading, configuring or dropping "
                f"tables for {PATIENCE_S:g} seconds; try again"
            )
        if mixed := _mixed(instants, self._only):
            raise ValueError(_refusal(mixed))
        # These rows may be all that is left of a table. A reader of one table refuses them itself.
        if self._only is None and (names := _incomplete(instants, None)):
            warn(f"the save lacks rows of {_listed(names)}, since some shard has lost its part")

    def _has_moved(self, instants: Sequence[Description], are_dumps: bool) -> bool:
        # A shard of release 0.1 answers nothing until its dump has been read.
        asked = [s for s, own in enumerate(instants) if "provenance" in own or not are_dumps]
        replies = self._client.call(dict.fromkeys(asked, requests.Describe(self._only)))
        return any(_stand(replies[shard].header) != _stand(instants[shard]) for shard in asked)


def _stand(shard: Description) -> Any:
    """What changes when a table is replaced, redefined or dropped, as far as the shard tells."""
    if "provenance" in shard:
        return shard["provenance"]["revision"]
    return {name: table["settings"] for name, table in shard["tables"].items()}


def _names(shards: Sequence[Description], only: str | None) -> list[str]:
    names = {name for shard in shards for name in shard["tables"] if only in (None, name)}
    return sorted(names - descriptions.remnants(shards))


def _mixed(shards: Sequence[Description], only: str | None) -> dict[str, str]:
    """The tables that a "load" or a "configure" has reached on only some shards."""
    loading = {shard["provenance"]["loading"] for shard in shards if "provenance" in shard} - {None}
    found = {}
    for name in _names(shards, only):
        holders = [shard for shard in shards if name in shard["tables"]]
        known = [shard["provenance"] for shard in holders if "provenance" in shard]
        first, *rest = (shard["tables"][name]["settings"] for shard in holders)
        is_awaited = any(own["loads"].get(name) in loading for own in known)
        if is_awaited or len({own["sources"].get(name) for own in known}) > 1:
            found[name] = "load"
        elif any(settings != first for settings in rest):
            found[name] = "configure"
    return found


def _incomplete(shards: Sequence[Description], only: str | None) -> list[str]:
    """The tables that are in use, and yet missing on some shard."""
    found = []
    for name in _names(shards, only):
        parts = [shard["tables"][name] for shard in shards if name in shard["tables"]]
        is_used = any(part["step"] or part["rows"] for part in parts)
        if is_used and len(parts) < len(shards) and parts[0]["settings"]["sharding"] == "mix":
            found.append(name)
    return found


def _refusal(mixed: dict[str, str]) -> str:
    faults = []
    if names := [name for name, cause in mixed.items() if cause == "load"]:
        faults.append(
            f"a load of {_listed(names)} has reached only some shards, so the rows are partly old "
            "and partly new; repeat that load, or use store.load(path, tables=[name])"
        )
    if names := [name for name, cause in mixed.items() if cause == "configure"]:
        faults.append(
            f"the shards hold different definitions of {_listed(names)}; repeat the configure or "
            "the load that did not finish"
        )
    return (
        f"nothing was saved, since {'. Also, '.join(faults)}. The other tables are whole, and can "
        "be saved after that, or after store.drop(name)"
    )


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _MAX_NAMES
    shown = ", ".join(map(repr, names[:_MAX_NAMES])) + f" and {rest} more" * (rest > 0)
    return f"table{'s' * (len(names) > 1)} {shown}"
