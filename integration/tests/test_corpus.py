import math
from collections import Counter

import numpy as np
import pytest

from next_token import _baseline
from next_token._corpus import Corpus, ngram_ids
from next_token._text import read_text

TEXT = read_text([])[:3000] + b"\xfe\xff"  # the last two bytes are unseen in training


def test_ids_pack_the_last_bytes():
    ids = ngram_ids(np.frombuffer(b"\x01\x02\x03\xff\x05", np.uint8), 1, 4)
    assert ids[0].tolist() == [0x1_00000002, 0x2_00000102, 0x3_00000102, 0x4_00000102]
    assert ids[3].tolist() == [0x1_00000005, 0x2_0000FF05, 0x3_0003FF05, 0x4_0203FF05]


def test_training_windows_predict_the_next_byte_and_never_a_held_out_one():
    corpus = Corpus(b"a" * 300 + b"bc" * 300 + b"!" * 100)
    assert (corpus.split, corpus.alphabet, corpus.classes) == (900, b"abc", 4)
    for ids, targets in corpus.training_windows(3000, seed=0):
        assert targets.max() < 3
        assert ((ids[1:, 0] & 0xFF) == targets[:-1] + ord("a")).all()


def test_validation_predicts_each_held_out_byte_once():
    corpus = Corpus(TEXT)
    targets = np.concatenate([targets for _, targets in corpus.validation_windows()])
    expected = [corpus.alphabet.find(byte) % corpus.classes for byte in TEXT[corpus.split :]]
    assert targets[targets >= 0].tolist() == expected
    assert expected[-2:] == [corpus.classes - 1] * 2


def test_the_baseline_equals_kneser_ney_written_with_dicts(monkeypatch):
    corpus = Corpus(TEXT)
    counts = {5: Counter(TEXT[k - 5 : k] for k in range(5, corpus.split + 1))}
    for n in (4, 3, 2, 1):
        counts[n] = Counter(gram[1:] for gram in counts[n + 1])

    def probability(gram):
        if not gram:
            return 1 / corpus.classes
        table, shorter = counts[len(gram)], probability(gram[1:])
        followers = [count for other, count in table.items() if other[:-1] == gram[:-1]]
        if not followers:
            return shorter
        return (max(table[gram] - 0.75, 0) + 0.75 * len(followers) * shorter) / sum(followers)

    unseen = b"\xfe"
    context = TEXT[100:104]
    every_class = [*(bytes([byte]) for byte in corpus.alphabet), unseen]
    assert sum(probability(context + byte) for byte in every_class) == pytest.approx(1)
    nats = [-math.log(probability(TEXT[k - 4 : k + 1])) for k in range(corpus.split, len(TEXT))]
    monkeypatch.setattr(_baseline, "_CHUNK", 1000)
    assert _baseline.baseline_loss(corpus) == pytest.approx(np.mean(nats))
