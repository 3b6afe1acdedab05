"""Reading one pass over a sampler, from its start or from an anchor, and writing its trail."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, Self

from fastloader._base.iteration import owned
from fastloader._base.plain_data import same, weight
from fastloader._position import evidence, generators, passes
from fastloader._position.evidence import Keys
from fastloader._position.passes import Pass
from fastloader._position.trail import Anchor, Trail
from spec_core.global_generators import get_globals

_WEIGHT_PER_BATCH = 4096  # a heavier state is not copied after every batch
_SIGHTINGS = 2  # the first batch may also shuffle; the second shows what any batch changes


class Sighting(NamedTuple):
    keys: Keys
    digest: int | None
    states: list[Any] | None  # after the batch


class Trial:
    """What a reader notes, in place of warning, while its way back may still be given up."""

    def __init__(self, goal: Anchor | None = None, *, late: bool = False) -> None:
        self.goal = goal  # for a sampler that is run again
        self.late = late  # the anchor's state counts an index only when the next is asked for
        self.reached = False  # the sampler came to the goal's indices and states
        self.failed = False
        self.drew_globals = False  # the batches after the anchor depend on the caller's draws
        self.restarted = False  # the opening gave an empty pass
        self.seen: list[Sighting] = []  # the first batches
        self.last_states: list[Any] | None = None  # if the pass has ended


class Reader:
    """The numbered batches of one pass."""

    _batches: Iterator[Any]

    def __init__(
        self,
        sampler: Iterable[Any],
        parts: list[Any],
        trail: Trail,
        delivered: Callable[[], int],
        *,
        pure: bool,
        draw: Callable[[Any], Iterator[Any]],
    ) -> None:
        """A `pure` sampler is torch's own. It needs no following, and `draw` opens it."""
        self.drawn = 0
        self.trial: Trial | None = None
        self.trail = trail
        self._sampler = sampler
        self._parts = parts
        self._pure = pure
        self._open_pure = draw
        self._delivered = delivered
        self._head: deque[tuple[int, Any]] = deque()
        self._anchor_at: float = 1
        self._length: int | None = None
        self._pass: Pass | None = None
        self._jumped_from: Anchor | None = None
        self._replaying = trail.loaded and trail.generators is not None

    @property
    def next_number(self) -> int:
        return self.drawn - len(self._head)

    @property
    def anchored(self) -> bool:
        return not self._pure and bool(self.trail.anchors)

    def open(self) -> None:
        """Calls `iter` on the sampler."""
        if self._pure:
            self._batches = self._open_pure(self._sampler)
            return
        if self._replaying:
            generators.set_states(self._parts, self.trail.generators or {})
        else:
            self.trail.note_opening(self._sampler, self._parts)
        self._take_up(Pass(self._sampler), 0, [])

    def close(self) -> None:
        """Lets go of the sampler's iterator, whose clean-up may change the sampler."""
        self._batches = iter(())
        if self._pass:
            self._pass.close()

    def start(self, begin: Callable[[], None]) -> None:
        """Starts at the first batch. `begin` prepares the generators and calls `open`."""
        unfinished, self.trail.unfinished = self.trail.unfinished, None
        if self._pure or not self.trail.loaded or not self._load_opening():
            begin()
            return
        before = generators.get_states(self._parts)
        begin()
        if not self._read_ahead():  # the state was that of a finished pass
            if self.trial:
                self.trial.restarted = True
            generators.set_states(self._parts, before)
            begin()
            if self.trial:
                self._read_ahead()
        elif unfinished:  # what is left of that pass would end at once
            self._read_ahead()

    def jump(self, between: Callable[[], None] = lambda: None) -> None:
        """Starts at the anchor. `between` follows `iter`."""
        trail = self.trail
        anchor = self._jumped_from = trail.anchors[-1]
        generators.set_states(self._parts, trail.generators or {})
        current = Pass(self._sampler, anchor.states)
        self._take_up(current, anchor.drawn, anchor.recent)
        between()
        unsettled = trail.generators
        if current.opens_often and not evidence.split(anchor.states)[1]:
            unsettled = generators.get_states(self._parts)  # `iter` drew less than it did then
        if self.trial and self.trial.late:
            again = evidence.keys_of(current.skip())
            last = (anchor.recent or [])[-len(again) :] if again else None
            self.trial.failed |= again != last or not same(current.states(), anchor.states)
        before = get_globals()
        for _ in range(_SIGHTINGS):
            self._read_ahead()
        if self.trial:
            self.trial.drew_globals = not same(before, get_globals())
        # A sampler that stored its order has not drawn it again, as the next epoch expects.
        generators.set_states(self._parts, trail.settled or {}, only_from=unsettled)

    def drop_anchors(self) -> None:
        """From now on, this pass can be resumed only by running it again."""
        self.trail.anchors.clear()
        self._anchor_at = math.inf

    def tasks(self) -> Iterator[tuple[int, Any]]:
        """The rest of the pass, for a caller who needs no `drawn`."""
        if self._pure and not self._head:
            return chain(enumerate(self._batches, self.drawn), _note_end(self.trail))
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, Any]:
        return self._head.popleft() if self._head else self._draw()

    def read_first(self) -> None:
        if not self._head:
            self._read_ahead()

    def _take_up(self, current: Pass, drawn: int, recent: Keys) -> None:
        self._pass, self._batches, self.drawn = current, current.batches, drawn
        self.trail.recent, self.trail.ended = recent, False
        self._head.clear()

    def _load_opening(self) -> bool:
        trail, source = self.trail, passes.source_of(self._sampler)
        if trail.opening is None or passes.holds(source, trail.opening):
            return False
        # The caller's `set_epoch` may have seeded them since the state was loaded.
        chosen = generators.moved_from(self._parts, trail.as_loaded or {})
        passes.load(source, trail.opening)
        generators.set_states(self._parts, chosen)
        return True

    def _read_ahead(self) -> bool:
        try:
            number, index = self._draw()
        except StopIteration:
            return False
        self._head.append((number, owned(index)))
        return True

    def _draw(self) -> tuple[int, Any]:
        number = self.drawn
        try:
            index = next(self._batches)
        except StopIteration:
            self._batches = iter(())  # some iterators would start again
            self._end()
            raise
        self.drawn += 1
        if not self._pure:
            content = index
            if isinstance(index, Iterator):  # it may read from the sampler, which is to move on
                index = iter(content := list(index))
            self._note(number, content)
        return number, index

    def _end(self) -> None:
        trail, anchor = self.trail, self._jumped_from
        first_time, trail.partial, trail.ended = not trail.ended, False, True
        if self.trial:
            self.trial.last_states = self._states()
        if first_time and anchor and anchor.following is None and self.drawn < self._len():
            self._complain(
                f"gave only {self.drawn} of its {self._len()} batches after fastloader loaded its "
                "state, so this epoch may miss samples."
            )

    def _note(self, number: int, index: Any) -> None:
        trail, trial = self.trail, self.trial
        if number == 0:
            self._note_first(index)
        trail.partial = self.drawn != self._len()
        if self._jumped_from and number == self._len():
            self._complain(
                f"gave more than its {number} batches after fastloader loaded its state, so this "
                "epoch repeats samples."
            )
        if self._anchor_at == math.inf and not trial:
            trail.recent = None
            return
        keys = evidence.keys_of(index)
        trail.recent = evidence.remember(trail.recent, keys)
        if trail.anchors and trail.anchors[-1].drawn == number:
            trail.anchors[-1] = trail.anchors[-1]._replace(following=evidence.digest(index))
        if trial and len(trial.seen) < _SIGHTINGS:
            trial.seen.append(Sighting(keys, evidence.digest(index), self._states()))
        if trial and (goal := trial.goal) and goal.drawn == self.drawn:
            trial.reached = goal.recent in (None, trail.recent) and same(
                self._states(), goal.states
            )
        if self.drawn >= self._anchor_at:
            self._anchor()

    def _note_first(self, index: Any) -> None:
        trail = self.trail
        expected, trail.digest = trail.digest, evidence.digest(index)
        trail.settled = generators.get_states(self._parts)
        if expected not in (None, trail.digest):
            self._complain(
                "was run again to resume, and gave another order than the saved run's, so this "
                "epoch may repeat some samples and miss others."
            )

    def _anchor(self) -> None:
        states = self._states()
        if states is None:
            self._anchor_at = math.inf
            return
        anchors, delivered = self.trail.anchors, self._delivered()
        anchors.append(Anchor(self.drawn, states, self.trail.recent))
        while len(anchors) > 1 and anchors[1].drawn <= delivered:
            del anchors[0]
        self._anchor_at = self.drawn + 1 + weight(states) // _WEIGHT_PER_BATCH

    def _states(self) -> list[Any] | None:
        return self._pass.states() if self._pass else None

    def _len(self) -> int:
        """-1 if the sampler has no length."""
        if self._length is None:
            try:
                self._length = len(self._sampler)  # type: ignore[arg-type]
            except Exception:
                self._length = -1
        return self._length

    def _complain(self, problem: str) -> None:
        if self.trial:
            self.trial.failed = True
        else:
            warn_of_sampler(self._parts[-1], problem)


def warn_of_sampler(sampler: Any, problem: str) -> None:
    warnings.warn(
        f"the sampler ({type(sampler).__name__}) {problem} Give it state_dict and load_state_dict "
        "that hold its order and the position after the last index that it gave, or draw its order "
        "from a generator that it keeps as an attribute.",
        RuntimeWarning,
        stacklevel=1,
    )


def _note_end(trail: Trail) -> Iterator[Any]:
    trail.ended = True
    yield from ()
