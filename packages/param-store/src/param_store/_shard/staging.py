"""Tables that are built beside the ones that they will replace: one place for each name.

Loads of the same content share a place, since a row that is put twice is the same row. A KeyError
tells a client that its place has gone, and that it must claim again.
"""

import logging
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from param_store._base.interrupts import Steps
from param_store._protocol import table_requests as requests
from param_store._protocol.message import need
from param_store._protocol.requests import Action, Define
from param_store._shard.engine import Engine
from param_store._shard.lineage import Origin
from param_store._shard.table import ShardTable

_logger = logging.getLogger("param_store")


@dataclass
class _Place:
    table: ShardTable
    token: str
    began: int  # the shard's latest change then
    digest: str = ""  # of the content; this and the next are known on the table's first shard
    step: int | None = None  # of the table that it replaces
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    used: float = field(default_factory=time.monotonic)


class Staging:
    """Its owner holds the engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.places: dict[str, _Place] = {}

    def claim(self, claim: requests.Claim) -> dict[str, Any]:
        """The `verdict`: "wait", "exists", "late" or "go". The last has a `token` and `place`."""
        state, lineage = self._engine.state, self._engine.history.lineage
        table = self._described(claim.table)
        name = table.settings.name
        is_broken = lineage.token(name) in claim.broken
        if claim.creates and name in state.tables:
            if not (is_broken and name in state.provisional):
                return {"verdict": "exists", "token": lineage.token(name)}
            # Or else the table would look whole as soon as the other shards had their parts.
            self._engine.change([requests.Remove(name)])
        if name in self.places and self._has(name, self.places[name].token):
            del self.places[name]  # left by an install that raised after it took effect
        # After a push, the shards that a load has reached no longer hold its content.
        step = state.tables[name].step if name in state.tables else None
        place = self.places.get(name)
        if place is not None and (place.digest, place.step) != (claim.digest, step):
            if time.monotonic() - place.used < claim.patience_ms / 1000:
                return {"verdict": "wait"}
            del self.places[name]
            place = None
        if place is None:
            origin = lineage.origins.get(name)
            if origin is not None and not is_broken and origin.covers(claim):
                self._join(name, claim)
                return {"verdict": "late", "token": origin.token}
            place = _Place(
                table, secrets.token_hex(8), self._engine.history.number, claim.digest, step
            )
            self.places[name] = place
        place.used = time.monotonic()
        return {"verdict": "go", "token": place.token, "place": place.id}

    def stage(self, op: requests.StageTable) -> dict[str, Any]:
        """The `place`, which is empty if the shard has this load already."""
        table = self._described(op.table)
        name = table.settings.name
        if self._has(name, op.token):
            return {"place": ""}
        if name not in self.places or self.places[name].token != op.token:
            self.places[name] = _Place(table, op.token, self._engine.history.number)
        return {"place": self.places[name].id}

    def put(self, op: requests.TableRows) -> dict[str, Any]:
        if not (done := self._has(op.table, op.token)):
            self._engine.state.put(op, self._place(op.table, op.place).table)
        return {"done": done}

    def install(self, op: requests.Install) -> None:
        engine, state = self._engine, self._engine.state
        actions: list[Action] = []
        arrivals: dict[str, ShardTable] = {}
        for name, ticket in op.places.items():
            token = need(ticket, "token", str)
            if self._has(name, token):
                self._join(name, op)
                continue
            place = self._place(name, need(ticket, "place", str))
            table, number = place.table, engine.history.number + 1
            is_new = name not in state.tables or name in state.provisional
            if op.creates and not is_new:
                raise KeyError(f"{table.settings.label} was made while it was being imported")
            Steps(table.plan_caps())()
            origin = Origin(token, op.digest, place.began, number, op.world).joined(op)
            arrivals[folder := secrets.token_hex(8)] = table
            provisional = is_new and table.settings.shape is None and state.num_shards > 1
            actions.append(requests.Adopt(name, folder, provisional, origin.to_json()))
        if actions:
            engine.change(actions, arrivals=arrivals)
        for table in arrivals.values():
            del self.places[table.settings.name]
            _logger.info("loaded %d rows into %s", len(table), table.settings.label)

    def admit(self, actions: list[Action]) -> None:
        """A table that is being imported cannot be defined, and a drop ends its load."""
        for action in actions:
            if isinstance(action, requests.Remove):
                self.places.pop(action.table, None)
            elif isinstance(action, Define):
                name = action.settings.name
                if name in self.places and name not in self._engine.state.tables:
                    raise ValueError(f"table {name!r} is being imported; attach to it afterwards")

    def abort(self, token: str) -> None:
        self.places = {name: p for name, p in self.places.items() if p.token != token}

    def idle_for(self, seconds: float) -> list[str]:
        """The tokens of loads that have been silent for so long. Needs no lock."""
        now = time.monotonic()
        return [place.token for place in list(self.places.values()) if now - place.used > seconds]

    def _described(self, data: dict[str, Any]) -> ShardTable:
        need(data, "settings", dict)
        return ShardTable.described(data, self._engine.state.shard, self._engine.state.num_shards)

    def _has(self, name: str, token: str) -> bool:
        return bool(token) and self._engine.history.lineage.token(name) == token

    def _place(self, name: str, place_id: str) -> _Place:
        if (place := self.places.get(name)) is None or place.id != place_id:
            raise KeyError(
                f"the shard restarted, or another load of {name!r} began, during this one"
            )
        for other in self.places.values():  # a load of several tables sends them one by one
            if other is place or (place.digest and other.digest == place.digest):
                other.used = time.monotonic()
        return place

    def _join(self, name: str, load: requests.Loader) -> None:
        origin = self._engine.history.lineage.origins[name]
        if origin.joined(load) != origin:
            self._engine.change(
                [requests.Join(name, load.loader, load.count, load.rank, load.world)]
            )
