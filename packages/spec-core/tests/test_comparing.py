import collections
import dataclasses
import math
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from spec_core.comparing.differences import Difference, difference, unknown
from spec_core.comparing.report import Comparison, Row
from spec_core.comparing.timing import race, repeated

X = torch.tensor([1.0, -2.0, math.nan, math.inf])


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def cycle(value):
    node = SimpleNamespace(value=value)
    node.itself = node
    return node


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda x: x, ""),
        (lambda x: (1, [x]), "[1][0]"),
        (lambda x: {"a": "text", "b": x}, "['b']"),
        (lambda x: collections.deque([x]), "[0]"),
        (lambda x: np.array([{"a": x}, None]), "[0]['a']"),
        (lambda x: x.numpy(), ""),
        (Slotted, ".value"),
        (cycle, ".value"),
        (lambda x: torch.distributions.Normal(x, 1.0, validate_args=False), ".loc"),
        (lambda x: x.to_sparse(), ""),
    ],
)
def test_rounding_is_equal_and_more_is_found_with_its_path(wrap, path):
    assert difference(wrap(X.clone()), wrap(X), "y") == (True, 0, "y")
    assert difference(wrap(X + 1e-5), wrap(X), "y").equal
    assert not difference(wrap(X + 1e-5), wrap(X), "y", exact=True).equal
    assert difference(wrap(X + 0.5), wrap(X), "y") == (False, 0.25, f"y{path}")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (X.nan_to_num(0, math.inf), X),
        (X, X.nan_to_num(math.nan, 0)),
        (X.double(), X),
        (X[None], X),
        (None, X),
        ((X, X), (X,)),
        ({"a": X}, {"b": X}),
        (torch.tensor([10**9]), torch.tensor([10**9 + 1])),
        (torch.tensor([True]), torch.tensor([False])),
        (torch.ones(1), torch.zeros(1)),
        (np.ones(2), np.zeros(2)),
        (np.ones(2), np.ones(2, np.float32)),
        (["a"], ["b"]),
        (1, 1.0),
    ],
)
def test_unlike_values_differ_without_bound(ours, theirs):
    assert difference(ours, theirs, "y")[:2] == (False, math.inf)


def test_values_that_hold_no_tensor_can_be_equal():
    def make():
        return [np.array([math.nan]), np.array(["a"]), math.nan, None, (), {}, lambda: 0, b"a"]

    assert difference(make(), make(), "y", exact=True).equal


def test_a_tensor_of_rounding_alone_is_judged_beside_the_others_but_a_small_one_still_counts():
    one = torch.ones(1)
    assert difference([one, one * 1e-7], [one, one * -1e-7], "y").equal
    assert not difference([one, one * 2e-4], [one, one * 1e-4], "y").equal


def test_the_allowance_follows_the_type_that_was_computed_in():
    assert not difference(X.double() + 1e-6, X.double(), "y").equal
    assert difference(X.bfloat16() + 0.02, X.bfloat16(), "y").equal
    assert not difference(X + 0.02, X, "y").equal
    with torch.autocast("cpu"):
        assert difference(X + 0.02, X, "y").equal


def test_contenders_take_turns_and_the_fastest_peer_counts(monkeypatch):
    clock = SimpleNamespace(now=0, order="")
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)

    def contender(name, seconds):
        def call():
            clock.now += seconds if name in clock.order else 100  # the first call is slow
            clock.order += name

        return repeated(call)

    same = Difference(True, 0, "y")
    peers = {"slow": contender("b", 9), "quick": contender("c", 3)}
    assert race("step", same, contender("a", 2), peers) == ("step", same, 2, "quick", 3)
    assert clock.order == "abc" * 4


def test_the_report():
    rows = [
        Row("forward", Difference(True, 2e-7, "y"), 50e-6, "a loop", 2e-3),
        Row("training", Difference(False, 0.3, "y[0]"), 3.0, "vmap", 1.5),
    ]
    found = Comparison(rows, ["Advice."])
    assert str(found).splitlines() == [
        "forward: equal within 2e-07; 40.00x the speed of a loop (50 us against 2.00 ms)",
        "training: DIFFERENT by 3e-01 at y[0]; 0.50x the speed of vmap (3.00 s against 1.50 s)",
        "Advice.",
    ]
    assert found.speedups == pytest.approx({"forward": 40, "training": 0.5})
    assert (found.equal, Comparison(rows[:1]).equal) == (False, True)
    unsure = Comparison([rows[0]._replace(difference=unknown("it is random"))])
    assert not unsure.equal
    assert str(unsure).startswith("forward: not compared, since it is random; 40.00x")


@pytest.mark.parametrize("fill", [-1e4, -1e9, 1e9, torch.finfo().min])
def test_the_fill_of_a_mask_hides_no_error_beside_it(fill):
    def masked(value, fill=fill):
        return torch.tensor([value, fill, fill]), torch.tensor(fill)

    assert difference(masked(3.0), masked(2.0), "y") == (False, 0.5, "y[0]")
    assert difference(masked(2.0, fill * (1 - 1e-6)), masked(2.0), "y").equal
    assert not difference(masked(2.0, fill / 2), masked(2.0), "y").equal


def test_a_python_float_may_be_rounded():
    assert difference({"loss": 1 + 1e-6}, {"loss": 1.0}, "y").equal
    assert difference({"loss": 1.5}, {"loss": 1.0}, "y") == (False, 0.5, "y['loss']")
