"""Requests about one table as a whole: listing it, deleting from it, redefining and replacing it.

A table is replaced in four phases: `Claim` on its first shard, `StageTable` on the others,
`TableRows` to all, and `Install`, last on the first. `_connection/installing.py` says why.
"""

from typing import Any

from param_store._base.arrays import Array
from param_store._protocol.requests import Action, Change, Chunk, Operation, Part


class Ids(Operation, op="ids"):
    table: str


class Contains(Operation, op="contains"):
    table: str
    ids: Array


class Manage(Change, op="manage"):
    """A change of the actions below, under a name that release 0.1 refuses plainly."""


class TableAction(Action):
    """Shares a change only with others of these, each for another table."""

    table: str


class Delete(TableAction, do="delete"):
    ids: Array


class Configure(TableAction, do="configure"):
    settings: dict[str, Any]
    version: int
    replaces: int  # a shard whose version is later than this does nothing


class Mark(TableAction, do="mark"):
    """A provisional table counts only if every shard has it, so half an import or drop is none."""

    provisional: bool


class Remove(TableAction, do="remove"):
    pass


class Adopt(TableAction, do="adopt"):
    """Swaps in a staged table. Only a shard itself makes one, for its log."""

    folder: str  # where a durable shard keeps the rows until its next save
    provisional: bool
    origin: dict[str, Any]


class Join(TableAction, do="join"):
    """Records that another rank has had the table's latest restore."""

    loader: str
    count: int
    rank: int
    world: int


class Loader(Part):
    """Who is loading what. `_shard/lineage.py` tells from this whether it has been done."""

    digest: str  # of the content
    creates: bool  # whether it is an import, which leaves a table that exists
    loader: str  # the client's name
    count: int  # this is its n-th load in a row of this content
    connected: int  # the first shard's latest change when the client connected
    changed: int  # the same when it last changed the table
    rank: int
    world: int  # 0 if it has no rank


class Claim(Loader, Operation, op="claim"):
    table: dict[str, Any]  # as `describe` gives one
    broken: list[str]  # the token of a load that some shard is known to lack, if any
    patience_ms: int  # how long another load may be silent before this one takes its place


class StageTable(Operation, op="stage_table"):
    token: str
    table: dict[str, Any]


class TableRows(Chunk, Operation, op="table_rows"):
    token: str
    place: str


class Install(Loader, Operation, op="install"):
    places: dict[str, Any]  # the token and the place of each table
