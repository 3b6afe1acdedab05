"""Growing embedding tables and a sharded parameter server for PyTorch."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from param_store import optim
from param_store._backend import backend
from param_store._cluster import LocalCluster
from param_store._errors import DataLossError

if TYPE_CHECKING:
    from param_store._collection import EmbeddingCollection
    from param_store._elasticdl.messages import (
        Model,
        Tensor,
        serialize_indexed_slices,
        serialize_ndarray,
    )
    from param_store._elasticdl.parameters import Parameters, get_slot_table_name
    from param_store._handles import Dense, Table
    from param_store._layers import Embedding, EmbeddingBag
    from param_store._ray.cluster import RayCluster
    from param_store._store import Store, connect
    from param_store._store_optimizer import StoreOptimizer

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
    "connect",
    "get_slot_table_name",
    "optim",
    "serialize_indexed_slices",
    "serialize_ndarray",
]

# These load at first use, so that a shard process never pays for importing torch.
_LAZY = {
    "Dense": "_handles",
    "Embedding": "_layers",
    "EmbeddingBag": "_layers",
    "EmbeddingCollection": "_collection",
    "Model": "_elasticdl.messages",
    "Parameters": "_elasticdl.parameters",
    "RayCluster": "_ray.cluster",
    "Store": "_store",
    "StoreOptimizer": "_store_optimizer",
    "Table": "_handles",
    "Tensor": "_elasticdl.messages",
    "connect": "_store",
    "get_slot_table_name": "_elasticdl.parameters",
    "serialize_indexed_slices": "_elasticdl.messages",
    "serialize_ndarray": "_elasticdl.messages",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"{__name__}.{_LAZY[name]}"), name)
        return value

    def __dir__():
        return __all__
