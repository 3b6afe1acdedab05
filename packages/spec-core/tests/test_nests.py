from collections import namedtuple

import numpy as np
import pytest
import torch

from spec_core import TensorSpec, check_nest, flatten, map_nest, specs_of

Pair = namedtuple("Pair", "c h")
SPECS = {"state": Pair(TensorSpec((2,)), TensorSpec((3,))), "id": TensorSpec((), "int64")}


def batch(*outer_dims):
    return map_nest(lambda spec: spec.zeros(outer_dims), SPECS)


def test_dicts_flatten_in_sorted_order_and_keep_their_own():
    nest = {"b": 1, "a": (2, None, [3])}
    assert flatten(nest) == [2, 3, 1]
    added = map_nest(lambda x, y: x + y, nest, nest)
    assert list(added.items()) == [("b", 2), ("a", (4, None, [6]))]


def test_specs_of():
    assert specs_of(batch(5, 4), from_dim=2) == SPECS
    assert specs_of([np.zeros(2, bool)]) == [TensorSpec((2,), "bool")]
    with pytest.raises(TypeError, match=r"nest\['a'\] must be a tensor or an array, got str"):
        specs_of({"a": "text"})


def test_check_returns_the_shared_outer_dims():
    assert check_nest(SPECS, batch(5, 4)) == (5, 4)
    assert check_nest(SPECS, batch()) == ()
    assert check_nest((), ()) == ()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": torch.zeros(4)}, r"obs\['id'\] must have dtype torch.int64"),
        ({"id": torch.tensor(0)}, r"obs\['state'\]\[0\] must have outer dims \[\] like obs\['id"),
        ({"extra": torch.zeros(4)}, r"obs must have the structure .*, got .*'extra'"),
    ],
)
def test_check_names_what_differs(change, message):
    with pytest.raises(ValueError, match=message):
        check_nest(SPECS, batch(4) | change, "obs")


def test_specs_must_be_specs():
    with pytest.raises(TypeError, match=r"specs\[0\] must be a TensorSpec, got int"):
        check_nest((3,), (torch.zeros(3),))
