"""Keeping our loader under Hugging Face Accelerate, whose `prepare` swaps in a stock one."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from fastloader._base import compat
from fastloader._base.options import DEFAULTS, is_default, option
from fastloader._loader import DataLoader, skip_ahead
from fastloader._position.samplers import world
from spec_core.checks import flag, integer

# Accelerate chooses these. Every other argument of the loader is carried over.
_THEIRS = {"dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "generator"}
_UNFELT = {"use_shared_memory", "use_buffer_reader", "worker_type"}  # batches do not show these


def prepare(accelerator: Any, loader: DataLoader[Any]) -> Any:
    """`accelerator.prepare(loader)`, with fastloader and its options still doing the loading."""
    if not isinstance(loader, DataLoader):
        raise TypeError(f"loader must be a fastloader.DataLoader, got {type(loader).__name__}")
    prepared = accelerator.prepare(loader)
    stock = vars(prepared).get("base_dataloader")
    if stock is None:
        raise TypeError(
            f"accelerator.prepare must return a wrapper with a base_dataloader, "
            f"got {type(prepared).__name__}"
        )
    if isinstance(prepared, _Prepared):
        return prepared
    options = {
        name: option(loader, name) if name in DEFAULTS else getattr(loader, name)
        for name in signature(DataLoader).parameters.keys() - _THEIRS
    }
    config = getattr(accelerator, "dataloader_config", None)
    if options["seed"] is not None and getattr(config, "data_seed", None) is None:
        _seed_their_sampler(stock, loader.sampler, options["seed"])
    if stock.batch_size is None and stock.batch_sampler is not None:
        options["batch_sampler"] = stock.batch_sampler
    else:
        options |= {"batch_size": stock.batch_size, "drop_last": stock.drop_last}
        if not isinstance(stock.dataset, IterableDataset):
            options["sampler"] = stock.sampler
    ours: DataLoader[Any] = DataLoader(stock.dataset, generator=stock.generator, **options)
    prepared.base_dataloader, prepared.dl_state_dict = ours, ours.state_dict()
    # In place, since the accelerator holds it. Its class hides `__class__` behind a property.
    wrapper: type = type(prepared)
    vars(object)["__class__"].__set__(prepared, _with_overrides(wrapper))
    prepared.whole, prepared.place = None, _Place(prepared.dl_state_dict["epoch"])
    skip = getattr(accelerator, "skip_first_batches", None)
    if skip is not None and not isinstance(skip, _Skipper):
        accelerator.skip_first_batches = _Skipper(skip)
        if accelerator.num_processes > 1:
            states = _OwnStates(accelerator)
            accelerator.register_save_state_pre_hook(states.save)
            accelerator.register_load_state_pre_hook(states.load)
    return prepared


def _seed_their_sampler(holder: Any, own: Any, seed: int) -> None:
    """With `use_seedable_sampler`, Accelerate shuffles by a sampler that follows torch's seed."""
    if type(holder).__name__ == "SeedableRandomSampler" and holder is not own:
        holder.initial_seed = seed % 2**63  # it adds the epoch
    for name in ("batch_sampler", "sampler"):
        if (inner := getattr(holder, name, None)) is not None:
            _seed_their_sampler(inner, own, seed)


class _Place(NamedTuple):
    """Where the wrapper stands. When it dispatches, only the first process's loader knows."""

    epoch: int
    steps: int = 0  # batches that it has given in that epoch
    after_end: bool = False  # its last batch ended the epoch before


