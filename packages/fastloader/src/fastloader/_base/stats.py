"""How long training waited for batches, and what to do about it."""

import os
from dataclasses import dataclass

_NEGLIGIBLE_WAIT = 0.05
_BUSY = 0.6
_HANDOVER_S = 1e-4  # about what it costs the caller to get any batch from a worker
_WHOLE_S = 1e-3  # a batch that is read whole uses torch's threads, of which a worker has one


@dataclass(frozen=True)
class LoaderStats:
    """Totals over a loader's life. Time between epochs is not counted."""

    batches: int
    wait_s: float
    elapsed_s: float
    wait_fraction: float
    worker_utilization: float
    restarts: int
    more_workers_would_help: bool
    advice: str

    def __str__(self) -> str:
        return (
            f"{self.batches} batches; waited {self.wait_s:.2f} s of {self.elapsed_s:.2f} s "
            f"({self.wait_fraction:.0%}). {self.advice}"
        )


@dataclass
class Meter:
    """The counters that iterators and pools add to."""

    batches: int = 0
    wait_s: float = 0.0  # inside iter() and next()
    away_s: float = 0.0  # between those calls
    busy_s: float = 0.0  # summed over the workers
    restarts: int = 0
    fetch_s: float = 0.0  # the part of `busy_s` that the caller would spend with no workers
    whole: bool = False  # batches are gathered or vectorized

    def read(self, num_workers: int) -> LoaderStats:
        elapsed_s = self.wait_s + self.away_s
        waiting = self.wait_s / elapsed_s if elapsed_s else 0.0
        capacity_s = elapsed_s * num_workers
        utilization = min(1.0, self.busy_s / capacity_s) if capacity_s else 0.0
        helps = False
        if not self.batches:
            advice = "No batch has been loaded yet."
        elif 0 < self.fetch_s < min(self.wait_s, _BUSY * capacity_s) and (
            self.whole or self._is_quick(self.fetch_s)
        ):
            advice = (
                f"Workers only add cost: the batches took {self.fetch_s:.2g} s to make and "
                f"{self.wait_s:.2g} s to wait for. Use num_workers=0."
            )
        elif waiting < _NEGLIGIBLE_WAIT:
            advice = "The loader keeps up: more workers would not help."
        elif num_workers and utilization < _BUSY:
            advice = (
                "The workers are often idle, so more would not help. The time goes to starting "
                "them, to uneven batches or to the main process: try persistent_workers, seed or "
                "larger batches."
            )
        elif not num_workers and self._is_quick(self.wait_s):
            advice = "Batches take next to no time to make: workers would only add cost."
        else:
            helps = True
            advice = "Loading is the limit: more workers would help"
            advice += (
                " if samples wait for I/O (no core is free)." if num_workers >= _cores() else "."
            )
        return LoaderStats(
            self.batches, self.wait_s, elapsed_s, waiting, utilization, self.restarts, helps, advice
        )

    def _is_quick(self, total_s: float) -> bool:
        return total_s < self.batches * (_WHOLE_S if self.whole else _HANDOVER_S)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
