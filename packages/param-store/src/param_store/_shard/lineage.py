"""Where each table's content and settings last came from, so that repeats can be recognised.

Ranks load a state without telling each other. One client's n-th load in a row of some content is
taken for the same load as any other's n-th, as long as both belong to one job.
"""

import dataclasses
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from param_store._protocol.table_requests import Join, Loader


@dataclass(frozen=True)
class Origin:
    """The load that last replaced a table."""

    token: str  # the same on every shard that it has reached
    digest: str
    began: int  # this shard's latest change when the load began
    number: int  # of the change that ended it
    world: int
    count: int = 0
    ranks: dict[str, str] = field(default_factory=dict)  # the client that had it, for each

    def covers(self, load: Loader) -> bool:
        """Whether `load` is this one again, from a rank that comes late."""
        if load.digest != self.digest or load.count > self.count or load.changed > self.began:
            return False
        if load.connected < self.number:
            return True
        # A client that connected since is of a restarted job, unless its rank is still to come.
        is_awaited = self.ranks.get(str(load.rank), load.loader) == load.loader
        return 0 < load.world == self.world and is_awaited

    def joined(self, load: Loader | Join) -> "Origin":
        own = {str(load.rank): load.loader} if 0 < load.world == self.world else {}
        return dataclasses.replace(self, count=max(self.count, load.count), ranks=self.ranks | own)

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


@dataclass
class Lineage:
    origins: dict[str, Origin] = field(default_factory=dict)
    versions: dict[str, int] = field(default_factory=dict)  # of settings, raised by `configure`
    revision: int = 0  # the last change that redefined or dropped a table
    # The id of the last load of the whole store, for each table that it brought and that remains.
    loads: dict[str, str] = field(default_factory=dict)
    is_on_all: bool = False  # whether every shard records that load, as release 0.1 does not

    def record_load(self, load_id: str, names: Iterable[str], *, is_on_all: bool) -> None:
        self.loads, self.is_on_all = dict.fromkeys(names, load_id), is_on_all

    def provenance(self, names: Collection[str]) -> dict[str, Any]:
        """Shards whose parts of a table belong together have the same `sources` for it."""
        loads = {name: self.loads[name] for name in names if name in self.loads}
        tokens = {name: self.token(name) for name in names if name in self.origins}
        sources = (loads if self.is_on_all else {}) | tokens
        return {"revision": self.revision, "sources": sources, "loads": loads}

    def token(self, name: str) -> str:
        return self.origins[name].token if name in self.origins else ""

    def describe(self, names: Iterable[str]) -> dict[str, list[Any]]:
        """The token and the version of those tables that have either."""
        known = (name for name in names if name in self.origins or name in self.versions)
        return {name: [self.token(name), self.versions.get(name, 0)] for name in known}

    def to_json(self) -> dict[str, Any]:
        origins = {name: origin.to_json() for name, origin in self.origins.items()}
        data = {"origins": origins, "versions": dict(self.versions), "revision": self.revision}
        return data | ({"loads": dict(self.loads), "on_all": self.is_on_all} if self.loads else {})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Lineage":
        origins = {name: Origin(**origin) for name, origin in data["origins"].items()}
        loads = dict(data.get("loads", {})), data.get("on_all", False)
        return cls(origins, dict(data["versions"]), data["revision"], *loads)
