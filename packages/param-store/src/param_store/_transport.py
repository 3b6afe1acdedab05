"""How requests reach shards. This module has the contract and the in-process transport."""

from collections.abc import Generator
from typing import Protocol

from param_store._engine import Engine
from param_store._message import Message
from param_store._service import Service


class Transport(Protocol):
    num_shards: int

    def call(
        self, requests: dict[int, Message], *, reply_bytes: int = 0, slow: bool = False
    ) -> dict[int, Message | Exception]:
        """Each shard's reply or error. A `slow` call has no deadline while its shard lives."""

    def dump(self, shard: int, request: Message) -> Generator[Message, None, None]: ...

    def require_usable(self) -> None:
        """Raises in a process where this transport cannot work."""

    def close(self) -> None: ...


class LocalTransport:
    """One shard in this process. Nothing is encoded or copied."""

    num_shards = 1

    def __init__(self) -> None:
        self._service = Service(Engine())

    def call(
        self, requests: dict[int, Message], *, reply_bytes: int = 0, slow: bool = False
    ) -> dict[int, Message | Exception]:
        return {shard: self._service.handle(request) for shard, request in requests.items()}

    def dump(self, shard: int, request: Message) -> Generator[Message, None, None]:
        return self._service.dump(request)

    def require_usable(self) -> None:
        """A forked child gets a copy of the store, which works."""

    def close(self) -> None:
        self._service = Service(Engine())
