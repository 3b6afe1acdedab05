"""The indices of an epoch: drawn as torch draws them, drawn again on resuming, or from a seed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from fastloader._base import seeds
from fastloader._base.iteration import owned
from fastloader._base.loans import Loan
from fastloader._base.plain_data import same
from fastloader._position import drawing, known_samplers
from fastloader._position.epoch_listener import tell_epoch, unheard
from fastloader._position.reader import Reader
from fastloader._position.trail import Trail
from spec_core.global_generators import GlobalsKept, get_globals, set_globals

_CHUNK = 64  # batches drawn per reseeding; saved runs rely on it


class Snapshot(NamedTuple):
    """Everything that a sampler is known to draw from."""

    globals: tuple[Any, ...]
    generators: list[torch.Tensor]
    epochs: list[int | None]


@dataclass
class Draws:
    """What it takes to repeat the order of an epoch that has no seed."""

    opening: Snapshot | None = None  # before iter(sampler)
    first: Snapshot | None = None  # before its first index
    base_seed: int | None = None


class Order:
    """A loader's sampler, with the samplers and generators inside it."""

    def __init__(
        self, sampler: Iterable[Any], generator: torch.Generator | None, *, arrays: bool = False
    ) -> None:
        """With `arrays`, a batch of indices may come as one."""
        self.sampler = sampler
        self._arrays = arrays
        self.parts = _parts_of(sampler)
        self._generator = generator
        found = [generator, *(getattr(part, "generator", None) for part in self.parts)]
        self._generators = list(
            {id(g): g for g in found if isinstance(g, torch.Generator)}.values()
        )

    def length(self) -> int | None:
        try:
            return len(self.sampler)  # type: ignore[arg-type]
        except Exception:
            return None

    def fingerprint(self) -> list[Any] | None:
        """Equal for equal seeded orders. None for samplers that must not be read ahead of time."""
        if not self.is_pure():
            return None
        settings = known_samplers.settings_of(self.parts)
        return settings and [*settings, self.initial_seeds()]

    def is_pure(self) -> bool:
        """Whether all the samplers are ones whose workings we know."""
        return known_samplers.are_known(self.parts)

    def reader(self, trail: Trail, delivered: Callable[[], int], seeded: bool) -> Reader:
        draw = partial(drawing.batches_of, arrays=self._arrays, seeded=seeded)
        return Reader(self.sampler, self.parts, trail, delivered, pure=self.is_pure(), draw=draw)

    def seeded(self, seed: int, epoch: int, reader: Reader) -> Iterator[tuple[int, Any]]:
        """An order that depends on the seed and the epoch, and leaves every generator as it was."""
        items = self._chunks(seeds.derive(seed, epoch, "order"), epoch, reader)
        if reader.trial:  # it is judged by its first batches
            items = chain(list(islice(items, 1)), items)
        return map(_raise_errors, items)

    def _chunks(self, base: int, epoch: int, reader: Reader) -> Iterator[Any]:
        """Numbered batches, and in its turn any error of the sampler's."""
        pure, started, ended = self.is_pure(), False, False
        own = None if drawing.is_mirrored(self.sampler) else owned  # ours are never reused

        def reseed() -> None:
            chunk_seed = seeds.nth_seed(base, reader.next_number // _CHUNK if started else 0)
            if not pure:
                seeds.reseed(chunk_seed)
            for generator, initial in zip(self._generators, initials, strict=True):
                generator.manual_seed(seeds.derive(chunk_seed, initial))

        def begin() -> None:
            reseed()
            self.set_epoch(epoch)
            reader.open()

        while not ended:
            chunk: list[Any] = []
            with ExitStack() as stack:
                stack.enter_context(unheard(self.parts))  # some set their own next epoch
                if not pure:
                    stack.enter_context(Loan())
                elif not started:
                    stack.enter_context(
                        known_samplers.lent_generator(self.parts, seeds.nth_seed(base, 0))
                    )
                initials = self.initial_seeds()
                for generator in self._generators:
                    stack.callback(generator.set_state, generator.get_state())
                reseed()
                if not started:
                    if reader.anchored:
                        self.set_epoch(epoch)
                        reader.jump()
                    else:
                        reader.start(begin)
                    reader.read_first()
                    started = True
                before = self.snapshot() if reader.anchored else None
                ended = _read_chunk(reader, chunk, own)
                if before and not same(before[:2], self.snapshot()[:2]):
                    reader.drop_anchors()  # draws from the middle of a chunk cannot be seeded
            yield from chunk

    def initial_seeds(self) -> list[int]:
        """A seeded order depends on these too."""
        return [generator.initial_seed() for generator in self._generators]

    def adopt_seeds(self, initials: list[int]) -> None:
        if len(initials) == len(self._generators):
            for generator, initial in zip(self._generators, initials, strict=True):
                if generator.initial_seed() != initial:
                    generator.manual_seed(initial)

    def set_epoch(self, epoch: int) -> None:
        """Tells the samplers, without that counting as a user's request."""
        with unheard(self.parts):
            for part in self.parts:
                tell_epoch(part, epoch)

    def drawn(
        self, draws: Draws, reader: Reader, *, base_seed: bool, twice: bool
    ) -> Iterator[tuple[int, Any]]:
        """The order that torch would draw now, or else the one that `draws` recorded."""
        opening, first = draws.opening, draws.first
        if opening is None:
            self._draw(draws, reader, base_seed, twice)
            return chain(self._note_first(draws), reader.tasks())
        if first is not None:
            with GlobalsKept():
                self._take_up(opening, first, reader)
            return reader.tasks()
        # Until the epoch has begun, the samplers' epochs are the caller's to set.
        now, trail = self.epochs(), reader.trail
        chosen = [a if a != b else None for a, b in zip(now, trail.epochs or now, strict=True)]
        # A caller who restored its generators too expects to see these draws made.
        visible = torch.equal(opening.globals[2], torch.get_rng_state())
        start = opening._replace(epochs=chosen)
        if visible:
            start = start._replace(globals=get_globals())

        def begin() -> None:
            self.restore(start)
            self._draw(draws, reader, base_seed, twice)
            draws.first = self.snapshot()

        if visible:
            reader.start(begin)
            if reader.drawn:
                return reader.tasks()
            draws.first = None
            return chain(self._note_first(draws), reader.tasks())
        with GlobalsKept():
            reader.start(begin)
            reader.read_first()
        return reader.tasks()

    def _take_up(self, opening: Snapshot, first: Snapshot, reader: Reader) -> None:
        def between() -> None:  # a generator that the sampler's state has set stays so
            set_globals(first.globals)
            states = zip(self._generators, opening.generators, first.generators, strict=False)
            for generator, before, after in states:
                if torch.equal(generator.get_state(), before):
                    generator.set_state(after)

        def begin() -> None:
            self.restore(opening)
            reader.open()
            self.restore(first, epochs=False)

        if reader.anchored:
            self.restore(opening)
            reader.jump(between)
        else:
            reader.start(begin)
            reader.read_first()

    def draw_base_seed(self) -> int:
        return seeds.draw_base_seed(self._generator)

    def epochs(self) -> list[int | None]:
        epochs = [getattr(part, "epoch", None) for part in self.parts]
        return [epoch if type(epoch) is int else None for epoch in epochs]

    def snapshot(self) -> Snapshot:
        states = [generator.get_state() for generator in self._generators]
        return Snapshot(get_globals(), states, self.epochs())

    def restore(self, snapshot: Snapshot, *, epochs: bool = True) -> None:
        set_globals(snapshot.globals)
        self.set_generators(snapshot.generators)
        if epochs and len(snapshot.epochs) == len(self.parts):
            for part, epoch in zip(self.parts, snapshot.epochs, strict=True):
                if epoch is not None:
                    tell_epoch(part, epoch)

    def set_generators(self, states: list[torch.Tensor]) -> None:
        if len(states) == len(self._generators):
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)

    @contextmanager
    def rewound(self, snapshot: Snapshot) -> Iterator[None]:
        """Goes back to `snapshot`, and then gives the caller its own global generators again."""
        with GlobalsKept():
            self.restore(snapshot)
            yield

    def _draw(self, draws: Draws, reader: Reader, base_seed: bool, twice: bool) -> None:
        draws.opening = self.snapshot()
        reader.open()
        if base_seed:
            draws.base_seed = self.draw_base_seed()
        if twice:  # as torch does when it starts workers
            draws.opening = self.snapshot()
            reader.open()

    def _note_first(self, draws: Draws) -> Iterator[Any]:
        # torch's samplers leave Python's and NumPy's generators alone, which are slow to copy.
        if draws.opening and self._arrays:
            states = [generator.get_state() for generator in self._generators]
            shared = (*draws.opening.globals[:2], torch.get_rng_state())
            draws.first = Snapshot(shared, states, self.epochs())
        else:
            draws.first = self.snapshot()
        yield from ()


def _read_chunk(reader: Reader, chunk: list[Any], own: Callable[[Any], Any] | None) -> bool:
    """Reads up to the next reseeding, or to an error. True at the end of the pass."""
    size = _CHUNK - reader.next_number % _CHUNK
    try:
        for number, index in islice(reader, size):
            chunk.append((number, own(index) if own else index))
    except Exception as error:
        chunk.append(error)
        return False
    return len(chunk) < size


def _raise_errors(item: Any) -> Any:
    if isinstance(item, Exception):
        raise item
    return item


def _parts_of(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, outermost first."""
    parts = [sampler]
    for part in parts:
        for name in ("batch_sampler", "sampler"):
            inner = getattr(part, name, None)
            iterable = isinstance(inner, Iterable) or hasattr(type(inner), "__getitem__")
            if iterable and not any(inner is known for known in parts):
                parts.append(inner)
    return parts
