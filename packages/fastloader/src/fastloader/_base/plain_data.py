"""Values in a form that `torch.load(weights_only=True)` accepts.

None, bools, numbers, strings, tensors and lists stand for themselves. Everything else is a tuple
that starts with its kind.
"""

from collections import OrderedDict, deque
from typing import Any

import numpy as np
import torch

_ATOMS = (type(None), bool, int, float, str)
_ATOM_SET = frozenset(_ATOMS)
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}


def to_plain(value: Any) -> Any:
    """A deep copy in plain form. Raises TypeError for a value that has none."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is list:
        return value.copy() if _is_flat(value) else [to_plain(item) for item in value]
    if kind in _MAPPINGS.values():
        return kind.__name__, [[to_plain(key), to_plain(item)] for key, item in value.items()]
    if kind in _COLLECTIONS.values():
        return kind.__name__, to_plain(list(value))
    if kind is deque:
        return "deque", [to_plain(item) for item in value], value.maxlen
    if kind is bytes:
        return "bytes", value.hex()
    if kind is torch.Tensor:
        return value.detach().clone()
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUmM":
        name = "array" if kind is np.ndarray else "scalar"
        return name, value.tobytes().hex(), value.dtype.str, list(value.shape)
    raise TypeError(f"a {kind.__name__} cannot be stored without pickle")


def from_plain(plain: Any) -> Any:
    if isinstance(plain, list):
        return [from_plain(item) for item in plain]
    if isinstance(plain, torch.Tensor):
        return plain.clone()
    if not isinstance(plain, tuple):
        return plain
    name, content, *details = plain
    if name == "bytes":
        return bytes.fromhex(content)
    if name in ("array", "scalar"):
        array = np.frombuffer(bytearray.fromhex(content), details[0]).reshape(details[1])
        return array if name == "array" else array[()]
    if name == "deque":
        return deque(from_plain(content), details[0])
    return (_MAPPINGS | _COLLECTIONS)[name](from_plain(content))


def same(left: Any, right: Any) -> bool:
    """`==` for values that may hold tensors and arrays."""
    if type(left) is not type(right):
        return False
    if isinstance(left, torch.Tensor):
        return torch.equal(left, right)
    if isinstance(left, np.ndarray):
        return np.array_equal(left, right)
    if isinstance(left, dict):
        return same(list(left.items()), list(right.items()))
    if isinstance(left, list | tuple) and not (_is_flat(left) and _is_flat(right)):
        return len(left) == len(right) and all(map(same, left, right))
    return bool(left == right)


def weight(plain: Any) -> int:
    """About the work of making `plain`, in items of a list."""
    if isinstance(plain, list | tuple):
        return len(plain) if _is_flat(plain) else sum(map(weight, plain))
    if isinstance(plain, torch.Tensor):
        return 1 + plain.numel() // 16
    return 1 + len(plain) // 16 if isinstance(plain, str) else 1


def _is_flat(items: list[Any] | tuple[Any, ...]) -> bool:
    return _ATOM_SET.issuperset(map(type, items))
