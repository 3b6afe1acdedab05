"""What every benchmark shares: contenders that take turns, Markdown tables, and choosing rows.

Each `benchmarks` folder links to this file. It needs only the standard library.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

Name = TypeVar("Name")
Call = Callable[[], object]
Turn = Callable[[], Iterable[float]]  # does some work, and gives the seconds of each sample


def race(
    turns: Mapping[Name, Turn], *, rounds: int = 1, seconds: float = 0, warm_up: bool = True
) -> dict[Name, float]:
    """The median of each contender's `samples`."""
    taken = samples(turns, rounds=rounds, seconds=seconds, warm_up=warm_up)
    return {name: statistics.median(own) for name, own in taken.items()}


def samples(
    turns: Mapping[Name, Turn], *, rounds: int = 1, seconds: float = 0, warm_up: bool = True
) -> dict[Name, list[float]]:
    """Each contender's samples, over at least so many rounds and so many seconds.

    Taking turns spreads the machine's drift over all of them. A round of warming up is not counted.
    """
    if warm_up:
        for turn in turns.values():
            list(turn())
    taken: dict[Name, list[float]] = {name: [] for name in turns}
    end = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < end:
        rounds -= 1
        for name, turn in turns.items():
            taken[name] += turn()
    return taken


def timed(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def repeated(call: Call, times: int = 1, *, untimed: int = 0) -> Turn:
    """A turn of so many samples. Untimed calls before them bring the data back into the cache."""
    return lambda: [timed(call) for _ in range(untimed + times)][untimed:]


def burst(call: Call, seconds: float, *, pause_s: float = 0) -> Turn:
    """A turn of as many samples as start within `seconds`, after a pause."""

    def turn() -> Iterator[float]:
        time.sleep(pause_s)
        end = time.perf_counter() + seconds
        yield timed(call)
        while time.perf_counter() < end:
            yield timed(call)

    return turn


def resident_bytes(field: str, process: int | str = "self") -> int:
    """Linux's "VmRSS", or its peak, "VmHWM"."""
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(status.split(f"{field}:")[1].split()[0])


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: object, title: str = "") -> None:
    print(f"\n{title}\n" if title else "")
    row(*cells)
    print("|---" * len(cells) + "|")


def parse(parser: argparse.ArgumentParser, names: Collection[str]) -> argparse.Namespace:
    """The parser's flags, and as `names` those of `names` that were asked for."""
    choices = ", ".join(names)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {choices}, or else all")
    flags = parser.parse_args()
    if unknown := [name for name in flags.names if name not in names]:
        parser.error(f"NAME must be one of {choices}, got {', '.join(unknown)}")
    flags.names = flags.names or list(names)
    return flags
