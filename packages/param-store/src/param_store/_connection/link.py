"""The channel to one shard, and the ways in which a request can cross it."""

import _thread
import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from param_store._base.interrupts import Errand
from param_store._connection.stream import Metadata, NoStreamError, Stream
from param_store._protocol import grpc_wire
from param_store._protocol.grpc_wire import grpc
from param_store._protocol.message import Message

PathLike: TypeAlias = str | os.PathLike[str]
Reply: TypeAlias = Callable[[], Message]  # waits for it
_T = TypeVar("_T")

_GRACE = 0.1  # a request on a stream may get this much more than its timeout
_ASK_AGAIN_S = 60.0  # a shard that had no stream for us may have been upgraded, or have room


def credentials(
    ca: PathLike | None, cert: PathLike | None, key: PathLike | None
) -> grpc.ChannelCredentials | None:
    if (cert is None) != (key is None) or (cert is not None and ca is None):
        raise ValueError("tls_cert and tls_key must be given together, and with tls_ca")
    if ca is None:
        return None
    roots, chain, secret = (None if p is None else Path(p).read_bytes() for p in (ca, cert, key))
    return grpc.ssl_channel_credentials(roots, secret, chain)


def sheltered(work: Callable[[], _T]) -> Errand[_T]:
    """Starts work on one of gRPC's public streams in a thread that no interrupt reaches.

    One that lands inside such a stream can deadlock with its sending thread, or leave it waiting
    for a message that was never asked for. Closing the channel then crashes the process.
    """
    errand = Errand(work)
    _thread.start_new_thread(errand.run, ())
    return errand


def _options(timeout_s: float) -> list[tuple[str, int]]:
    silence_ms = int(1000 * min(max(timeout_s, 5), 3600))
    options = grpc_wire.FLOW_OPTIONS | {
        "grpc.max_receive_message_length": -1,
        "grpc.enable_http_proxy": 0,
        "grpc.enable_retries": 0,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 500,
        "grpc.min_reconnect_backoff_ms": min(silence_ms, 20_000),  # bounds one handshake
        # A shard that restarts elsewhere under its name must be found well within the timeout.
        "grpc.dns_min_time_between_resolutions_ms": 500,
        # Pings tell a dead shard from a slow one in the calls that have no deadline.
        "grpc.keepalive_time_ms": 10_000,
        "grpc.keepalive_timeout_ms": silence_ms,
        "grpc.http2.ping_timeout_ms": silence_ms,
        "grpc.http2.max_pings_without_data": 0,
    }
    return list(options.items())


class Link:
    """Thread-safe. It connects at its first call. A replaced one closes after its last."""

    def __init__(
        self,
        address: str,
        metadata: Metadata,
        timeout_s: float,
        tls: grpc.ChannelCredentials | None,
    ) -> None:
        self.address, self._metadata = address, metadata
        self._idle: list[Stream] = []
        self._calls_only_until = 0.0
        self._closed = False
        target, options = f"dns:///{address}", _options(timeout_s)
        self._channel = channel = (
            grpc.insecure_channel(target, options)
            if tls is None
            else grpc.secure_channel(target, tls, options)
        )
        path = f"/{grpc_wire.SERVICE}/"
        self._unary: Any = channel.unary_unary(path + "Call")
        self._parted: Any = channel.stream_stream(path + "CallInParts")
        self._dump: Any = channel.unary_stream(path + "Dump")

    def call(self, request: bytes, timeout_s: float | None, *, direct: bool) -> Reply:
        """A `direct` call is cheaper, but starts only when its reply is waited for."""
        options = {"timeout": timeout_s, "metadata": self._metadata}
        if direct:
            return lambda: Message.decode(self._unary(request, **options))
        future = self._unary.future(request, **options)
        return lambda: Message.decode(future.result())

    def call_in_parts(self, request: Message, timeout_s: float | None) -> Reply:
        def exchange() -> Message:
            sent = grpc_wire.to_parts(request)
            parts = self._parted(sent, timeout=timeout_s, metadata=self._metadata)
            return list(grpc_wire.from_parts(parts)).pop()

        return sheltered(exchange).result

    def call_on_stream(self, request: bytes, timeout_s: float, *, direct: bool) -> Reply:
        """As `call`, to which it falls back."""
        if (stream := self._take_stream(timeout_s)) is None:
            return self.call(request, timeout_s, direct=direct)
        stream.send(request)
        return partial(self._receive, stream, request, timeout_s)

    def _take_stream(self, timeout_s: float) -> Stream | None:
        """One whose end is this request's deadline, so that no thread has to watch the clock."""
        if (now := time.monotonic()) < self._calls_only_until:
            return None
        if (stream := self._pop_idle()) is not None:
            if timeout_s <= stream.ends_at - now <= timeout_s * (1 + _GRACE):
                return stream
            stream.close()
        try:
            # Not all of the grace, so that a slightly smaller request can have it too.
            return Stream(self._channel, self._metadata, timeout_s * (1 + 0.75 * _GRACE))
        except NoStreamError:
            self._calls_only_until = now + _ASK_AGAIN_S
            return None

    def _pop_idle(self) -> Stream | None:
        try:
            return self._idle.pop() if self._idle else None
        except IndexError:  # another thread took it
            return None

    def _receive(self, stream: Stream, request: bytes, timeout_s: float) -> Message:
        try:
            reply = stream.receive()
        except NoStreamError:
            self._calls_only_until = time.monotonic() + _ASK_AGAIN_S
        else:
            if stream.is_open and not self._closed:
                self._idle.append(stream)
            else:
                stream.close()
            return Message.decode(reply)
        return self.call(request, timeout_s, direct=True)()

    def dump(self, request: bytes) -> Any:
        """The call, which gives the parts."""
        return self._dump(request, metadata=self._metadata)

    def await_connection(self, timeout_s: float) -> None:
        """Older gRPC releases work on a reconnection only while some call is waiting for it."""
        probe: Any = self._channel.unary_unary("/grpc.health.v1.Health/Check")
        with contextlib.suppress(grpc.RpcError):
            probe(b"", timeout=timeout_s, wait_for_ready=True)

    def close(self) -> None:
        self._closed = True
        while (stream := self._pop_idle()) is not None:
            stream.close()
        self._channel.close()
