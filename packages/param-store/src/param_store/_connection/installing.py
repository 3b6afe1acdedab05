"""Replacing some tables while the others stay, with any number of clients doing so at once.

The table's first shard gives each load a token. Loads of the same content get the same one, and
fill the same staging places, so whoever is left finishes the work of a client that died. Another
load waits, and takes over once the first has been silent for a while.

Safety does not rest on that wait. A client sends rows to the first shard only after it has a place
on every other, so a load that takes over later also takes those places. And the first shard
installs last, so a load that it has is whole, and ranks that come late can start training.
"""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from param_store._base.errors import warn
from param_store._base.settings import Settings
from param_store._connection import descriptions
from param_store._connection.client import Client
from param_store._protocol import requests, table_requests
from param_store._protocol.requests import Action, Chunk, Operation
from param_store._shard.table import empty_chunk

PATIENCE_S = 5.0  # doubles at each attempt, so that slow loads cannot displace each other for ever
_ATTEMPTS = 10
_POLL_S = 0.02

_Tickets: TypeAlias = dict[int, dict[str, dict[str, str]]]  # each shard's token and place by table


class Load(NamedTuple):
    """The fields of `table_requests.Loader` that the caller decides."""

    digest: str = ""  # by default, content that no other load has
    creates: bool = False
    repeats: int = 1
    rank: tuple[int, int] = (0, 0)


def install(
    client: Client,
    tables: Mapping[str, dict[str, Any]],
    chunks: Callable[[], Iterable[Chunk]],
    load: Load,
) -> bool:
    """Gives each of the described `tables` its `chunks`. False if there was nothing to do.

    No table changes before every shard has all the rows.
    """
    client.require_writable()
    with client.changing:
        work = _Installation(client, tables, chunks, load)
        try:
            done = work.run()
        except BaseException as error:
            # Neither Ctrl-C nor the news of a silent shard should wait long for the tidying.
            work.abort(brief=isinstance(error, ConnectionError) or not isinstance(error, Exception))
            raise
        finally:
            client.loads += 1
            client.outdated.update(tables)
        work.abort(brief=False)
        now = {name: client.refresh(name)["tables"].get(name) for name in tables}
    evicted = {
        name: count
        for name, table in now.items()
        if done and table and table["step"] == tables[name]["step"]
        if (count := table["evicted_full"] - tables[name].get("evicted_full", 0)) > 0
    }
    if evicted:
        warn(f"load evicted rows, since each shard keeps only its share of max_rows: {evicted}")
    return done


def share(table: dict[str, Any], is_first: bool) -> dict[str, Any]:
    """A shard's description of a table. The totals of evictions go to one, so that they add up."""
    return table if is_first else table | {"evicted_idle": 0, "evicted_full": 0}


class _Installation:
    def __init__(
        self,
        client: Client,
        tables: Mapping[str, dict[str, Any]],
        chunks: Callable[[], Iterable[Chunk]],
        load: Load,
    ) -> None:
        self._client, self._tables, self._chunks = client, tables, chunks
        self._settings = {name: Settings.from_json(t["settings"]) for name, t in tables.items()}
        self._creates = load.creates
        self._loader = (
            load.digest or secrets.token_hex(16),
            load.creates,
            client.name,
            load.repeats,
            client.connected_at,
            max((client.changed_at.get(name, 0) for name in tables), default=0),
            *load.rank,
        )
        self._tokens: set[str] = set()  # of the loads that may have left places behind

    def run(self) -> bool:
        attempt = 0
        while True:
            try:
                return self._attempt(PATIENCE_S * 2**attempt)
            except KeyError as error:  # a place has gone
                if (attempt := attempt + 1) == _ATTEMPTS:
                    raise RuntimeError(
                        f"the load failed {attempt} times: {error.args[0]}"
                    ) from None

    def abort(self, *, brief: bool) -> None:
        with contextlib.suppress(Exception):
            for token in self._tokens:
                self._client.call(self._client.to_all(requests.Abort(token)), brief=brief)

    def _attempt(self, patience_s: float) -> bool:
        client = self._client
        tickets: _Tickets = {}
        for name in sorted(self._tables):  # so that no two loads wait for each other
            first, *others = client.holders(self._settings[name])
            if (claimed := self._claim(name, first, patience_s)) is None:
                return False
            self._tokens.add(token := claimed["token"])
            stage = table_requests.StageTable(token, share(self._tables[name], is_first=False))
            replies = client.call(dict.fromkeys(others, stage))
            places = {first: claimed} | {shard: reply.header for shard, reply in replies.items()}
            for shard, reply in places.items():
                tickets.setdefault(shard, {})[name] = {"token": token, "place": reply["place"]}
        self._send_rows(tickets)
        client.settle_prefetches()
        installs = {s: table_requests.Install(*self._loader, own) for s, own in tickets.items()}
        client.deliver(installs, last=0, slow=True)
        if len(client.shards) > 1:  # from now on, a shard that lacks its part has lost it
            marks: list[Action] = [table_requests.Mark(name, False) for name in self._tables]
            client.change(client.to_all(table_requests.Manage(marks)))
        self._tokens -= {ticket["token"] for own in tickets.values() for ticket in own.values()}
        return True

    def _claim(self, name: str, shard: int, patience_s: float) -> dict[str, Any] | None:
        """The token and the first shard's place, or None if the table is to stay as it is."""
        client = self._client
        broken: list[str] = []
        while True:
            own = self._tables[name], broken, round(1000 * patience_s)
            reply = client.call({shard: table_requests.Claim(*self._loader, *own)})[shard].header
            if reply["verdict"] == "go":
                return reply
            if reply["verdict"] == "wait":
                time.sleep(_POLL_S)
                began = time.monotonic()
                client.describe(name)
                patience_s += time.monotonic() - began  # a busy shard holds the other load up too
                continue
            # The first shard's load was whole once. Since then a later one may have been cut short.
            shards = client.describe(name)
            tokens = [token for token, _ in descriptions.lineages(shards, name)]
            if self._creates:
                if name not in descriptions.remnants(shards) and name in shards[0]["tables"]:
                    return None
            elif set(tokens) == {reply["token"]}:
                return None
            if reply["token"] == tokens[0]:
                broken = [reply["token"]]

    def _send_rows(self, tickets: _Tickets) -> None:
        """Stops early if another client has installed the same content."""
        client = self._client
        for chunk in self._chunks():
            if self._send(chunk, tickets) and len(self._tables) == 1:
                return
        for settings in self._settings.values() if len(client.shards) > 1 else ():
            self._send(empty_chunk(settings), tickets)  # even a table without rows checks its claim

    def _send(self, chunk: Chunk, tickets: _Tickets) -> bool:
        operations: dict[int, Operation] = {}
        for shard, part in self._client.split(self._settings[chunk.table], *chunk.arrays.values()):
            (ids, touched, rows, slots), ticket = part, tickets[shard][chunk.table]
            operations[shard] = table_requests.TableRows(
                chunk.table, chunk.waiting, ids, touched, rows, slots, **ticket
            )
        return all(reply.header["done"] for reply in self._client.call(operations).values())
