"""Where a loader stands: which epoch comes next, and how much of the present one was delivered."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from fastloader._batches.fetch import Mark, StreamFetcher
from fastloader._position.epoch_listener import Tap
from fastloader._position.order import Draws
from fastloader._position.trail import Trail, Unfinished


@dataclass
class Cursor:
    """A place in an epoch. It counts the batches that the caller got, not those fetched ahead."""

    epoch: int
    position: int = 0  # one past the highest batch number delivered
    missing: set[int] = field(default_factory=set)  # lower numbers still owed, if out of order
    finished: bool = False
    after_end: bool = False  # this is the start of an epoch because the one before was finished
    draws: Draws = field(default_factory=Draws)
    trail: Trail = field(default_factory=Trail)
    marks: list[Mark] = field(default_factory=list)  # for each copy of an iterable dataset
    turn: int = 0  # the copy that gives the next batch
    carries: bool = False  # the copies outlive the epoch, so their states belong to the next too
    stream: StreamFetcher | None = None  # read in this process, and asked for its mark when needed

    def deliver(self, number: int) -> None:
        if number == self.position:
            self.position += 1
        elif number > self.position:
            self.missing.update(range(self.position, number))
            self.position = number + 1
        else:
            self.missing.discard(number)

    def delivered(self) -> int:
        """How many batches were delivered before the first gap."""
        return min(self.missing, default=self.position)

    def owed(self, tasks: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Those of the epoch's numbered batches that are still to deliver."""
        position, missing = self.position, frozenset(self.missing)
        if not position:
            return tasks
        return filter(lambda task: task[0] >= position or task[0] in missing, tasks)

    def copy(self) -> "Cursor":
        marks = [self.stream.mark()] if self.stream else list(self.marks)
        return replace(
            self,
            missing=set(self.missing),
            draws=replace(self.draws),
            trail=self.trail.at(self.delivered()),
            marks=marks,
            stream=None,
        )

    def following(self) -> "Cursor":
        """The start of the next epoch, as a new process must see it."""
        marks = [mark.carried() for mark in self.copy().marks] if self.carries else []
        return Cursor(self.epoch + 1, after_end=True, marks=marks)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.copy())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"trail": Trail()} | state)  # 0.1.0 had none


class Progress:
    """Shared by a loader and its iterators."""

    stream_unread = False  # `StreamFetcher.unread`, for a dataset that is read in this process
    to_skip = 0  # the next pass over a map-style dataset starts at this batch, or later
    _left_at: int | None = (
        None  # where the caller left its last pass, if it did not ask past the end
    )

    def __init__(self, taps: list[Tap], first_epoch: int) -> None:
        self.current: Cursor | None = None  # of the epoch begun last
        self.epoch_was_set = False
        self._next_epoch = first_epoch
        self._loaded: Cursor | None = None
        self._requested: int | None = None
        self._taps = taps
        self._heard = [tap.calls for tap in taps]

    def request(self, epoch: int) -> None:
        self._listen()
        self._requested, self.epoch_was_set = epoch, True

    def has_request(self) -> bool:
        self._listen()
        return self._requested is not None or self.to_skip > 0

    def load(self, cursor: Cursor, epoch_was_set: bool) -> None:
        self._listen()
        self._loaded, self._requested, self.current = cursor, None, None
        self.epoch_was_set |= epoch_was_set

    def upcoming(self) -> Cursor:
        """Where a pass that began now would start."""
        cursor = self._unskipped()
        cursor.position = max(cursor.position, self.to_skip)
        return cursor

    def _unskipped(self) -> Cursor:
        self._listen()
        loaded, requested = self._loaded, self._requested
        if loaded and requested in (None, loaded.epoch):
            return loaded.copy()
        if loaded and loaded.after_end and requested == loaded.epoch - 1:
            return Cursor(requested, finished=True)  # a loop that takes up its saved epoch number
        trail = Trail(after_partial=self.current is not None and self.current.trail.partial)
        return Cursor(self._next_epoch if requested is None else requested, trail=trail)

    def begin(self) -> Cursor:
        cursor = self.upcoming()
        self._requested, self.to_skip = None, 0
        if not cursor.finished:
            if self.current and self.current.position:
                self._left_at = None if self.current.finished else self.current.position
            self._loaded, self.current, self._next_epoch = None, cursor, cursor.epoch + 1
        return cursor

    def saved(self, length: int | None) -> Cursor:
        """Where a new process should start. `length` is the exact number of batches, if known."""
        upcoming, current = self.upcoming(), self.current
        if self._loaded and upcoming.finished:
            return self._loaded.copy()
        if current is None:
            return upcoming
        if current.finished or (current.position == length and not current.missing):
            cursor = current.following() if upcoming.epoch == current.epoch + 1 else upcoming
            # A loop will ask for one more batch, unless it counts them, as Lightning's does.
            if length and not (current.finished or current.trail.ended or self._left_at == length):
                cursor.trail.unfinished = Unfinished(length, current.trail.recent)
            return cursor
        return current.copy() if self._requested in (None, current.epoch) else upcoming

    def _listen(self) -> None:
        for i, tap in enumerate(self._taps):
            if tap.calls != self._heard[i]:
                self._heard[i], self._requested = tap.calls, tap.epoch
