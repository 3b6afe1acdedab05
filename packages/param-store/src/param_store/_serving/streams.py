"""The shard's end of the two-way streams: a thread for each, which gRPC wakes directly.

gRPC's public server passes every event through one polling thread, and holds a handler up until
its reply is on its way. So this module, and no other of the shard's, uses the layer beneath. Where
a release has changed that layer, the method is not offered, and clients make plain calls.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from param_store._protocol import grpc_wire
from param_store._protocol.grpc_wire import grpc

_MAX_STREAMS = 1024  # further clients make plain calls
_LARGE_BYTES = 2**22  # an idle stream keeps its last reply, unless that is larger
_RETRY_S = 0.1

_core: Any = getattr(getattr(grpc, "_cython", None), "cygrpc", None)
_logger = logging.getLogger("param_store")


class Stream:
    """For one thread. Each request that it gives must get a `reply`, or else `end` the stream."""

    def __init__(self, arrival: Any, events: Any) -> None:
        self._call, self._metadata, self._events = arrival.call, arrival.invocation_metadata, events
        self._greeting: tuple[Any, ...] = (_core.SendInitialMetadataOperation(None, 0),)
        self._is_receiving = False

    def invocation_metadata(self) -> Any:
        return self._metadata

    def peer(self) -> str:
        return str(self._call.peer().decode())

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._receive, None)

    def _receive(self) -> Any:
        """None once the client has finished, has gone, or is past its deadline."""
        if not self._is_receiving:
            self._start(_core.ReceiveMessageOperation(0))
        self._is_receiving = False
        return self._events.poll().batch_operations[-1].message()

    def reply(self, data: bytes) -> None:
        """Does not wait for the client, unless the reply is large."""
        if len(data) > _LARGE_BYTES:
            self._start(_core.SendMessageOperation(data, 0))
            self._events.poll()
        else:
            self._start(_core.SendMessageOperation(data, 0), _core.ReceiveMessageOperation(0))
            self._is_receiving = True

    def end(self, code: grpc.StatusCode = grpc.StatusCode.OK, detail: str = "") -> None:
        status = _core.SendStatusFromServerOperation(None, code.value[0], detail.encode(), 0)
        self._start(status, _core.ReceiveCloseOnServerOperation(0))
        self._events.poll()

    def _start(self, *operations: Any) -> None:
        if error := self._call.start_server_batch(self._greeting + operations, None):
            raise RuntimeError(f"gRPC refused an operation on a stream, with error {error}")
        self._greeting = ()

    def release(self) -> None:
        """The server cannot stop while a call exists, and a queue cannot go before its call."""
        self._call.cancel()
        self._call = None
        self._events = None


class Streams:
    """Is made before the server starts, started after it, and stopped before it."""

    def __init__(self, server: grpc.Server, serve: Callable[[Stream], None]) -> None:
        self._serve = serve
        self._room = threading.Semaphore(_MAX_STREAMS)
        self._listening = threading.Lock()
        self._server: Any = None
        private: Any = server
        with contextlib.suppress(AttributeError, TypeError):
            core_server, self._arrivals = private._state.server, _core.CompletionQueue()
            with contextlib.suppress(ValueError):  # that it has not started; a TypeError matters
                self._await_on(core_server, _core.CompletionQueue())
            core_server.register_completion_queue(self._arrivals)
            core_server.register_method(grpc_wire.STREAM_PATH)
            self._server = core_server

    def _await_on(self, server: Any, events: Any) -> None:
        server.request_registered_call(events, self._arrivals, grpc_wire.STREAM_PATH, None)

    def start(self) -> None:
        threading.Thread(target=self._accept_all, name="param-store streams", daemon=True).start()

    def stop(self) -> None:
        with self._listening:
            self._server = None

    def _accept_all(self) -> None:
        while self._server is not None:
            try:
                self._accept()
            except MemoryError:
                time.sleep(_RETRY_S)

    def _accept(self) -> None:
        events = _core.CompletionQueue()
        with self._listening:
            if self._server is None:
                return
            self._await_on(self._server, events)
        if not (arrival := self._arrivals.poll()).success:
            return
        if self._room.acquire(blocking=False):
            try:
                threading.Thread(
                    target=self._run, args=[Stream(arrival, events)], daemon=False
                ).start()
                return
            except (RuntimeError, MemoryError):
                self._room.release()
        arrival.call.cancel(
            grpc.StatusCode.UNIMPLEMENTED.value[0], "no room for a stream; use Call"
        )

    def _run(self, stream: Stream) -> None:
        try:
            self._serve(stream)
        except Exception:
            _logger.exception("a stream failed")
        finally:
            self._room.release()
            stream.release()
