"""A text as the model sees it: classes, n-gram ids, and windows for training and validation."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from torch.utils.data import Dataset

from next_token._text import TextError

Bytes = npt.NDArray[np.uint8]
Ints = npt.NDArray[np.int64]

WINDOW = 64
ORDERS = 4  # a position is described by its last 1, 2, 3 and 4 bytes
_SHORTEST_TEXT = 10 * WINDOW  # so that the held-out tenth fills a window


class Corpus:
    """The last tenth is held out. Each byte seen in training is a class; all others share one."""

    def __init__(self, text: bytes) -> None:
        if len(text) < _SHORTEST_TEXT:
            raise TextError(
                f"the text is too short: {len(text)} bytes; expected at least {_SHORTEST_TEXT}"
            )
        self.data: Bytes = np.frombuffer(text, np.uint8)
        self.split = len(text) * 9 // 10
        self.alphabet = bytes(b for b in range(256) if text.find(b, 0, self.split) >= 0)
        self.classes = len(self.alphabet) + 1
        self.class_of: Ints = np.full(256, self.classes - 1, np.int64)
        self.class_of[list(self.alphabet)] = range(len(self.alphabet))

    def training_windows(self, count: int, seed: int) -> "Windows":
        starts = np.random.default_rng(seed).integers(self.split - WINDOW, size=count)
        return Windows(self, starts)

    def validation_windows(self) -> "Windows":
        """Their targets are the held-out bytes, each once."""
        return Windows(self, range(self.split - 1, len(self.data) - 1, WINDOW))


class Windows(Dataset[tuple[Ints, Ints]]):
    """Ids [WINDOW, ORDERS] and the classes of the next bytes [WINDOW]: -1 past the text's end."""

    def __init__(self, corpus: Corpus, starts: Sequence[int] | Ints) -> None:
        self._corpus, self._starts = corpus, starts

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> tuple[Ints, Ints]:
        start, data = int(self._starts[index]), self._corpus.data
        following = data[start + 1 : start + 1 + WINDOW]
        targets = np.full(WINDOW, -1, np.int64)
        targets[: len(following)] = self._corpus.class_of[following]
        return ngram_ids(data, start, WINDOW), targets


_MASKS = np.array([(1 << 8 * n) - 1 for n in range(1, ORDERS + 1)])
_TAGS = np.arange(1, ORDERS + 1) << 8 * ORDERS


def ngram_ids(data: Bytes, start: int, count: int) -> Ints:
    """[count, ORDERS]: the n bytes that end at each position, tagged with n. Outside is zeros."""
    first = start - ORDERS + 1
    known = data[max(first, 0) : start + count]
    context = np.zeros(count + ORDERS - 1, np.int64)
    context[max(-first, 0) :][: len(known)] = known
    packed = context[:count]
    for k in range(1, ORDERS):
        packed = packed << 8 | context[k : k + count]
    ids: Ints = packed[:, None] & _MASKS | _TAGS
    return ids
