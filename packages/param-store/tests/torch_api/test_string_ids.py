import io

import numpy as np
import pandas as pd
import pytest
import torch

import param_store as ps

# What `xxhsum -H3` prints for each one's UTF-8.
DIGESTS = {
    "": "2d06800538d394c2",
    "a": "e6c632b61e964e1f",
    "user-42": "50fe4b21cf7b09cd",
    "Zoë 日本🙂": "b7254af3280c54f7",
    "x" * 300: "a5d1b4607dc83554",
}
WORDS = list(DIGESTS)
IDS = [int.from_bytes(bytes.fromhex(digest), signed=True) for digest in DIGESTS.values()]
ENCODED = [word.encode() for word in WORDS]
FORMS = {
    "list": WORDS,
    "tuple": tuple(WORDS),
    "bytes": ENCODED,
    "mixed": WORDS[:2] + ENCODED[2:],
    "unicode array": np.array(WORDS),
    "bytes array": np.array(ENCODED),
    "object array": np.array(WORDS, object),
    "strided array": np.array(WORDS[::-1])[::-1],
    "array's items": list(np.array(WORDS)),
    "nothing masked": np.ma.array(WORDS),
    "column": pd.Series(WORDS, index=[9, 7, 5, 3, 1]),
    "string column": pd.Series(WORDS, dtype="string"),
    "categories": pd.Series(WORDS, dtype="category"),
    "index": pd.Index(WORDS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_ids_of_xxhsum(form):
    ids = ps.hash_ids(FORMS[form])
    assert (ids.dtype, ids.tolist()) == (torch.int64, IDS)


def test_the_ids_have_the_shape_of_the_strings():
    assert ps.hash_ids("user-42").tolist() == IDS[2]
    assert ps.hash_ids([]).shape == (0,)
    grid = np.array(WORDS[:4]).reshape(2, 2)
    for strings in (grid.T, grid.T.tolist(), pd.DataFrame(grid.T)):
        assert ps.hash_ids(strings).tolist() == [IDS[0:4:2], IDS[1:4:2]]


def test_a_list_keeps_trailing_zero_bytes():
    assert len(set(ps.hash_ids([b"a", b"a\0", "a\0\0"]).tolist())) == 3


def test_a_seed_gives_other_ids():
    # From the xxHash project's own test vectors: no bytes, with its 64-bit prime as the seed.
    assert ps.hash_ids([""], seed=11400714785074694797).item() == 0xA8A6B918B2F0364A - 2**64
    for seed in (-1, 2**64, 0.5):
        with pytest.raises((TypeError, ValueError), match="seed must"):
            ps.hash_ids(["a"], seed=seed)


@pytest.mark.parametrize(
    "strings",
    [
        ["a", "b", None],
        ["a", "b", float("nan")],
        ["a", "b", pd.NaT],
        np.ma.array(["a", "b", "c"], mask=[0, 0, 1]),
        pd.Series(["a", "b", None], index=[5, 6, 7], dtype="string"),
        pd.Series(["a", "b", None], dtype="category"),
        pd.read_csv(io.StringIO("user,item\na,1\nb,2\n,3\n"))["user"],
    ],
)
def test_a_missing_value_is_refused_with_its_position(strings):
    with pytest.raises(ValueError, match=r"missing value, .* at position 2;"):
        ps.hash_ids(strings)


@pytest.mark.parametrize(
    ("strings", "error", "message"),
    [
        (["a", 7], TypeError, "got int 7 at position 1$"),
        ([["a", "b"], ["c", 1.5]], TypeError, "got float 1.5 at position 1, 1$"),
        ([["a", "b"], ["c"]], TypeError, "rows of equal length; got list .* at position 0$"),
        ({"a"}, TypeError, "got set {'a'}$"),
        (["a", "\ud800"], ValueError, "valid Unicode, .* at position 1$"),
    ],
)
def test_anything_else_is_refused_with_its_position(strings, error, message):
    with pytest.raises(error, match=message):
        ps.hash_ids(strings)
