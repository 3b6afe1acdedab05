"""Choosing the way back into a stored pass over a sampler that has a state.

The state is loaded first, as torchdata would load it. If the batches that follow cast doubt on it,
the sampler is put back and run again, which counts only if it comes to the saved indices and state.
So a doubt that was unfounded costs time, and does not change the order.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any, TypeAlias

from fastloader._base.loans import Loan
from fastloader._base.plain_data import same
from fastloader._position import evidence, generators, passes
from fastloader._position.epoch_listener import unheard
from fastloader._position.order import Draws, Order
from fastloader._position.passes import Pass
from fastloader._position.progress import Cursor
from fastloader._position.reader import Reader, Trial, warn_of_sampler
from fastloader._position.trail import Anchor, Trail
from spec_core.global_generators import GlobalsKept, set_globals

Tasks: TypeAlias = Iterator[tuple[int, Any]]


def take_up(order: Order, cursor: Cursor, read: Callable[[Reader], Tasks], seeded: bool) -> Tasks:
    """The numbered batches of the cursor's pass, from its position or before."""
    saved = cursor.trail
    if order.is_pure() or not saved.loaded or (saved.opening is None and not saved.anchors):
        return read(order.reader(saved, cursor.delivered, seeded))
    ways = _Ways(order, cursor, read, seeded)
    if saved.anchors:
        return ways.from_anchor(saved.anchors[-1])
    if saved.generators is not None:
        return ways.run_again(None) or ways.take(saved)
    return ways.from_opening()


def finish_pass(order: Order, draws: Draws, trail: Trail, seeded: bool) -> None:
    """Moves a stored opening past the end of the pass before, as the saved run's loop did next.

    The code after a sampler's last `yield` may draw, or rewind it. To get there, a pass is read and
    dropped. The sampler is left as it was.
    """
    unfinished, trail.unfinished = trail.unfinished, None
    if unfinished is None:
        return
    source, kept = passes.source_of(order.sampler), _Kept(order, seeded)
    with Loan() if seeded else GlobalsKept(), unheard(order.parts), suppress(Exception):
        current = Pass(order.sampler)
        try:
            deque(islice(current.batches, unfinished.batches), 0)
            generators.set_states(order.parts, trail.generators or kept.generators)
            if draws.opening:
                order.restore(draws.opening, epochs=False)
            passes.load(source, trail.opening)
            if not list(islice(current.batches, 1)):
                trail.opening = trail.opening and passes.save(source)
                trail.generators = trail.generators and generators.get_states(order.parts)
                if draws.opening:
                    draws.opening = draws.opening._replace(generators=order.snapshot().generators)
        finally:
            current.close()
    kept.restore()


class _Kept:
    """The samplers as they are, to go back to."""

    def __init__(self, order: Order, seeded: bool) -> None:
        self.generators = generators.get_states(order.parts)
        self._order = order
        self._seeded = seeded
        self._snapshot = order.snapshot()
        self._attributes = [dict(getattr(part, "__dict__", {})) for part in order.parts]
        self._states: list[tuple[Any, Any]] = []
        for part in order.parts:
            with suppress(Exception):  # many samplers have no state before their first pass
                self._states.append((part, passes.save(part)))

    def restore(self) -> None:
        self._set_attributes()
        for part, state in self._states:
            if not passes.holds(part, state):  # something was changed in place
                with suppress(Exception):
                    passes.load(part, state)
                self._set_attributes()  # loading may have set a flag
        self._order.set_generators(self._snapshot.generators)
        if not self._seeded:  # then they were only borrowed
            set_globals(self._snapshot.globals)

    def _set_attributes(self) -> None:
        for part, attributes in zip(self._order.parts, self._attributes, strict=True):
            if isinstance(own := getattr(part, "__dict__", None), dict):
                own.update(attributes)
                for name in own.keys() - attributes.keys():
                    del own[name]
        generators.set_states(self._order.parts, self.generators)


