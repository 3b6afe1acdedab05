"""The stored form of a loader's position. docs/fastloader/resuming.md describes each field."""

from collections.abc import Mapping
from typing import Any

from fastloader._base.plain_data import from_plain, to_plain
from fastloader._batches.fetch import Mark
from fastloader._position.order import Draws, Snapshot
from fastloader._position.progress import Cursor
from fastloader._position.sampler_state import StoredSampler, parse_sampler
from spec_core.checks import flag, integer

_VERSIONS = (1, 2)  # 2 is written only where 1 would lose something


def to_state(
    cursor: Cursor, identity: dict[str, Any], epoch_was_set: bool, sampler: dict[str, Any] | None
) -> dict[str, Any]:
    """`identity` holds the settings that must be the same for the position to mean the same."""
    draws = cursor.draws
    streams = [list(mark[:3] if mark.iterator_state is None else mark) for mark in cursor.marks]
    newer = sampler is not None or any(len(stream) > 3 for stream in streams)
    return {
        "version": 2 if newer else 1,
        **identity,
        "epoch": cursor.epoch,
        "epoch_was_set": epoch_was_set,
        "position": cursor.position,
        "missing": sorted(cursor.missing),
        "after_end": cursor.after_end,
        "base_seed": draws.base_seed,
        "draws": [each and to_plain(tuple(each)) for each in (draws.opening, draws.first)],
        "streams": streams,
        "turn": cursor.turn,
        **({"sampler": sampler} if newer else {}),
    }


def from_state(
    state: Any, identity: dict[str, Any], copies: int
) -> tuple[Cursor, bool, StoredSampler | None]:
    """The cursor, `epoch_was_set` and the sampler, for a loader of `copies` streams."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), got {type(state).__name__}")
    if state.get("version") not in _VERSIONS:
        raise ValueError(
            "state must come from fastloader's state_dict() and have version 1 or 2, "
            f"got version {state.get('version')!r}"
        )
    try:
        saved = {name: state[name] for name in identity}
        opening, first = (each and Snapshot(*from_plain(each)) for each in state["draws"])
        cursor = Cursor(
            epoch=integer(state["epoch"], "epoch", 0),
            position=integer(state["position"], "position", 0),
            missing={integer(number, "missing", 0) for number in state["missing"]},
            after_end=flag(state["after_end"], "after_end"),
            draws=Draws(opening, first, state["base_seed"]),
            marks=[Mark(*mark) for mark in state["streams"]],
            turn=integer(state["turn"], "turn", 0),
        )
        epoch_was_set = flag(state["epoch_was_set"], "epoch_was_set")
        sampler = None if state["version"] == 1 else parse_sampler(state["sampler"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"state of version {state['version']} is damaged: {error!r}") from error
    for name, value in identity.items():
        if saved[name] != value and (name == "seed" or cursor.position):
            raise ValueError(
                f"state was saved with {name}={saved[name]!r}, but this loader has {name}={value!r}"
            )
    if cursor.marks and len(cursor.marks) != copies:
        if cursor.position:
            raise ValueError(
                f"state holds {len(cursor.marks)} streams of an iterable dataset, one per worker, "
                f"but this loader reads {copies}; resume with the same num_workers"
            )
        cursor.marks = []
    return cursor, epoch_was_set, sampler
