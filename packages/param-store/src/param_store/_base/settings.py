"""What defines a table. A dense parameter is a table too: its rows are those of its first axis."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from param_store._base.arrays import Array
from param_store._base.optimizers import BY_NAME, SGD, RowOptimizer, Rule, optimizer_from_json, real
from param_store._base.random import Initializer, draw
from spec_core import wire
from spec_core.checks import integer

MAX_DIM = 2**16
MAX_DENSE_DIM = 2**28
MAX_NAME_BYTES = 255
MAX_CALL_BYTES = 2**34
CONFIGURABLE = ("optimizer", "admit_after", "max_idle_steps", "max_rows")

# In the order of csrc/rows.h.
STORAGE = {name: wire.storage(name) for name in ("float32", "float64", "bfloat16")}

DISTRIBUTIONS = {
    "uniform": Initializer.UNIFORM,
    "normal": Initializer.NORMAL,
    "truncated_normal": Initializer.TRUNCATED_NORMAL,
}
_CONSTANTS = {"zeros": 0.0, "ones": 1.0}
_SHARDINGS = ("mix", "modulo", "name", "name-base32")


def check_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, got {name!r}")
    if not name.isprintable() or not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise ValueError(
            f"name must be 1 to {MAX_NAME_BYTES} bytes of printable text, got {name[:300]!r}"
        )
    return name


def record_dtype(dim: int, dtype: str, rule: Rule) -> np.dtype[Any]:
    """One row in memory, as csrc/rows.h lays it out."""
    widths = {Rule.SGD: 0, Rule.ROW_WISE_ADAGRAD: 1, Rule.ADAM: 2 * dim, Rule.FTRL: 2 * dim}
    slots = ("slots", "<f8" if dtype == "float64" else "<f4", (widths.get(rule, dim),))
    fields: list[Any] = [("ids", "<i8"), ("touched", "<i8"), ("rows", STORAGE[dtype], (dim,))]
    return np.dtype([*fields, slots], align=True)


def dense_dim(shape: tuple[int, ...]) -> int:
    """A matrix keeps its rows, so that they can be updated sparsely. A vector is one row."""
    return max(1, math.prod(shape[1:] if len(shape) > 1 else shape))


@dataclass(frozen=True)
class Settings:
    """Checked when made, and never changed. `shape` is None except for a dense parameter."""

    name: str
    dim: int
    optimizer: RowOptimizer = dataclasses.field(default_factory=SGD)
    initializer: str | float = "uniform"
    init_scale: float = 0.05
    seed: int = 0
    dtype: str = "float32"
    admit_after: int = 1
    max_idle_steps: int | None = None
    max_rows: int | None = None
    sharding: str = "mix"
    shape: tuple[int, ...] | None = None
    keras_initializer: str | None = None  # as an ElasticDL client spelled it

    def __post_init__(self) -> None:
        check_name(self.name)
        if type(self.optimizer) not in BY_NAME.values():
            raise TypeError(
                "optimizer must be made by param_store.optim, as in optim.Adagrad(lr=0.01), "
                f"got {self.optimizer!r}"
            )
        clean: dict[str, Any] = {
            "dim": integer(self.dim, "dim", 1, MAX_DIM if self.shape is None else MAX_DENSE_DIM),
            "init_scale": real(self.init_scale, "init_scale"),
            "seed": integer(self.seed, "seed", -(2**63), 2**64 - 1),
            "admit_after": integer(self.admit_after, "admit_after", 1, 2**24),
        }
        for limit in ("max_idle_steps", "max_rows"):
            if getattr(self, limit) is not None:
                clean[limit] = integer(getattr(self, limit), limit, 1, 2**62)
        if not isinstance(self.initializer, str):
            clean["initializer"] = real(self.initializer, "initializer", low=-3.38e38)
        elif self.initializer not in DISTRIBUTIONS | _CONSTANTS:
            raise ValueError(
                f"initializer must be a number or one of {[*DISTRIBUTIONS, *_CONSTANTS]}, "
                f"got {self.initializer!r}"
            )
        if self.dtype not in list(STORAGE):
            raise ValueError(f"dtype must be one of {list(STORAGE)}, got {self.dtype!r}")
        if self.sharding not in (_SHARDINGS[:2] if self.shape is None else _SHARDINGS[2:]):
            raise ValueError(f"sharding {self.sharding!r} is unknown, or not for this kind")
        if self.shape is not None:
            clean["shape"] = tuple(integer(size, "shape", 0, 2**31) for size in self.shape)
            if dense_dim(clean["shape"]) != self.dim:
                raise ValueError(f"dim {self.dim} does not fit shape {self.shape}")
        if not isinstance(self.keras_initializer, str | None):
            raise TypeError(f"keras_initializer must be a str, got {self.keras_initializer!r}")
        for name, value in clean.items():
            object.__setattr__(self, name, value)

    @property
    def label(self) -> str:
        return f"{'table' if self.shape is None else 'dense parameter'} {self.name!r}"

    @cached_property
    def storage(self) -> np.dtype[Any]:
        return STORAGE[self.dtype]

    @cached_property
    def real(self) -> np.dtype[Any]:
        """The dtype of gradients and slots."""
        return STORAGE["float64" if self.dtype == "float64" else "float32"]

    @cached_property
    def record(self) -> np.dtype[Any]:
        return record_dtype(self.dim, self.dtype, self.optimizer._rule)

    @property
    def distribution(self) -> tuple[Initializer, float]:
        if not isinstance(self.initializer, str):
            return Initializer.CONSTANT, self.initializer
        if self.initializer in _CONSTANTS:
            return Initializer.CONSTANT, _CONSTANTS[self.initializer]
        return DISTRIBUTIONS[self.initializer], self.init_scale

    @property
    def key(self) -> int:
        digest = hashlib.sha256(f"{self.seed}:{self.name}".encode()).digest()
        return int.from_bytes(digest[:8], "little")

    @property
    def dense_ids(self) -> Array:
        """The ids under which a dense parameter keeps its rows."""
        return np.arange(math.prod(self.shape or ()) // self.dim, dtype=np.int64)

    def with_options(self, options: Mapping[str, Any]) -> "Settings":
        return dataclasses.replace(self, **options)

    def counter(self) -> "Settings":
        """The table that counts the pushes of ids that wait for admission."""
        return dataclasses.replace(
            self, dim=1, optimizer=SGD(), initializer="zeros", dtype="float32", admit_after=1
        )

    def home(self, num_shards: int) -> int:
        """The shard of a dense parameter. ElasticDL reads the hex digest in base 32."""
        digest = hashlib.sha256(self.name.encode()).hexdigest()
        return int(digest, 32 if self.sharding == "name-base32" else 16) % num_shards

    def shards_of(self, ids: Array, num_shards: int) -> Array:
        if self.sharding == "mix":
            return draw(ids.view(np.uint64), 0) % np.uint64(num_shards)
        if self.sharding == "modulo":
            return ids % num_shards
        return np.full(len(ids), self.home(num_shards))

    def differences(self, other: "Settings") -> str:
        """As in "dim=4, not 8", where 8 is the other's. Empty if there are none."""
        return "; ".join(
            f"{field.name}={getattr(self, field.name)!r}, not {getattr(other, field.name)!r}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != getattr(other, field.name)
        )

    def require_same(self, other: "Settings") -> None:
        if differences := self.differences(other):
            raise ValueError(f"{self.label} already exists with {differences}")

    def to_json(self) -> dict[str, Any]:
        data = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return data | {"optimizer": self.optimizer._to_json()}

    @classmethod
    def from_json(cls, data: Any) -> "Settings":
        if not isinstance(data, dict):
            raise ValueError(f"settings must be an object, got {data!r}")
        fields: dict[str, Any] = dict(data, optimizer=optimizer_from_json(data.get("optimizer")))
        return cls(**fields)


def replacements(held: Mapping[str, Settings], loaded: Mapping[str, Settings]) -> list[str]:
    """What a load does to each of the tables `held`, apart from replacing its rows."""
    return [
        f"gives {settings.label} {loaded[name].differences(settings)}"
        if name in loaded
        else f"drops {settings.label}, which the checkpoint lacks"
        for name, settings in held.items()
        if loaded.get(name) != settings
    ]
