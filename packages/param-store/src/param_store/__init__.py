"""Growing embedding tables and a sharded parameter server for PyTorch."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from param_store import _moved, optim  # noqa: F401
from param_store._base.errors import DataLossError
from param_store._kernels.choice import backend
from param_store._launch.local_cluster import LocalCluster

if TYPE_CHECKING:
    from param_store._compare import compare
    from param_store._elasticdl.messages import (
        Model,
        Tensor,
        serialize_indexed_slices,
        serialize_ndarray,
    )
    from param_store._ray.cluster import RayCluster
    from param_store._store import Store, connect
    from param_store._torch.collection import EmbeddingCollection
    from param_store._torch.elasticdl_parameters import Parameters, get_slot_table_name
    from param_store._torch.handles import Dense, Table
    from param_store._torch.layers import Embedding, EmbeddingBag
    from param_store._torch.store_optimizer import StoreOptimizer
    from param_store._torch.string_ids import hash_ids

__all__ = [
    "DataLossError",
    "Dense",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "LocalCluster",
    "Model",
    "Parameters",
    "RayCluster",
    "Store",
    "StoreOptimizer",
    "Table",
    "Tensor",
    "backend",
    "compare",
    "connect",
    "get_slot_table_name",
    "hash_ids",
    "optim",
    "serialize_indexed_slices",
    "serialize_ndarray",
]

# The rest load at first use, from the first of these modules that has the name. The first two
# import no torch, for which a shard process must never pay.
_LAZY = ["_ray.cluster", "_elasticdl.messages", "_store", "_torch.layers", "_torch.collection"]
_LAZY += ["_torch.store_optimizer", "_torch.elasticdl_parameters", "_torch.string_ids"]
_LAZY += ["_compare"]

if not TYPE_CHECKING:

    def __getattr__(name):
        for module in _LAZY if name in __all__ else ():
            if value := getattr(_import_module(f"{__name__}.{module}"), name, None):
                return globals().setdefault(name, value)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
