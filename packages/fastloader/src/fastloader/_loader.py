"""The loader: torch's arguments and checks, with our iterators behind them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.utils.data
from torch.utils.data import (
    IterableDataset,
    IterDataPipe,
    MapDataPipe,
    RandomSampler,
    default_collate,
)

from fastloader._base import compat, paddle
from fastloader._base.options import (
    DEFAULTS,
    adopt,
    claim,
    is_claimed,
    is_default,
    is_subclass_attribute,
    option,
    store,
)
from fastloader._base.stats import LoaderStats, Meter
from fastloader._batches.fetch import Job
from fastloader._batches.gathering import is_gatherable
from fastloader._batches.staging import can_pin
from fastloader._iterators.base import LoaderIterator
from fastloader._iterators.local import LocalMapIterator, LocalStreamIterator
from fastloader._iterators.pooled import PooledIterator
from fastloader._iterators.settings import Settings
from fastloader._memory.buffers import SpareBuffers
from fastloader._position.drawing import is_mirrored
from fastloader._position.epoch_listener import Indices, tap, tell_epoch
from fastloader._position.order import Order
from fastloader._position.progress import Progress
from fastloader._position.sampler_state import load_sampler, save_sampler
from fastloader._position.samplers import world
from fastloader._position.state import from_state, to_state
from spec_core.checks import flag, integer

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """A drop-in for torch's `DataLoader` whose workers write batches into reused shared memory.

    By default the batches equal torch's bit for bit. Beyond torch's arguments:

    Args:
        use_shared_memory: if False, batches travel through a socket.
        use_buffer_reader: pin or move the next batch while the caller uses this one.
        seed: makes the order and each batch's random draws depend only on the seed, the epoch, the
            rank and the batch's number, whatever the number of workers.
        worker_type: "process", or "thread" for map-style datasets that release the GIL.
        device: where to deliver batches.
        places, return_list, feed_list: Paddle's forms of `device` and of named fields.
        vectorized: `dataset[indices]`, given an int64 tensor, returns the whole batch.
    """

    _fastloader_shuffles = False  # whether the sampler's generator was made from `seed`

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        use_shared_memory: bool = True,
        use_buffer_reader: bool = True,
        seed: int | None = None,
        worker_type: Literal["process", "thread"] = "process",
        device: torch.device | str | int | None = None,
        places: Any = None,
        return_list: bool = True,
        feed_list: Sequence[Any] | None = None,
        vectorized: bool = False,
    ) -> None:
        if (
            seed is not None
            and isinstance(sampler, list | tuple | range)
            and batch_size is not None
        ):
            sampler = Indices(sampler)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last and (batch_size is not None or batch_sampler is not None),
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers and num_workers != 0,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        store(
            self,
            {
                "use_shared_memory": flag(use_shared_memory, "use_shared_memory"),
                "use_buffer_reader": flag(use_buffer_reader, "use_buffer_reader"),
                "seed": None if seed is None else integer(seed, "seed", 0),
                "worker_type": worker_type,
                "device": device,
                "places": places,
                "return_list": flag(return_list, "return_list"),
                "feed_list": feed_list,
                "vectorized": flag(vectorized, "vectorized"),
            },
        )
        _check_options(self)
        if seed is not None and sampler is None and isinstance(self.sampler, RandomSampler):
            self.sampler.generator = torch.Generator().manual_seed(option(self, "seed") % 2**64)
            self._fastloader_shuffles = True
        # Long names, since a subclass that was written for torch's loader may use any short one.
        self._fastloader_meter = Meter()
        self._fastloader_spare = SpareBuffers()
        self._fastloader_progress = _new_progress(self)

    def __setattr__(self, attr: str, val: Any) -> None:
        if attr in DEFAULTS and "_fastloader_progress" in vars(self) and not is_claimed(self, attr):
            current = getattr(self, attr, DEFAULTS[attr])
            if is_default(attr, current) and is_subclass_attribute(self, attr):
                claim(self, attr)
                super().__setattr__(attr, val)
                if adopt(self, attr, _check_options) and attr in ("device", "places"):
                    _report_moving(self, attr)
                return
            if attr == "seed" and val != current:
                raise ValueError("seed attribute should not be set after DataLoader is initialized")
        super().__setattr__(attr, val)

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes)
        for name, value in slots.items():
            setattr(self, name, value)
        if "_fastloader_progress" not in attributes:  # pickled by 0.1.0
            for name in ("_meter", "_progress"):
                vars(self)[f"_fastloader{name}"] = vars(self).pop(name)
        if "_fastloader_spare" not in attributes:  # pickled before there was `vectorized`
            store(self, {"vectorized": False})
        self._fastloader_spare = SpareBuffers()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if _runs_on_torch(self):
            return super().__iter__()
        persistent = self.persistent_workers and self.num_workers > 0
        iterator = compat.kept_iterator(self) if persistent else None
        if iterator is None or iterator.closed:
            iterator = _new_iterator(self)
            compat.keep_iterator(self, iterator if persistent else None)
        iterator.restart(compat.reported_length(self))
        return iterator

    def __call__(self) -> Iterator[Any]:
        """The same as `iter(loader)`."""
        return iter(self)

    def set_epoch(self, epoch: int) -> None:
        """Numbers the next pass, and tells the samplers and every worker's dataset."""
        epoch = integer(epoch, "epoch", 0)
        _order(self).set_epoch(epoch)
        tell_epoch(self.dataset, epoch)
        self._fastloader_progress.request(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered. It loads with `weights_only=True`."""
        order, identity, progress = _order(self), _identity(self), self._fastloader_progress
        cursor, seeded, sampler = (
            progress.saved(identity["length"]),
            identity["seed"] is not None,
            None,
        )
        if not identity["iterable"]:
            if not seeded and cursor.draws.opening is None:
                cursor.draws.opening = order.snapshot()
            elif not seeded and cursor.draws.first is None and progress.current is not None:
                cursor.draws.first = order.snapshot()
            seeds = seeded and not self._fastloader_shuffles
            sampler = save_sampler(order, cursor, seeded=seeded, seeds=seeds)
        return to_state(cursor, identity, progress.epoch_was_set, sampler)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass start where `state` was saved."""
        cursor, epoch_was_set, sampler = from_state(
            state, _identity(self), max(1, self.num_workers)
        )
        if _runs_on_torch(self):
            warnings.warn(
                "a DataPipe, or a subclass with its own iterator, cannot resume: it starts from "
                "its beginning",
                stacklevel=2,
            )
        if sampler is not None:
            load_sampler(_order(self), cursor, sampler, seeded=option(self, "seed") is not None)
        self._fastloader_progress.load(cursor, epoch_was_set)

    def stats(self) -> LoaderStats:
        """How long the caller has waited for batches, and whether more workers would help."""
        return self._fastloader_meter.read(self.num_workers)


def _new_iterator(loader: DataLoader[Any]) -> LoaderIterator:
    device, names = _check_options(loader)
    prefetch_factor = 2 if loader.prefetch_factor is None else loader.prefetch_factor
    # torch raises AssertionError for these two.
    if loader.num_workers == 0 and loader.timeout != 0:
        raise AssertionError(f"timeout must be 0 with num_workers=0, got {loader.timeout}")
    if loader.num_workers > 0 and prefetch_factor <= 0:
        raise AssertionError(f"prefetch_factor must be greater than 0, got {prefetch_factor}")
    loader.check_worker_number_rationality()
    vectorized, batched = option(loader, "vectorized"), compat.is_batched(loader)
    whole = loader._fastloader_meter.whole = vectorized or (
        batched and loader.collate_fn is default_collate and is_gatherable(loader.dataset)
    )
    job = Job(
        dataset=loader.dataset,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        iterable=isinstance(loader.dataset, IterableDataset),
        batched=batched,
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        num_workers=loader.num_workers,
        seeded=option(loader, "seed") is not None,
        vectorized=vectorized,
        whole=whole,
        drawn_as_arrays=whole and is_mirrored(compat.index_sampler(loader)),
    )
    settings = Settings(
        job=job,
        order=_order(loader, arrays=job.drawn_as_arrays),
        seed=option(loader, "seed"),
        rank=world()[1],
        prefetch_factor=prefetch_factor,
        in_order=loader.in_order,
        persistent=loader.persistent_workers,
        timeout_s=loader.timeout,
        threads=option(loader, "worker_type") == "thread",
        context=loader.multiprocessing_context,
        shared_memory=option(loader, "use_shared_memory"),
        pin=can_pin(loader.pin_memory, loader.pin_memory_device),
        device=device,
        stage_ahead=option(loader, "use_buffer_reader"),
        names=names,
        as_dict=not option(loader, "return_list"),
        spare=loader._fastloader_spare,
    )
    local = LocalStreamIterator if job.iterable else LocalMapIterator
    return (PooledIterator if loader.num_workers else local)(
        settings, loader._fastloader_progress, loader._fastloader_meter
    )


def _check_options(loader: DataLoader[Any]) -> tuple[torch.device | None, list[str] | None]:
    device = paddle.device_of(option(loader, "device"), option(loader, "places"))
    names = paddle.names_of(option(loader, "feed_list"), option(loader, "return_list"))
    worker_type, seed = option(loader, "worker_type"), option(loader, "seed")
    threads = worker_type == "thread"
    if not threads and worker_type != "process":
        raise ValueError(f"worker_type must be 'process' or 'thread', got {worker_type!r}")
    if threads and isinstance(loader.dataset, IterableDataset):
        raise ValueError("worker_type='thread' needs a map-style dataset, got an IterableDataset")
    if threads and loader.multiprocessing_context is not None:
        raise ValueError("multiprocessing_context needs worker_type='process', got 'thread'")
    if seed is not None and loader.generator is not None:
        raise ValueError(f"give seed or generator, not both; got seed={seed} and a generator")
    vectorized = flag(option(loader, "vectorized"), "vectorized")
    if vectorized and isinstance(loader.dataset, IterableDataset):
        raise ValueError("vectorized=True needs a map-style dataset, got an IterableDataset")
    if vectorized and not compat.is_batched(loader):
        raise ValueError("vectorized=True needs a batch_size or a batch_sampler, got neither")
    ours = seed is not None or device or names or threads or vectorized
    if _is_datapipe(loader) and (ours or not option(loader, "use_shared_memory")):
        raise ValueError(
            "a DataPipe runs on torch's iterator, so it takes only torch's arguments; "
            "wrap it in a Dataset to use fastloader's"
        )
    return device, names


def _report_moving(loader: DataLoader[Any], name: str) -> None:
    device, _ = _check_options(loader)
    if device is not None and device.type != "cpu":
        warnings.warn(
            f"{type(loader).__name__} sets self.{name}, so fastloader moves its batches to "
            f"{device}. If that is meant, pass {name}= to DataLoader.__init__; if not, set the "
            "attribute before that call",
            stacklevel=3,
        )


def _new_progress(loader: DataLoader[Any]) -> Progress:
    if option(loader, "seed") is None:
        return Progress([], 0)
    parts = _order(loader).parts
    epochs = [epoch for part in parts if type(epoch := getattr(part, "epoch", None)) is int]
    samplers = [loader.sampler, parts[-1], *(p for p in parts if hasattr(p, "set_epoch"))]
    taps = [tap(sampler) for sampler in samplers]
    return Progress([each for each in taps if each], epochs[0] if epochs else 0)


def _order(loader: DataLoader[Any], *, arrays: bool = False) -> Order:
    return Order(compat.index_sampler(loader), loader.generator, arrays=arrays)


def _identity(loader: DataLoader[Any]) -> dict[str, Any]:
    iterable = isinstance(loader.dataset, IterableDataset)
    return {
        "seed": option(loader, "seed"),
        "iterable": iterable,
        "batch_size": loader.batch_size,
        "length": None if iterable else _order(loader).length(),
    }


def _is_datapipe(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterDataPipe | MapDataPipe)


def _runs_on_torch(loader: DataLoader[Any]) -> bool:
    if _is_datapipe(loader):
        return True
    if not compat.has_own_iterator(loader):
        return False
    given = [name for name in DEFAULTS if not is_default(name, option(loader, name))]
    if given:
        warnings.warn(
            f"{type(loader).__name__}'s own iterator is not used, because fastloader's is needed "
            f"for {', '.join(given)}",
            stacklevel=3,
        )
    return not given


def skip_ahead(loader: DataLoader[Any], batches: int) -> None:
    """Leaves the first batches out of the next pass over a map-style dataset, unloaded."""
    loader._fastloader_progress.to_skip = batches
