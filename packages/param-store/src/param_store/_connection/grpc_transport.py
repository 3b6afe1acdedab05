"""Shards over gRPC. Every request is safe to repeat, so a broken call is simply sent again."""

import ctypes
import math
import os
import re
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

from param_store._base.errors import BrokenDumpError
from param_store._base.interrupts import raise_hidden_interrupt
from param_store._connection.link import Link, Reply, sheltered
from param_store._protocol import grpc_wire
from param_store._protocol.grpc_wire import grpc
from param_store._protocol.message import Message
from param_store._protocol.requests import Request

# Where a shard listens now, or None if that is not known yet. It raises if the shard is gone.
Locate: TypeAlias = Callable[[int], str | None]
_T = TypeVar("_T")

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):\d{1,5}")
_SLOWEST_BYTES_PER_S = 2**20  # a large call gets this much longer before its deadline
_BRIEF_S = 2.0
_CODE = grpc.StatusCode
_RETRIED = (_CODE.UNAVAILABLE, _CODE.DEADLINE_EXCEEDED, _CODE.CANCELLED)
_EXCEPTIONS = {code: kind for kind, code in reversed(grpc_wire.ERRORS.items())} | {
    _CODE.UNAUTHENTICATED: PermissionError
}

_transports: "weakref.WeakSet[GrpcTransport]" = weakref.WeakSet()
_used_grpc = _forked_from_grpc = False


def _after_fork() -> None:
    global _forked_from_grpc
    _forked_from_grpc = _used_grpc
    for transport in _transports:
        # Freeing a channel here would shut down the socket that the parent still uses.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(transport))


os.register_at_fork(after_in_child=_after_fork)


