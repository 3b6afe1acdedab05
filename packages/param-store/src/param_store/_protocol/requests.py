"""What a client asks of a shard. A store in process gets these objects, and not their messages.

Replacing the state and writing a named checkpoint take two phases, so that a failure on one shard
leaves all of them as they were: `Stage*` then `Commit`, and `Prepare` then `Publish`.
"""

from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, dataclass_transform, get_origin

from param_store._base.arrays import Array
from param_store._base.optimizers import RowOptimizer, optimizer_from_json
from param_store._base.settings import Settings
from param_store._protocol.message import Message, need

Header: TypeAlias = dict[str, Any]

_KINDS: dict[str, dict[str, Any]] = {"op": {}, "do": {}}


@dataclass_transform(frozen_default=True, eq_default=False)
class Part:
    """A frozen dataclass. Its `Array` fields travel as tensors, and the others as header keys.

    Both go in the fields' order. `class Pull(Operation, op="pull")` puts the key "op" before them.
    """

    _start: ClassVar[Header] = {}
    _keys: ClassVar[dict[str, Any]]
    _tensors: ClassVar[list[str]]

    def __init_subclass__(cls, first: tuple[str, ...] = (), **tag: str) -> None:
        """`first` names the keys that version 1 writes before their turn."""
        made: Any = dataclass(frozen=True, eq=False)(cls)
        needed = [f for f in fields(made) if f.type != Array and f.default is MISSING]
        cls._keys = {f.name: get_origin(f.type) or f.type for f in needed}
        cls._tensors = [f.name for f in fields(made) if f.type == Array]
        cls._start = dict.fromkeys(first) | cls._start | tag
        for key, value in tag.items():
            _KINDS[key][value] = cls

    def write(self, arrays: list[Array]) -> Header:
        """Returns the keys, and appends the tensors to `arrays`."""
        header = self._start | vars(self)
        arrays += map(header.pop, self._tensors)
        return header

    @classmethod
    def read(cls, header: Header, unread: list[Array]) -> Self:
        """Checks the keys' types, and pops the tensors from `unread`."""
        values = {}
        for key, kind in cls._keys.items():
            values[key] = need(header, key, kind)
        for name in cls._tensors:
            if not unread:
                raise ValueError("the message has fewer tensors than its fields need")
            values[name] = unread.pop()
        return cls(**values)


def _kind(header: Header, key: str) -> Any:
    if (tag := need(header, key, str)) not in _KINDS[key]:
        raise ValueError(f"{key} must be one of {list(_KINDS[key])}, got {tag!r:.100}")
    return _KINDS[key][tag]


class Action(Part):
    """One part of a change."""


class Define(Action, do="define"):
    settings: Settings

    def write(self, arrays: list[Array]) -> Header:
        return self._start | {"settings": self.settings.to_json()}

    @classmethod
    def read(cls, header: Header, unread: list[Array]) -> Self:
        return cls(Settings.from_json(header.get("settings")))


class Create(Action, do="create"):
    table: str
    ids: Array


class Assign(Action, do="assign"):
    table: str
    ids: Array
    rows: Array


class Push(Action, do="push"):
    options: dict[str, Any]
    table: str
    ids: Array
    grads: Array
    meant_for: RowOptimizer | None = None  # a table that has another one ignores the options

    def write(self, arrays: list[Array]) -> Header:
        header = super().write(arrays)
        if (optimizer := header.pop("meant_for")) is not None:
            header["meant_for"] = optimizer._to_json()
        return header

    @classmethod
    def read(cls, header: Header, unread: list[Array]) -> Self:
        push = super().read(header, unread)
        if "meant_for" not in header:
            return push
        return replace(push, meant_for=optimizer_from_json(need(header, "meant_for", dict)))


class CheckedPush(Push):
    """Has distinct ids and finite gradients. It travels as a `Push`, which the shard checks."""


class Note(Action, do="note"):
    values: dict[str, int]  # kept for an adapter


class Wanted(Part):
    name: str
    create: bool
    ids: Array


class Chunk(Part):
    """Some records of a table, or of the ids that wait for admission to it."""

    table: str
    waiting: bool
    ids: Array
    touched: Array
    rows: Array
    slots: Array

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in self._tensors}


class Operation(Part):
    """What one call does. An `id` names a load or a checkpoint across its phases."""


