"""Who may call a shard, and the status that each refusal gets."""

import hmac
import logging
import urllib.parse
from typing import Any, Protocol, TypeAlias

from param_store._base.errors import BusyError, message_of
from param_store._protocol import grpc_wire
from param_store._protocol.grpc_wire import grpc
from param_store._serving.metrics import Metrics
from param_store._serving.reports import Refusals

Status: TypeAlias = tuple[grpc.StatusCode, str]

_MAX_DETAIL_CHARS = 600  # escaped, it still fits in gRPC's 8 KB of metadata


class Caller(Protocol):
    """A call's context, or a stream."""

    def invocation_metadata(self) -> Any: ...

    def peer(self) -> str: ...


class Admission:
    """Counts and reports every status that it gives."""

    def __init__(self, token: str | None, metrics: Metrics) -> None:
        self._authorization = None if token is None else f"Bearer {token}".encode()
        self._metrics, self._refusals = metrics, Refusals()

    def check_token(self, caller: Caller, method: str) -> Status | None:
        """The refusal, if there is one."""
        if self._authorization is None:
            return None
        given = dict(caller.invocation_metadata()).get("authorization", "")
        if hmac.compare_digest(str(given).encode(), self._authorization):
            return None
        self._metrics.count(method, "UNAUTHENTICATED")
        detail = "the token is missing or wrong"
        self._refusals.report(method, _host_of(caller), "UNAUTHENTICATED", detail)
        remedy = f"set {grpc_wire.TOKEN_VARIABLE} or pass token="
        return grpc.StatusCode.UNAUTHENTICATED, f"{detail}; {remedy}"

    def status_of(self, caller: Caller, method: str, error: Exception) -> Status:
        codes = (code for kind, code in grpc_wire.ERRORS.items() if isinstance(error, kind))
        code, detail = next(codes, grpc.StatusCode.INTERNAL), message_of(error)[:_MAX_DETAIL_CHARS]
        if isinstance(error, BusyError):
            code, detail = grpc_wire.BUSY, "the shard is saving or restoring; ask again"
        elif code == grpc.StatusCode.INTERNAL:
            logging.getLogger("param_store").error("%s failed", method, exc_info=error)
        else:
            detail = detail or f"the shard met a {type(error).__name__}"
            self._refusals.report(method, _host_of(caller), code.name, detail)
        self._metrics.count(method, code.name)
        return code, detail.encode(errors="replace").decode()


def _host_of(caller: Caller) -> str:
    """gRPC gives "ipv4:HOST:PORT". The port would make each connection a new kind of refusal."""
    return urllib.parse.unquote(caller.peer()).partition(":")[2].rpartition(":")[0]
