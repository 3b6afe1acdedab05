"""A JSON header and some arrays: the unit of requests, replies and log records.

Encoded, it is the protobuf `Message` of proto/param_store.proto, framed here so that arrays are
copied once on the way out and not at all on the way in, at any size. The arrays lie as in version
1 of spec-core's layout.
"""

import json
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from param_store._base.arrays import Array, raw_bytes
from spec_core import wire

VERSION = 1
MAX_HEADER_BYTES = 2**26

Buffer: TypeAlias = bytes | bytearray | memoryview
_T = TypeVar("_T")

_HEADER_TAG, _TENSORS_TAG = b"\x0a", b"\x12"  # protobuf fields 1 and 2, length-delimited
_DTYPES = {wire.CODES[n]: wire.storage(n) for n in ("float32", "float64", "bfloat16", "int64")}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_PADDINGS = [bytes(wire.padding(size)) for size in range(wire.padding(1) + 1)]  # by size, cyclic
_to_json = json.JSONEncoder(check_circular=False).encode
_from_json = json.JSONDecoder().raw_decode


@dataclass
class Message:
    """A small step encodes and decodes four of these with cold caches, so each call counts."""

    header: dict[str, Any] = field(default_factory=dict)
    arrays: list[Array] = field(default_factory=list)

    def pieces(self) -> list[Buffer]:
        """The encoding, in pieces that share the arrays' memory."""
        return [p if isinstance(p, bytes) else raw_bytes(p) for p in self._pieces()]

    def encode(self) -> bytes:
        return b"".join(self._pieces())

    def _pieces(self) -> list[Any]:
        pieces: list[Any] = [b""]
        specs, total = [], 0
        for array in self.arrays:
            padding = _PADDINGS[(size := array.nbytes) % len(_PADDINGS)]
            pieces += np.ascontiguousarray(array), padding
            specs.append((_CODES[array.dtype], array.shape))
            total += size + len(padding)
        text = _to_json({**self.header, "version": VERSION, "tensors": specs}).encode()
        after = _TENSORS_TAG + varint(total)
        # Spaces after the JSON align the arrays, so that the receiver can use them in place.
        size, others = len(text), len(_HEADER_TAG) + len(after)
        while (others + (size.bit_length() + 6) // 7 + size) % 8:  # a varint has 7 bits a byte
            size += 1
        pieces[0] = _HEADER_TAG + varint(size) + text.ljust(size) + after
        return pieces

    @classmethod
    def decode(cls, data: Buffer) -> "Message":
        """Raises ValueError for anything malformed. The arrays share the memory of `data`."""
        first, last = find_field(data, 0, _HEADER_TAG)
        start, end = (last, last) if last == len(data) else find_field(data, last, _TENSORS_TAG)
        if end != len(data) or last - first > MAX_HEADER_BYTES:
            raise ValueError("malformed message: trailing bytes, or too long a header")
        try:
            text = str(data[first:last], "utf-8").strip(" \t\r\n")
            header, used = _from_json(text)
        except (ValueError, RecursionError):
            raise ValueError("malformed message: the header is not JSON") from None
        if used != len(text) or type(header) is not dict:
            raise ValueError("malformed message: the header is not one object")
        if (version := header.pop("version", None)) != VERSION:
            raise ValueError(f"message version must be {VERSION}, got {version!r}")
        arrays, offset = [], start
        for spec in need(header, "tensors", list):
            arrays.append(array := _view(spec, data, offset))
            offset += (size := array.nbytes) + len(_PADDINGS[size % len(_PADDINGS)])
        if offset != end:
            raise ValueError(
                f"malformed message: tensors take {offset - start} bytes, got {end - start}"
            )
        del header["tensors"]
        return cls(header, arrays)


def _view(spec: Any, data: Buffer, offset: int) -> Array:
    if type(spec) is list and len(spec) == 2:
        code, shape = spec
        if type(code) is int and code in _DTYPES and type(shape) is list and len(shape) <= 2:
            nbytes = (dtype := _DTYPES[code]).itemsize
            for size in shape:
                if type(size) is not int or not 0 <= size < 2**31:
                    break
                nbytes *= size
            else:
                if offset + nbytes <= len(data):
                    array: Array = np.ndarray(shape, dtype, data, offset)
                    return array if array.flags.aligned else array.copy()
    left = max(0, len(data) - offset)
    raise ValueError(f"malformed message: no tensor {spec!r:.100} in {left} bytes")


def need(header: Any, key: str, kind: type[_T]) -> _T:
    """A field of a header that came from outside."""
    value = header.get(key) if isinstance(header, dict) else None
    if type(value) is not kind:
        raise ValueError(f"field {key!r} must be of type {kind.__name__}, got {value!r:.100}")
    return value


def varint(value: int) -> bytes:
    out = []
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def find_field(data: Buffer, at: int, tag: bytes) -> tuple[int, int]:
    """Where the content of the length-delimited protobuf field at that byte starts and ends."""
    size = shift = 0
    if data[at : at + 1] == tag:
        for byte in data[at + 1 : at + 11]:
            size |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                if (start := at + 1 + shift // 7) + size > len(data):
                    break
                return start, start + size
    raise ValueError("malformed message: a field is missing or cut short")
