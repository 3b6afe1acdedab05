"""The gRPC server of one shard: both services, health, and who may call them."""

import contextlib
import hmac
import ipaddress
import logging
import socket
import ssl
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from param_store._base.errors import BusyError, message_of
from param_store._elasticdl.pserver import Pserver
from param_store._protocol import grpc_wire
from param_store._protocol.grpc_wire import grpc
from param_store._protocol.message import Message
from param_store._protocol.requests import Dump, Request
from param_store._serving.metrics import Metrics
from param_store._serving.reports import Refusals
from param_store._shard.handler import Handler

_THREADS = 32
_MAX_REQUEST_BYTES = 2**28  # ElasticDL's limit; our client goes in parts long before it
_MAX_DETAIL_CHARS = 600  # escaped, it still fits in gRPC's 8 KB of metadata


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

        self._handler, self._metrics, self._refusals = handler, metrics, Refusals()
        self._authorization = None if token is None else f"Bearer {token}".encode()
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
        return self._server.stop(grace_s)

    @contextlib.contextmanager
    def _guarded(self, context: grpc.ServicerContext, method: str) -> Iterator[None]:
        """Admits a call, and turns whatever it raises into a status."""
        if self._authorization is not None:
            given = dict(context.invocation_metadata()).get("authorization", "")
            if not hmac.compare_digest(str(given).encode(), self._authorization):
                self._metrics.count(method, "UNAUTHENTICATED")
                detail = "the token is missing or wrong"
                self._refusals.report(method, _host_of(context), "UNAUTHENTICATED", detail)
                context.abort(
                    grpc.StatusCode.UNAUTHENTICATED,
                    f"{detail}; set {grpc_wire.TOKEN_VARIABLE} or pass token=",
                )
        try:
            if not self._serving:
                raise BusyError
            yield
        except grpc.RpcError:  # the client went away while sending
            raise
        except Exception as error:
            codes = (code for kind, code in grpc_wire.ERRORS.items() if isinstance(error, kind))
            code, detail = next(codes, grpc.StatusCode.INTERNAL), message_of(error)
            if isinstance(error, BusyError):
                code, detail = grpc_wire.BUSY, "the shard is saving or restoring; ask again"
            elif code == grpc.StatusCode.INTERNAL:
                logging.getLogger("param_store").exception("%s failed", method)
            else:
                detail = detail or f"the shard met a {type(error).__name__}"
                self._refusals.report(
                    method, _host_of(context), code.name, detail[:_MAX_DETAIL_CHARS]
                )
            self._metrics.count(method, code.name)
            context.abort(code, detail[:_MAX_DETAIL_CHARS].encode(errors="replace").decode())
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

    def _answer(self, message: Message) -> Message:
        request = Request.from_message(message)  # which refuses an "op" that we do not have
        with self._timed(message.header["op"]):
            return self._handler.handle(request)

    def _call(self, request: bytes) -> bytes:
        return self._answer(Message.decode(request)).encode()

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


def _host_of(context: grpc.ServicerContext) -> str:
    """gRPC gives "ipv4:HOST:PORT". The port would make each connection a new kind of refusal."""
    return urllib.parse.unquote(context.peer()).partition(":")[2].rpartition(":")[0]