class _Prepared(compat.AccelerateHooks):
    """Goes in front of the class of Accelerate's wrapper."""

    base_dataloader: DataLoader[Any]
    dl_state_dict: dict[str, Any]  # the wrapper reads a batch ahead, so it keeps this copy
    iteration: int  # it numbers the epochs itself
    place: _Place
    whole: "_Prepared | None"  # what `skip_first_batches` made this one from
    skipped = 0  # batches left out of every pass
    resuming = False  # a state was loaded, and no pass has begun since
    begun: int | None = None  # the epoch of the latest pass, until one is set or loaded
    has_own_state = False  # and it was this process's, so another's is not wanted

    def state_dict(self) -> dict[str, Any]:
        state = self.dl_state_dict
        if self.place.after_end and not self.resuming:
            # The next order follows from the generators as they are now, after the caller's step.
            now = self.base_dataloader.state_dict()
            state = now if now["epoch"] == state["epoch"] else state
        return state | {"prepared": [world()[1], *self.place]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        rank, place = _parse(state)
        if self.has_own_state and rank != world()[1]:
            return
        self.base_dataloader.load_state_dict(state)
        self.place = place or _Place(
            state["epoch"], 0, state["after_end"] and not state["position"]
        )
        self.iteration, self.dl_state_dict = self.place.epoch, self.base_dataloader.state_dict()
        self.resuming, self._whole().begun = True, None

    def set_epoch(self, epoch: int) -> None:
        self._whole().begun = None
        super().set_epoch(epoch)  # type: ignore[misc]

    def __iter__(self) -> Iterator[Any]:
        whole = self._whole()
        if whole.begun == self.iteration:  # that pass was left before its end
            whole.iteration = self.iteration = self.iteration + 1
        epoch = self.iteration
        loaded = whole.place if whole.resuming else None
        if loaded and loaded.after_end and loaded.epoch == epoch + 1:
            # A loop takes up its saved epoch number. The dispatcher would refuse an empty pass.
            whole.iteration = self.iteration = epoch + 1
            return
        whole.resuming = whole.has_own_state = False
        steps = loaded.steps if loaded and loaded.epoch == epoch else 0
        if isinstance(self.base_dataloader.dataset, IterableDataset) or compat.is_dispatcher(self):
            self.skip_batches = max(0, self.skipped - steps)  # they are read and dropped
        else:
            skip_ahead(self.base_dataloader, self.skipped)
        steps = max(steps, self.skipped)
        for batch in super().__iter__():  # type: ignore[misc]
            steps += 1
            last = self.end_of_dataloader  # type: ignore[attr-defined]
            whole.place = self.place = _Place(epoch + 1, 0, True) if last else _Place(epoch, steps)
            whole.dl_state_dict, whole.begun = self.dl_state_dict, epoch
            yield batch
        whole.iteration = self.iteration = max(self.iteration, epoch + 1)

    def _whole(self) -> "_Prepared":
        return self if self.whole is None else self.whole

    def __len__(self) -> int:
        return max(0, int(super().__len__()) - self.skipped)  # type: ignore[misc]

    @property
    def pin_memory_device(self) -> str:
        """Deprecated, and read only to build a stock loader from this one's settings."""
        loader = self.base_dataloader
        lost = [n for n in DEFAULTS if n not in _UNFELT and not is_default(n, option(loader, n))]
        if lost:
            warnings.warn(
                "a loader from fastloader.prepare is being rebuilt as torch's, as by "
                f"accelerate.skip_first_batches, and loses {', '.join(lost)}, so its batches will "
                "differ. Use accelerator.skip_first_batches, or load_state_dict.",
                RuntimeWarning,
                stacklevel=2,
            )
        return loader.pin_memory_device


def _parse(state: Any) -> tuple[int | None, _Place | None]:
    """The rank and the place, which a plain loader's state lacks."""
    stored = state.get("prepared") if isinstance(state, Mapping) else None
    if stored is None:
        return None, None
    try:
        *numbers, after_end = stored
        rank, epoch, steps = (integer(number, "prepared", 0) for number in numbers)
        return rank, _Place(epoch, steps, flag(after_end, "prepared"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"state is damaged: {error!r}") from error


@cache
def _with_overrides(wrapper: type) -> type:
    return type(wrapper.__name__, (_Prepared, wrapper), {"__module__": __name__})


class _Skipper:
    """Stands in for one accelerator's `skip_first_batches`, which builds a stock loader."""

    def __init__(self, theirs: Callable[..., Any]) -> None:
        self._theirs = theirs

    def __call__(self, dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(dataloader, _Prepared):
            return self._theirs(dataloader, num_batches=num_batches)
        count = integer(num_batches, "num_batches", 0)
        rest: Any = object.__new__(type(dataloader))
        vars(rest).update(vars(dataloader))
        rest.whole, rest.skipped = dataloader._whole(), dataloader.skipped + count
        return rest


class _OwnStates:
    """Gives each process its own state in `save_state`, where Accelerate keeps one for all.

    It serves the loaders that Accelerate saves: those registered for checkpointing, or all of them
    with `use_stateful_dataloader`.
    """

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def save(self, _models: Any, _weights: Any, folder: str) -> None:
        for loader, path in self._files(folder):
            torch.save(loader.state_dict(), path)
            # Otherwise all the processes would write Accelerate's one file at once.
            loader.use_stateful_dataloader &= self._accelerator.is_main_process

    def load(self, _models: Any, folder: str) -> None:
        for loader, path in self._files(folder):
            loader.use_stateful_dataloader = self._accelerator.use_stateful_dataloader
            loader.has_own_state = False
            if path.exists():
                loader.load_state_dict(torch.load(path, weights_only=True))
                loader.has_own_state = True

    def _files(self, folder: str) -> Iterator[tuple[Any, Path]]:
        accelerator = self._accelerator
        loaders, registered = compat.checkpointed_by(accelerator)
        for number, loader in enumerate(loaders):
            saved = accelerator.use_stateful_dataloader or any(loader is r for r in registered)
            if saved and isinstance(loader, _Prepared):
                yield loader, Path(folder, f"fastloader_{number}_{accelerator.process_index}.bin")
