"""The gRPC server of one shard: both services, health, and who may call them."""

import contextlib
import ipaddress
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from param_store._base.errors import BusyError
from param_store._elasticdl.pserver import Pserver
from param_store._protocol import grpc_wire
from param_store._protocol.grpc_wire import grpc
from param_store._protocol.message import Message
from param_store._protocol.requests import Dump, Request
from param_store._serving.admission import Admission
from param_store._serving.metrics import Metrics
from param_store._serving.streams import Stream, Streams
from param_store._shard.handler import Handler

_THREADS = 32  # for calls; each stream has its own
_MAX_REQUEST_BYTES = 2**28  # ElasticDL's limit; our client goes in parts long before it


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def server_credentials(
    cert: Path | None, key: Path | None, ca: Path | None
) -> grpc.ServerCredentials | None:
    if cert is None and key is None and ca is None:
        return None
    if cert is None or key is None:
        raise ValueError("--tls-cert and --tls-key must both be given for TLS")
    pair, roots = (key.read_bytes(), cert.read_bytes()), None if ca is None else ca.read_bytes()
    try:  # gRPC would only report that it cannot bind
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cert, key, password="")
        if ca is not None:
            context.load_verify_locations(ca)
    except ssl.SSLError as error:
        raise ValueError(f"the --tls files must be PEM, and the key must match: {error}") from None
    return grpc.ssl_server_credentials([pair], roots, require_client_auth=ca is not None)


class Server:
    """Listens at once, and reports NOT_SERVING until `set_serving(True)`."""

    def __init__(
        self,
        handler: Handler,
        pserver: Pserver,
        metrics: Metrics,
        *,
        host: str,
        port: int,
        token: str | None,
        tls: grpc.ServerCredentials | None,
    ) -> None:
        from grpc_health.v1 import health, health_pb2_grpc  # after grpc_wire has configured gRPC

        self._handler, self._metrics, self._admission = handler, metrics, Admission(token, metrics)
        options = grpc_wire.FLOW_OPTIONS | {
            "grpc.so_reuseport": 0,
            "grpc.max_receive_message_length": _MAX_REQUEST_BYTES,
            "grpc.http2.min_ping_interval_without_data_ms": 5_000,
            # A client that dies during a dump must not keep its rows' old copies in memory.
            "grpc.keepalive_time_ms": 20_000,
            "grpc.http2.ping_timeout_ms": 20_000,
            "grpc.http2.max_pings_without_data": 0,
        }
        self._server = grpc.server(ThreadPoolExecutor(_THREADS), options=list(options.items()))
        self._streams = Streams(self._server, self._calls)
        ours: dict[str, Any] = {
            "Call": self._unary("Call", self._call),
            "CallInParts": grpc.stream_stream_rpc_method_handler(self._call_in_parts),
            "Dump": grpc.unary_stream_rpc_method_handler(self._dump),
        }
        theirs = {
            name: self._unary(name, self._timed(name)(method))
            for name, method in pserver.methods().items()
        }
        self._server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(grpc_wire.SERVICE, ours),
                grpc.method_handlers_generic_handler("proto.Pserver", theirs),
            ]
        )
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self.set_serving(False)
        shown = f"[{host}]" if ":" in host else host
        self.address = f"{shown}:{self._bind(host, shown, port, tls)}"
        self._server.start()
        self._streams.start()

    def _bind(self, host: str, shown: str, port: int, tls: grpc.ServerCredentials | None) -> int:
        try:
            # gRPC does not say why it cannot bind, so a plain socket asks first.
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host, port), family=family).close()
            if tls is None:
                bound = self._server.add_insecure_port(f"{shown}:{port}")
            else:
                bound = self._server.add_secure_port(f"{shown}:{port}", tls)
            if not bound:
                raise RuntimeError("gRPC could not bind")
        except (OSError, RuntimeError) as error:
            raise OSError(f"cannot listen on {shown}:{port}: {error}") from None
        return bound

    def set_serving(self, serving: bool) -> None:
        from grpc_health.v1.health_pb2 import HealthCheckResponse as Status

        self._serving = serving
        for name in ("", grpc_wire.SERVICE, "proto.Pserver"):
            self._health.set(name, Status.SERVING if serving else Status.NOT_SERVING)

    def stop(self, grace_s: float) -> threading.Event:
        """The event is set once the last call has ended."""
        self.set_serving(False)
        self._streams.stop()
        return self._server.stop(grace_s)

    @contextlib.contextmanager
    def _guarded(self, context: grpc.ServicerContext, method: str) -> Iterator[None]:
        """Admits a call, and turns whatever it raises into a status."""
        if (refusal := self._admission.check_token(context, method)) is not None:
            context.abort(*refusal)
        try:
            if not self._serving:
                raise BusyError
            yield
        except grpc.RpcError:  # the client went away while sending
            raise
        except Exception as error:
            context.abort(*self._admission.status_of(context, method, error))
        else:
            self._metrics.count(method, "OK")

    def _unary(self, name: str, method: Callable[[bytes], bytes]) -> Any:
        def handle(request: bytes, context: grpc.ServicerContext) -> bytes:
            with self._guarded(context, name):
                return method(request)

        return grpc.unary_unary_rpc_method_handler(handle)

    @contextlib.contextmanager
    def _timed(self, operation: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._metrics.observe(operation, time.perf_counter() - began)

    def _answer_early(self, message: Message) -> tuple[Message, Callable[[], None]]:
        """The reply, and the rest of the work."""
        request = Request.from_message(message)  # which refuses an "op" that we do not have
        began = time.perf_counter()
        try:
            return self._handler.handle_beside(request)
        finally:
            self._metrics.observe(message.header["op"], time.perf_counter() - began)

    def _answer(self, message: Message) -> Message:
        reply, finish = self._answer_early(message)
        finish()
        return reply

    def _call(self, request: bytes) -> bytes:
        return self._answer(Message.decode(request)).encode()

    def _calls(self, stream: Stream) -> None:
        """Each request counts as a `Call`. No lock is held while the client sends or receives."""
        refusal = self._admission.check_token(stream, "Call")
        for request in stream if refusal is None else ():
            try:
                self._call_on(stream, request)
            except Exception as error:
                refusal = self._admission.status_of(stream, "Call", error)
                break
            del request  # an idle stream must not keep it
        stream.end(*refusal or ())

    def _call_on(self, stream: Stream, request: bytes) -> None:
        if not self._serving:
            raise BusyError
        reply, finish = self._answer_early(Message.decode(request))
        self._metrics.count("Call", "OK")
        stream.reply(reply.encode())
        os.sched_yield()  # a client on this machine is often woken on this very core
        finish()

    def _call_in_parts(
        self, parts: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        with self._guarded(context, "CallInParts"):
            for message in grpc_wire.from_parts(parts):
                yield from grpc_wire.to_parts(self._answer(message))

    def _dump(self, request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        with self._guarded(context, "Dump"), self._timed("dump"):
            asked = Request.from_message(Message.decode(request), Dump)
            with contextlib.closing(self._handler.dump(asked)) as messages:
                for message in messages:
                    yield from grpc_wire.to_parts(message)