class _Overview(Operation):
    only: str | None = None  # the one table that is wanted; release 0.1 gives all anyway

    def write(self, arrays: list[Array]) -> Header:
        return self._start | ({} if self.only is None else {"only": self.only})

    @classmethod
    def read(cls, header: Header, unread: list[Array]) -> Self:
        return cls(need(header, "only", str) if "only" in header else None)


class Dump(_Overview):
    """Has a method of its own, and so no "op". Release 0.1 ignores these fields."""

    save: str | None = None  # an id by which a later dump can name this one
    base: str | None = None  # asks for only what changed since that one

    def write(self, arrays: list[Array]) -> Header:
        return {key: value for key, value in vars(self).items() if value is not None}

    @classmethod
    def read(cls, header: Header, unread: list[Array]) -> Self:
        given = {key: need(header, key, str) for key in ("only", "save", "base") if key in header}
        if len(given.get("save", "")) > 64:
            raise ValueError("field 'save' must have at most 64 characters")
        if "only" in given and len(given) > 1:
            raise ValueError("field 'only' cannot go with 'save' or 'base'")
        return cls(**given)


class Describe(_Overview, op="describe"):
    pass


class Pull(Operation, op="pull"):
    tables: list[Wanted]

    def write(self, arrays: list[Array]) -> Header:
        return self._start | {"tables": [wanted.write(arrays) for wanted in self.tables]}

    @classmethod
    def read(cls, header: Header, unread: list[Array]) -> Self:
        return cls([Wanted.read(keys, unread) for keys in need(header, "tables", list)])


class Change(Operation, op="change"):
    actions: list[Action]  # applied all or not at all
    unless: str | None = None  # so the first of several clients to make a dense parameter wins

    def write(self, arrays: list[Array]) -> Header:
        header = self._start | {"actions": [action.write(arrays) for action in self.actions]}
        return header if self.unless is None else header | {"unless": self.unless}

    @classmethod
    def read(cls, header: Header, unread: list[Array]) -> Self:
        actions = [_kind(keys, "do").read(keys, unread) for keys in need(header, "actions", list)]
        return cls(actions, need(header, "unless", str) if "unless" in header else None)


class Stage(Operation, op="stage"):
    id: str
    state: dict[str, Any]


class StageRows(Chunk, Operation, op="stage_rows", first=("table", "waiting")):
    id: str


class StageCheckpoint(Operation, op="stage_checkpoint"):
    id: str
    name: str


class Commit(Operation, op="commit"):
    id: str


class CommitOnAll(Commit, op="commit_on_all"):
    """Every shard records this load, so one that has no record of it has missed it."""


class Freeze(Operation, op="freeze"):
    """Fixes the instant that the `PrepareFrozen` of this id will write."""

    id: str


class Prepare(Operation, op="prepare"):
    id: str
    name: str


class PrepareFrozen(Prepare, op="prepare_frozen"):
    """Fails without the instant of its `Freeze`, where a `Prepare` takes its own."""


class Publish(Operation, op="publish"):
    id: str


class Abort(Operation, op="abort"):
    id: str


class Stamp(NamedTuple):
    """Makes a change apply once, however often it is sent."""

    client: str
    sequence: int


class Request(NamedTuple):
    operation: Operation
    stamp: Stamp | None = None
    shard: list[int] | None = None  # which the client takes it for, and how many there are
    seen: Any = None  # the latest mark that the client has from it

    def to_message(self) -> Message:
        arrays: list[Array] = []
        header = self.operation.write(arrays)
        if self.stamp is not None:
            header["client"], header["sequence"] = self.stamp
        if self.shard is not None:
            header["shard"] = self.shard
        if self.seen is not None:
            header["seen"] = self.seen
        return Message(header, arrays)

    @classmethod
    def from_message(cls, message: Message, kind: type[Operation] | None = None) -> Self:
        """Refuses missing or mistyped fields and tensors. `kind` is for a message without "op"."""
        header, unread, stamp = message.header, message.arrays[::-1], None
        operation = (kind or _kind(header, "op")).read(header, unread)
        if unread:
            raise ValueError("the message has more tensors than its fields need")
        if "client" in header:
            stamp = Stamp(need(header, "client", str), need(header, "sequence", int))
            if len(stamp.client) > 64:
                raise ValueError("field 'client' must have at most 64 characters")
        shard = need(header, "shard", list) if "shard" in header else None
        return cls(operation, stamp, shard, header.get("seen"))
