"""One client's calls to its shards: numbering changes, completing them, and watching for loss."""

import contextlib
import copy
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar

from param_store._base.errors import BrokenDumpError
from param_store._base.interrupts import Errand, ensure
from param_store._connection.prefetch import Prefetcher
from param_store._connection.transport import LocalTransport, Transport
from param_store._protocol import requests
from param_store._protocol.message import Message
from param_store._protocol.requests import Operation, Request, Stamp
from spec_core import locks

TOO_OLD = "a shard runs a release that is too old for this request; upgrade it"

_T = TypeVar("_T")
# The operations, their stamp, whether to watch for loss, and the transport's options.
_Call: TypeAlias = tuple[Mapping[int, Operation], Stamp | None, bool, dict[str, Any]]


class Session:
    """Thread-safe. Reads run side by side; changes go one at a time, in numbered order."""

    def __init__(self, transport: Transport, *, read_only: bool = False) -> None:
        self.transport, self.read_only = transport, read_only
        self.shards = range(transport.num_shards)
        self.loads = 0  # how often this client has replaced or removed rows, which voids prefetches
        self.name, self._sequence = secrets.token_hex(8), 0
        self._revisions = [0] * len(self.shards)
        self._marks: dict[int, list[Any]] = {}
        self._interrupted: _Call | None = None  # a change that some shards may still lack
        self._closed = False
        self._reset_threading()
        _sessions.add(self)

    def _reset_threading(self) -> None:
        self._changing = threading.RLock()
        self._saving = threading.RLock()
        self.pending_save: Errand[None] | None = None  # run when that save has ended
        self._marks_lock = locks.Lock()
        self._busy: set[int] = set()  # the threads that are inside `uninterrupted`
        self._prefetcher = Prefetcher()

    def uninterrupted(self, work: Callable[[], _T]) -> _T:
        """Calls `work`, and meanwhile refuses a signal handler's call."""
        thread = self._idle_thread()
        try:
            self._busy.add(thread)
            result = work()
            self._busy.discard(thread)
        except BaseException:
            self._busy.discard(thread)
            raise
        return result

    def _idle_thread(self) -> int:
        """A call from within a call would deadlock, or see half a change."""
        if (thread := threading.get_ident()) in self._busy:
            raise RuntimeError(
                "the store was called from a signal handler that interrupted one of its calls; "
                "have the handler set a flag, and act on it between steps"
            )
        return thread

    @property
    def changing(self) -> contextlib.AbstractContextManager[bool]:
        """The lock that orders this client's changes."""
        self.transport.require_usable()
        self._idle_thread()  # before waiting for a thread that may be waiting for this one
        return self._changing

    @property
    def saving(self) -> contextlib.AbstractContextManager[bool]:
        """The lock that orders this client's saves and loads. It is taken before `changing`."""
        self.transport.require_usable()
        self._idle_thread()
        return self._saving

    def await_save(self) -> None:
        """Waits for a save that was not waited for. It reports its own failure."""
        if self.pending_save is not None:
            self.pending_save.wait()

    def call(
        self, operations: Mapping[int, Operation], *, watch: bool = True, **options: Any
    ) -> dict[int, Message]:
        """With `watch`, a shard that lacks what this client has seen refuses the request."""
        if self._interrupted is not None:
            self.settle(brief=options.get("brief", False))
        replies, errors = self._exchange((operations, None, watch, options))
        if errors:
            raise errors[0]
        return replies

    def _exchange(self, call: _Call) -> tuple[dict[int, Message], list[Exception]]:
        operations, stamp, watch, options = call
        sent, replies, errors = {}, {}, []
        for shard, operation in operations.items():
            sent[shard] = self._request(shard, operation, stamp, watch)
        answers = self.uninterrupted(partial(self.transport.call, sent, **options))
        for shard, reply in sorted(answers.items()):
            if isinstance(reply, Exception):
                is_unknown = isinstance(reply, ValueError) and "op must be one of" in str(reply)
                errors.append(ValueError(f"{TOO_OLD} (shard {shard})") if is_unknown else reply)
                continue
            if (revision := reply.header.pop("revision", 0)) != self._revisions[shard]:
                self._notice_revision()
                self._revisions[shard] = revision
            replies[shard], mark = reply, reply.header.pop("mark")
            rolled_back = isinstance(operations[shard], requests.Commit)
            if rolled_back or watch:
                self._marks_lock.run(self._note_mark, shard, mark, rolled_back)
        if errors and replies and stamp is not None:
            errors[0].add_note(f"Shards {list(replies)} did apply their part of this change.")
        return replies, errors

    def _note_mark(self, shard: int, mark: list[Any], rolled_back: bool) -> None:
        if rolled_back or mark[1] >= self._marks.get(shard, mark)[1]:
            self._marks[shard] = mark

    def _notice_revision(self) -> None:
        """Called when some client has redefined or dropped a table."""

    def deliver(
        self,
        operations: Mapping[int, Operation],
        stamp: Stamp | None = None,
        *,
        watch: bool = True,
        last: int | None = None,
        **options: Any,
    ) -> None:
        """Sends what is safe to repeat, and sees that an interrupt leaves no shard without it.

        The shard `last` gets its part only once the others have taken theirs.
        """
        self.settle()
        call = operations, stamp, watch, options
        try:
            if last is not None and last in operations and len(operations) > 1:
                others = {shard: op for shard, op in operations.items() if shard != last}
                errors = self._exchange((others, *call[1:]))[1]
                errors = errors or self._exchange(({last: operations[last]}, *call[1:]))[1]
            else:
                errors = self._exchange(call)[1]
        except BaseException as error:
            if isinstance(self.transport, LocalTransport):  # whose one shard is whole anyway
                raise
            self._interrupted = call
            is_whole = ensure(self._try_to_settle, self._keep_interrupted)
            if is_whole and isinstance(error, MemoryError):
                return
            raise
        if errors:
            raise errors[0]

    def _try_to_settle(self) -> bool:
        try:
            self.settle(brief=True)
        except Exception:  # the interrupt is what the caller must see
            return False
        return True

    def _keep_interrupted(self) -> None:
        """The caller is free to overwrite its arrays from now on."""
        self._interrupted = copy.deepcopy(self._interrupted)

    def settle(self, *, brief: bool = False) -> None:
        """Sends an interrupted change again, until each shard has taken or refused it."""
        if (call := self._interrupted) is None:
            return
        self._idle_thread()
        try:
            errors = self._exchange((*call[:3], call[3] | {"brief": brief}))[1]
        except Exception as error:  # it cannot be sent, and must not block every later call
            errors = [error]
        is_over = not any(isinstance(error, ConnectionError) for error in errors)
        if is_over and self._interrupted is call:
            self._interrupted = None
        if errors:
            errors[0].add_note("This came from completing a change that was interrupted.")
            raise errors[0]

    def _request(self, shard: int, op: Operation, stamp: Stamp | None, watch: bool) -> Request:
        if self._closed:
            raise ValueError("the store is closed")
        seen = self._marks.get(shard) if watch else None
        return Request(op, stamp, [shard, len(self.shards)], seen)

    def to_all(self, operation: Operation) -> dict[int, Operation]:
        return dict.fromkeys(self.shards, operation)

    def require_writable(self) -> None:
        if self.read_only:
            raise PermissionError("the store was opened with read_only=True")

    def change(self, operations: Mapping[int, Operation], **options: Any) -> None:
        """Sends operations that each shard applies once, however often they are repeated."""
        self.require_writable()
        with self.changing:
            self.settle_prefetches()
            self._sequence += 1
            self.deliver(operations, Stamp(self.name, self._sequence), **options)

    def settle_prefetches(self) -> None:
        """A prefetch never sees a later change, so that training with it is repeatable."""
        self._prefetcher.wait()

    def seen(self) -> int:
        """The number of the first shard's latest change that this client knows of."""
        return int(self._marks[0][1]) if 0 in self._marks else 0

    def dump(
        self, shard: int, only: str | None = None, save: str | None = None, base: str | None = None
    ) -> Generator[Message, None, None]:
        request = self._request(shard, requests.Dump(only, save, base), None, watch=True)
        return self.transport.dump(shard, request)

    def close(self) -> None:
        if threading.get_ident() not in self._busy:  # else a signal handler is calling
            with self._saving:
                self.await_save()
        self._try_to_settle()
        self._closed = True
        self.transport.close()
        self._prefetcher.close()


def through_restarts(read: Callable[[], _T]) -> _T:
    """Calls `read` again when a shard breaks off its dump, for as long as the timeout lasts."""
    deadline = None
    while True:
        try:
            return read()
        except BrokenDumpError as error:
            if deadline is None:
                deadline = time.monotonic() + error.patience_s
            elif time.monotonic() > deadline:
                raise


_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _after_fork() -> None:
    """The child has none of the threads that held a lock or were prefetching."""
    for session in _sessions:
        session._reset_threading()
        session.loads += 1  # which voids the pending prefetches


os.register_at_fork(after_in_child=_after_fork)
