"""What both ends of our gRPC service share: paths, framing in parts, and error codes."""

import os
from collections.abc import Iterable, Iterator

# gRPC's fork handlers log to stderr, and can hang a child if a call is in flight. Without them a
# forked child is safe as long as it leaves gRPC alone, which the client sees to. gRPC reads this
# variable once, so the package takes `grpc` from here.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

from param_store._base.errors import DataLossError
from param_store._base.settings import MAX_CALL_BYTES
from param_store._protocol.message import Message, find_field, varint

__all__ = ["grpc"]

SERVICE = "param_store.v1.Shard"
STREAM_PATH = f"/{SERVICE}/Calls"
PART_BYTES = 2**22
MAX_UNARY_BYTES = 2**25  # a larger request or reply goes in parts
BUSY = grpc.StatusCode.ABORTED
TOKEN_VARIABLE = "PARAM_STORE_TOKEN"
# A fixed, wide window lets a step's rows cross without waiting for the receiver's credit.
FLOW_OPTIONS = {
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 2**24,
    "grpc.http2.max_frame_size": 2**21,
}

# An exception travels as the code of its first match here, and is raised again as that match.
ERRORS: dict[type[Exception], grpc.StatusCode] = {
    DataLossError: grpc.StatusCode.DATA_LOSS,
    KeyError: grpc.StatusCode.NOT_FOUND,
    ValueError: grpc.StatusCode.INVALID_ARGUMENT,
    TypeError: grpc.StatusCode.INVALID_ARGUMENT,
    FileNotFoundError: grpc.StatusCode.OUT_OF_RANGE,
    OSError: grpc.StatusCode.FAILED_PRECONDITION,
    MemoryError: grpc.StatusCode.RESOURCE_EXHAUSTED,
}

_DATA_TAG = b"\x0a"  # field 1 of `Part`


def to_parts(message: Message) -> Iterator[bytes]:
    """Encoded `Part`s. An empty one ends the message."""
    for piece in message.pieces():
        for start in range(0, len(piece), PART_BYTES):
            data = memoryview(piece)[start : start + PART_BYTES]
            yield b"".join((_DATA_TAG, varint(len(data)), data))
    yield b""


def from_parts(parts: Iterable[bytes]) -> Iterator[Message]:
    data = bytearray()
    for part in parts:
        if part:
            data += memoryview(part)[slice(*find_field(part, 0, _DATA_TAG))]
            if len(data) > 2 * MAX_CALL_BYTES:
                raise ValueError(f"a message may have at most {2 * MAX_CALL_BYTES} bytes")
        else:
            yield Message.decode(data)
            data = bytearray()
    if data:
        raise ValueError("malformed message: its last part is missing")


def check_token(token: str | None) -> str | None:
    """The given token, or else the environment's."""
    token = os.environ.get(TOKEN_VARIABLE) or None if token is None else token
    if token is not None and not (
        isinstance(token, str) and 0 < len(token) <= 1024 and all("!" <= c <= "~" for c in token)
    ):
        raise ValueError("token must be 1 to 1024 visible ASCII characters, without spaces")
    return token
