"""A two-way gRPC stream that carries one request at a time, driven by the thread that waits.

gRPC's public streams pass each message through two threads of their own, which costs more than a
small request does. So this module, and no other of the client's, uses the layer beneath them, as
gRPC's blocking calls do. Where a release has changed that layer, `Stream` raises `NoStreamError`.
"""

import os
import time
from typing import Any, TypeAlias

from param_store._protocol import grpc_wire
from param_store._protocol.grpc_wire import grpc

Metadata: TypeAlias = tuple[tuple[str, str], ...] | None

_core: Any = getattr(getattr(grpc, "_cython", None), "cygrpc", None)
_PATH = grpc_wire.STREAM_PATH.encode()
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_HEADERS, _EXCHANGE, _STATUS = range(3)


class NoStreamError(Exception):
    """This gRPC, or that shard, offers no stream. Nothing was done, and a plain call will do."""


class EndedError(grpc.RpcError):
    """The stream ended in place of a reply."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(code, details)
        self._code, self._details = code, details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details


class Stream:
    """For one thread at a time. It ends by itself after `life_s`, and that is its only timeout."""

    # False while a thread is inside gRPC, and for good if an exception came out of there: gRPC
    # may have freed the call by then, or kept a lock.
    _is_sound = False

    def __init__(self, channel: grpc.Channel, metadata: Metadata, life_s: float) -> None:
        self.ends_at = time.monotonic() + life_s
        self._process = os.getpid()
        self._status: tuple[grpc.StatusCode, str] | None = None
        try:
            self._send, self._receive = _core.SendMessageOperation, _core.ReceiveMessageOperation
            batches = (
                ((_core.SendInitialMetadataOperation(metadata, 0),), _HEADERS),
                ((_core.ReceiveInitialMetadataOperation(0),), _HEADERS),
                ((_core.ReceiveStatusOnClientOperation(0),), _STATUS),
            )
            start = getattr(channel, "_channel").segregated_call  # noqa: B009
            call = start(0, _PATH, None, time.time() + life_s, metadata, None, batches)
            self._operate, self._next_event = call.operate, call.next_event
            self._cancel = call.cancel
        except (AttributeError, TypeError):
            raise NoStreamError from None
        self._due = len(batches)  # gRPC frees the call when the last of their events is taken
        self._is_sound = True

    @property
    def is_open(self) -> bool:
        return self._is_sound and self._status is None

    def send(self, request: bytes) -> None:
        self._is_sound = False
        self._operate((self._send(request, 0), self._receive(0)), _EXCHANGE)
        self._due += 1
        self._is_sound = True

    def receive(self) -> bytes:
        """The reply to the last `send`."""
        while (event := self._take_event()).tag != _EXCHANGE:
            pass
        reply: bytes | None = event.batch_operations[1].message()
        if reply is not None:
            return reply
        while self._status is None:
            self._take_event()
        self.close()
        code, details = self._status
        if code == grpc.StatusCode.UNIMPLEMENTED:
            raise NoStreamError
        raise EndedError(
            grpc.StatusCode.UNAVAILABLE if code == grpc.StatusCode.OK else code, details
        )

    def _take_event(self) -> Any:
        self._is_sound = False
        event = self._next_event()
        self._due -= 1
        if event.tag == _STATUS:
            (status,) = event.batch_operations
            self._status = _CODES.get(status.code(), grpc.StatusCode.UNKNOWN), status.details()
        self._is_sound = True
        return event

    def close(self) -> None:
        """Does not wait for the shard. Safe to repeat."""
        if self._is_sound and self._due and self._process == os.getpid():
            self._is_sound = False
            self._cancel(grpc.StatusCode.CANCELLED.value[0], "the client has closed the stream")
            while self._due:
                self._take_event()
        self._is_sound = False

    __del__ = close
