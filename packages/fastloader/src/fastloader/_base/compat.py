"""Every private name of torch and of other libraries that fastloader relies on.

torch's are looked up at each use, so that one that is renamed costs only what needs it.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

Rules: TypeAlias = dict[Any, Callable[..., Any]]


class TorchCollation(NamedTuple):
    stock: Rules  # what `default_collate` ships with
    apply: Callable[..., Any]
    module: Any

    @property
    def live(self) -> Rules:
        """The table that it reads now, which users may extend or replace."""
        return self.module.default_collate_fn_map  # type: ignore[no-any-return]


def _find(path: str) -> Any:
    try:
        return attrgetter(path)(torch.utils.data._utils)
    except AttributeError:
        return None


def torch_collation() -> TorchCollation | None:
    """None if a part is missing, or someone has put a function of their own in its place."""
    module = _find("collate")
    try:
        stock: Rules = {
            torch.Tensor: module.collate_tensor_fn,
            np.ndarray: module.collate_numpy_array_fn,
            (np.bool_, np.number, np.object_): module.collate_numpy_scalar_fn,
            float: module.collate_float_fn,
            int: module.collate_int_fn,
            str: module.collate_str_fn,
            bytes: module.collate_str_fn,
        }
        own = all(rule.__globals__ is default_collate.__globals__ for rule in stock.values())
        if own and hasattr(module, "default_collate_fn_map"):
            return TorchCollation(stock, module.collate, module)
    except AttributeError:
        pass
    return None


def stock_method(kind: type, name: str) -> Any:
    """The function that one of torch's classes ships with. None if someone has replaced it."""
    method = vars(kind).get(name)
    own = getattr(method, "__globals__", None) is vars(sys.modules[kind.__module__])
    return method if own and method.__qualname__ == f"{kind.__name__}.{name}" else None  # type: ignore[union-attr]


def publish_worker_info(**fields: Any) -> None:
    """Makes `torch.utils.data.get_worker_info()` answer in this process."""
    module = _find("worker")
    if not (hasattr(module, "_worker_info") and hasattr(module, "WorkerInfo")):
        raise RuntimeError(
            f"fastloader cannot make get_worker_info() answer on torch {torch.__version__}; "
            "upgrade it, or use num_workers=0 or worker_type='thread'"
        )
    module._worker_info = module.WorkerInfo(**fields)


def torch_pin() -> Callable[[Any], Any] | None:
    return _find("pin_memory.pin_memory")  # type: ignore[no-any-return]


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    """The sampler that yields one item per batch. A subclass may have its own."""
    usual = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(loader, "_index_sampler", usual)


def is_batched(loader: DataLoader[Any]) -> bool:
    """Whether the index sampler's items are lists of indices. A subclass may decide that too."""
    return bool(getattr(loader, "_auto_collation", loader.batch_sampler is not None))


def has_own_iterator(loader: DataLoader[Any]) -> bool:
    """Whether a subclass has replaced the method with which torch makes an iterator."""
    name = "_get_iterator"
    return getattr(type(loader), name, None) is not getattr(DataLoader, name, None)


def reported_length(loader: DataLoader[Any]) -> int | None:
    """The length that an iterable dataset gave to `len(loader)`, if that was ever called."""
    return getattr(loader, "_IterableDataset_len_called", None)


def kept_iterator(loader: DataLoader[Any]) -> Any:
    """Persistent workers hang off `_iterator`, because Lightning clears it to stop them."""
    return getattr(loader, "_iterator", None)


def keep_iterator(loader: DataLoader[Any], iterator: Any) -> None:
    loader._iterator = iterator


def is_simple_subclass(tensor: torch.Tensor) -> bool:
    """Whether a tensor is fully described by its data, its type and its `__dict__`."""
    kind = type(tensor)
    return (
        kind.__reduce_ex__ is torch.Tensor.__reduce_ex__
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and kind.__getstate__ is torch.Tensor.__getstate__
        and not any(getattr(base, "__slots__", ()) for base in kind.__mro__)
    )


def parts_of(tensor: torch.Tensor) -> list[Any]:
    """The dense tensors that hold a tensor's memory. Empty for one that is dense itself."""
    if type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]  # the public ones need it coalesced
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.is_nested or tensor.is_quantized:
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return [whole.set_(tensor.untyped_storage())]
    return []


def process_reducers() -> Mapping[type, Callable[..., Any]]:
    """How multiprocessing pickles shared tensors, connections and their kin."""
    return ForkingPickler._extra_reducers  # type: ignore[attr-defined,no-any-return]


def forget_loaded_state(dataset: Any) -> None:
    """Hugging Face's datasets would go back to a loaded state in every later pass, too."""
    if getattr(dataset, "_starting_state_dict", None) is not None:
        dataset._starting_state_dict = None


class AccelerateHooks:
    """Overrides for Accelerate's wrappers, whose `state_dict()` is a copy that they refresh.

    They refresh it before each batch that they read. The dispatcher reads one for each process
    in a step, so only the first of those refreshes says what the caller has got.
    """

    _inside_step = False

    def adjust_state_dict_for_prefetch(self) -> None:
        """Accelerate's own looks for torchdata's keys."""

    def _fetch_batches(self, iterator: Any) -> Any:
        self._update_state_dict()
        self._inside_step = True
        try:
            return super()._fetch_batches(iterator)  # type: ignore[misc]
        finally:
            self._inside_step = False

    def _update_state_dict(self) -> None:
        if not self._inside_step:
            super()._update_state_dict()  # type: ignore[misc]


def checkpointed_by(accelerator: Any) -> tuple[list[Any], list[Any]]:
    """The loaders that it has prepared, and the objects registered for checkpointing."""
    return accelerator._dataloaders, accelerator._custom_objects


def is_dispatcher(wrapper: Any) -> bool:
    """Whether Accelerate's wrapper reads on one process for all."""
    return hasattr(wrapper, "slice_fn")


# The `__torch_function__` of a subclass that its results do not inherit.
gives_plain_tensors: Any = torch.nn.Parameter.__torch_function__