class _Ways:
    """Each way that is taken undoes the one before."""

    def __init__(
        self, order: Order, cursor: Cursor, read: Callable[[Reader], Tasks], seeded: bool
    ) -> None:
        self._order = order
        self._cursor = cursor
        self._read = read
        self._seeded = seeded
        self._saved = cursor.trail
        self._draws = replace(cursor.draws)
        self._kept = _Kept(order, seeded)
        self._reader: Reader | None = None

    def from_anchor(self, anchor: Anchor) -> Tasks:
        saved, jump = self._saved, Trial()
        tasks = self._try(saved, jump)
        if tasks and _goes_on(anchor, jump) and not _has_gone_back(saved, anchor, jump):
            return tasks
        if tasks := self.run_again(anchor):
            return tasks
        late = Trial(late=True)
        if (tasks := self._try(saved, late)) and _goes_on(anchor, late):
            return tasks
        states = [anchor.states, *(each.states for each in jump.seen)]
        if any(map(same, states, states[1:])) or _has_rewound(saved, anchor, jump):
            return self.take(replace(saved, anchors=[]))  # the state does not hold the position
        if jump.seen and not _is_next(anchor, jump) and (self._seeded or not jump.drew_globals):
            warn_of_sampler(
                self._order.parts[-1],
                "gave another batch after fastloader loaded its state than it gave next in the "
                "saved run, so this epoch may repeat some samples and miss others.",
            )
        return self.take(saved)

    def run_again(self, goal: Anchor | None) -> Tasks | None:
        """From the stored opening, or else from the sampler as the caller made it."""
        saved = self._saved
        for opening in [None] if saved.opening is None else [saved.opening, None]:
            trial = Trial(goal)
            tasks = self._try(replace(saved, opening=opening, anchors=[]), trial)
            if tasks and (trial.reached or goal is None):
                return tasks
        return None

    def from_opening(self) -> Tasks:
        """For a pass that had not begun."""
        saved, trial = self._saved, Trial()
        tasks = self._try(saved, trial)
        if _may_be_leftover(saved, trial):
            self._undo()
            saved, trial = replace(saved), Trial()
            self._finish(saved)
            tasks = self._try(saved, trial)
        if trial.restarted and not trial.seen:  # it is spent, and its owner rewinds it
            return self.take(replace(saved, opening=None))
        return tasks or self.take(saved)

    def take(self, trail: Trail, trial: Trial | None = None) -> Tasks:
        self._undo()
        cursor = self._cursor
        vars(cursor.draws).update(vars(self._draws))
        cursor.trail = replace(trail, anchors=list(trail.anchors))
        self._reader = self._order.reader(cursor.trail, cursor.delivered, self._seeded)
        self._reader.trial = trial
        return self._read(self._reader)

    def _try(self, trail: Trail, trial: Trial) -> Tasks | None:
        try:
            tasks = self.take(trail, trial)
            for _ in range(trial.goal.drawn if trial.goal else 0):
                if trial.failed or next(tasks, None) is None:
                    return None
        except Exception:  # if no other way works, the last one raises it again
            return None
        finally:
            if self._reader:
                self._reader.trial = None
        return None if trial.failed else tasks

    def _finish(self, trail: Trail) -> None:
        parts = self._order.parts
        chosen = generators.moved_from(parts, trail.as_loaded or {})
        trail.generators = generators.get_states(parts)
        finish_pass(self._order, self._draws, trail, self._seeded)
        moved = {key: state for key, state in trail.generators.items() if key not in chosen}
        generators.set_states(parts, moved)
        trail.generators, trail.as_loaded = None, (trail.as_loaded or {}) | moved
        self._kept = _Kept(self._order, self._seeded)

    def _undo(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None
            self._kept.restore()


def _goes_on(anchor: Anchor, trial: Trial) -> bool:
    """Whether the states after the anchor's behave as those that hold a position do."""
    states = [anchor.states, *(each.states for each in trial.seen)]
    if not _is_next(anchor, trial) or any(map(_stands_still, states, states[1:])):
        return False
    if not trial.seen:
        states.append(trial.last_states)
    chances = [evidence.split(state)[1] for state in states]
    drew = [not same(*pair) for pair in pairwise(chances)]
    return drew not in ([True], [True, False])  # it shuffled anew, from a generator that had moved


def _may_be_leftover(saved: Trail, trial: Trial) -> bool:
    """Whether the opening may have given the rest of the pass before, and not a new one."""
    if saved.unfinished is None or trial.restarted or not trial.seen:
        return False
    (keys, _, states), *more = trial.seen
    return (
        not more
        or evidence.repeats(saved.unfinished.recent, keys)
        or _stands_still(saved.opening, states and states[0])
    )


def _is_next(anchor: Anchor, trial: Trial) -> bool:
    return anchor.following in (None, *(each.digest for each in trial.seen[:1]))


def _stands_still(before: Any, after: Any) -> bool:
    return same(evidence.split(before)[0], evidence.split(after)[0])


def _has_gone_back(saved: Trail, anchor: Anchor, trial: Trial) -> bool:
    repeats = any(evidence.repeats(anchor.recent, each.keys) for each in trial.seen[:1])
    return repeats or _has_rewound(saved, anchor, trial)


def _has_rewound(saved: Trail, anchor: Anchor, trial: Trial) -> bool:
    first = trial.seen[0].digest if trial.seen else None
    return first is not None and first == saved.digest != anchor.following
