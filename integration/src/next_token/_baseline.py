"""What counting alone achieves: 5-gram counts with interpolated Kneser-Ney smoothing."""

import numpy as np
import numpy.typing as npt

from next_token._corpus import Corpus, Ints

_ORDER = 5
_DISCOUNT = 0.75
_CHUNK = 1 << 22  # positions counted at a time, which bounds the memory


def baseline_loss(corpus: Corpus) -> float:
    """Nats per held-out byte, over the same classes as the model."""
    grams, counts = np.zeros(0, np.int64), np.zeros(0)
    for start in range(_ORDER - 1, corpus.split, _CHUNK):
        more = _grams(corpus, start, min(start + _CHUNK, corpus.split))
        grams, counts = _totals(np.append(grams, more), np.append(counts, np.ones(len(more))))

    # A shorter gram counts the different bytes that have stood before it.
    tables = {_ORDER: (grams, counts)}
    for n in range(_ORDER - 1, 0, -1):
        longer = tables[n + 1][0]
        tables[n] = _totals(_last(longer, n), np.ones(len(longer)))

    held_out = _grams(corpus, corpus.split, len(corpus.data))
    probability = np.full(len(held_out), 1 / corpus.classes)
    for n in range(1, _ORDER + 1):
        (grams, counts), wanted = tables[n], _last(held_out, n)
        count = _look_up(grams, counts, wanted)
        total = _look_up(*_totals(grams >> 8, counts), wanted >> 8)
        kinds = _look_up(*_totals(grams >> 8, np.ones(len(grams))), wanted >> 8)
        smoothed = np.maximum(count - _DISCOUNT, 0) + _DISCOUNT * kinds * probability
        probability = np.where(total > 0, smoothed / np.maximum(total, 1), probability)
    return float(-np.log(probability).mean())


def _grams(corpus: Corpus, start: int, end: int) -> Ints:
    """The five bytes that end at each position, packed."""
    packed = np.zeros(end - start, np.int64)
    for back in range(_ORDER - 1, -1, -1):
        packed = packed << 8 | corpus.data[start - back : end - back]
    return packed


def _last(grams: Ints, n: int) -> Ints:
    return grams & (1 << 8 * n) - 1


def _totals(keys: Ints, values: npt.NDArray[np.float64]) -> tuple[Ints, npt.NDArray[np.float64]]:
    distinct, place = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(place, values).astype(np.float64)


def _look_up(keys: Ints, values: npt.NDArray[np.float64], wanted: Ints) -> npt.NDArray[np.float64]:
    place = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.where(keys[place] == wanted, values[place], 0)