class GrpcTransport:
    def __init__(
        self,
        addresses: Sequence[str],
        token: str | None,
        timeout_s: float,
        tls: grpc.ChannelCredentials | None = None,
        locate: Locate | None = None,
    ) -> None:
        global _used_grpc
        self.require_usable()
        for address in addresses:
            if not isinstance(address, str) or not _ADDRESS.fullmatch(address):
                raise ValueError(f"addresses must look like 'host:2222', got {address!r}")
        token = grpc_wire.check_token(token)
        self.num_shards = len(addresses)
        self._timeout_s, self._tls, self._locate = timeout_s, tls, locate
        self._metadata = None if token is None else (("authorization", f"Bearer {token}"),)
        self._closed = False  # not an Event, whose lock an interrupt can leave held
        self._relinking = threading.RLock()  # Python 3.14's `with` may be interrupted holding it
        _used_grpc = True
        # An interrupt can wreck a channel for every thread that uses it, and comes only to the main
        # one. So that has channels of its own, and others for its dumps, which other threads read.
        # None connects before its first call.
        self._main_thread = threading.main_thread().ident
        self._all_links = [[self._link(address) for address in addresses] for _ in range(3)]
        self._main_links, self._dump_links, self._other_links = self._all_links
        _transports.add(self)

    @property
    def _links(self) -> list[Link]:
        return self._main_links if threading.get_ident() == self._main_thread else self._other_links

    def _link(self, address: str) -> Link:
        return Link(address, self._metadata, self._timeout_s, self._tls)

    def call(
        self,
        requests: dict[int, Request],
        *,
        reply_bytes: int = 0,
        slow: bool = False,
        brief: bool = False,
    ) -> dict[int, Message | Exception]:
        """Raises only what happened in this process, and then any shard may have its request."""
        self.require_usable()
        since = None if slow else time.monotonic()
        until = time.monotonic() + _BRIEF_S if brief else math.inf

        def start(shard: int, direct: bool = True) -> Reply:
            message, link = requests[shard].to_message(), links[shard]
            size = max(reply_bytes, sum([array.nbytes for array in message.arrays]))
            timeout_s = self._timeout_s + size / _SLOWEST_BYTES_PER_S
            limit_s = _BRIEF_S if brief else None if slow else timeout_s
            if size > grpc_wire.MAX_UNARY_BYTES:
                return link.call_in_parts(message, limit_s)
            if slow or brief:
                return link.call(message.encode(), limit_s, direct=direct)
            return link.call_on_stream(message.encode(), timeout_s, direct=direct)

        # Every shard works at once; the last is called directly, which is cheaper than a future.
        last, links = next(reversed(requests), None), self._links
        replies: dict[int, Message | Exception] = {}
        try:
            started = {shard: start(shard, direct=shard == last) for shard in requests}
            for shard in reversed(requests):

                def again(shard: int = shard) -> Message:
                    return start(shard)()

                replies[shard] = self._persist(links, shard, started[shard], again, since, until)
                if since is not None and not isinstance(replies[shard], ConnectionError):
                    # Nobody retried the other shards meanwhile, so a long wait is not held
                    # against them.
                    now = time.monotonic()
                    since = now if now - since > self._timeout_s / 10 else since
        except BaseException as error:
            self._abandon(links, requests, error)
            raise_hidden_interrupt(error)
            raise
        return replies

    def _abandon(self, links: list[Link], shards: Iterable[int], interrupt: BaseException) -> None:
        """Replaces channels that an interrupt went through.

        It can leave one of gRPC's locks held, or a call without the thread that serves it. Then
        later calls on that channel would wait for ever, and so might closing it. gRPC never frees
        a call that was interrupted, so the old socket, and the thread that closes it, may remain.
        """
        # gRPC takes a lock of the whole process in a generator, which these frames may keep open.
        traceback.clear_frames(interrupt.__traceback__)
        with self._relinking:
            for shard in () if self._closed else shards:
                old, links[shard] = links[shard], self._link(links[shard].address)
                threading.Thread(target=old.close, daemon=True).start()

    def _persist(
        self,
        links: list[Link],
        shard: int,
        first: Callable[[], _T],
        again: Callable[[], _T],
        since: float | None,
        until: float = math.inf,
    ) -> _T | Exception:
        """Repeats a call until the shard answers, or has been silent for the whole timeout."""
        attempt, pause_s, extended = first, 0.01, False
        while True:
            try:
                return attempt()
            except grpc.RpcError as error:
                now = time.monotonic()
                if error.code() != grpc_wire.BUSY and error.code() not in _RETRIED:
                    return self._translate(shard, error)
                if error.code() == _CODE.DEADLINE_EXCEEDED:
                    self._reconnect(links, shard)
                if now >= until:
                    return ConnectionError(f"shard {shard} is busy or unreachable")
                if error.code() == grpc_wire.BUSY:
                    since = None
                else:
                    since = now if since is None else since
                    try:
                        is_up = self._follow(shard)
                    except Exception as gone:
                        return gone
                    if now - since >= self._timeout_s:
                        # A call to a machine that vanished uses up the whole timeout. A shard
                        # that is known to be up gets another, but only one.
                        if extended or not is_up:
                            return self._translate(shard, error)
                        since, extended = now, True
                    links[shard].await_connection(min(0.5, self._timeout_s))
            time.sleep(pause_s)
            if self._closed:
                return ValueError("the store is closed")
            attempt, pause_s = again, min(2 * pause_s, 0.1)

    def _reconnect(self, links: list[Link], shard: int) -> None:
        """A connection can go silent while its shard is well, and pings are slow to show that."""
        with self._relinking:
            if not self._closed:
                links[shard] = self._link(links[shard].address)

    def _follow(self, shard: int) -> bool:
        """Links to where the shard listens now. Returns whether that is known."""
        if self._locate is None or self._closed:
            return False
        address = self._locate(shard)
        with self._relinking:
            for links in self._all_links:
                if address and address != links[shard].address and not self._closed:
                    links[shard] = self._link(address)
        return address is not None

    def _translate(self, shard: int, error: grpc.RpcError) -> Exception:
        where = f"shard {shard} at {self._links[shard].address}"
        if error.code() in _RETRIED:
            return ConnectionError(
                f"{where} is unreachable (timeout {self._timeout_s:g} s): {error.details()}"
            )
        if error.code() == _CODE.UNIMPLEMENTED:
            return ConnectionError(f"{where} is a gRPC server, but not a param-store shard")
        return _EXCEPTIONS.get(error.code(), RuntimeError)(f"{error.details()} ({where})")

    def dump(self, shard: int, request: Request) -> Generator[Message, None, None]:
        self.require_usable()
        data = request.to_message().encode()
        calls: list[Any] = []
        is_main = threading.get_ident() == self._main_thread
        links = self._dump_links if is_main else self._other_links

        def open_stream(link: Link) -> tuple[Message, Iterator[Message]]:
            calls[:] = [link.dump(data)]
            messages = grpc_wire.from_parts(calls[0])
            return next(messages), messages

        def safely(work: Callable[[], _T]) -> _T:
            # Only the main thread is interrupted, and at exit no new thread may start.
            is_exposed = threading.get_ident() == self._main_thread
            return sheltered(work).result() if is_exposed else work()

        def begin() -> tuple[Message, Iterator[Message]]:
            return safely(partial(open_stream, links[shard]))

        try:
            begun = self._persist(links, shard, begin, begin, None)
            if not isinstance(begun, Exception):
                yield begun[0]
                while (message := safely(partial(next, begun[1], None))) is not None:
                    yield message
        except grpc.RpcError as error:
            if error.code() not in _RETRIED:
                raise self._translate(shard, error) from None
            broken = BrokenDumpError(*self._translate(shard, error).args)
            broken.patience_s = self._timeout_s
            raise broken from None
        except GeneratorExit:
            safely(calls[0].cancel)
            raise
        except BaseException as error:
            if is_main:
                self._abandon(links, [shard], error)  # which ends the call, and frees the shard
            elif calls:  # other threads share their channels, perhaps with a save
                calls[0].cancel()
            raise
        if isinstance(begun, Exception):
            raise begun

    def require_usable(self) -> None:
        if _forked_from_grpc:
            raise RuntimeError(
                "gRPC cannot be used in a process forked from one that has used it; use the store "
                "in the parent only, or start this process with the 'spawn' method"
            )

    def close(self) -> None:
        if not _forked_from_grpc:
            self._closed = True
            with self._relinking:
                links = [link for links in self._all_links for link in links]
            for link in links:
                link.close()
