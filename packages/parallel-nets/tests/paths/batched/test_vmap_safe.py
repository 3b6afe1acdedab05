"""Every function that is left to vmap gives the loop's values and gradients, without a warning."""

import pytest
import torch
import torch.nn.functional as F

from oracle import gradients, randn
from parallel_nets._paths.batched import vmap_safe


def label(function):
    if function.__name__ == "__get__":
        return f"Tensor.{function.__self__.__name__}"
    scopes = {"Tensor": torch.Tensor, "F": F, "torch": torch}
    name = function.__name__
    owner = next((k for k, scope in scopes.items() if getattr(scope, name, 0) is function), "other")
    return f"{owner}.{name}"


FUNCTIONS = sorted(
    vmap_safe.TRUSTED
    | vmap_safe.IN_PLACE
    | vmap_safe.WITHOUT_AUTOCAST
    | vmap_safe.WITHOUT_SCALARS
    | vmap_safe.VIEW_OR_COPY,
    key=label,
)
NOT_REPEATABLE = ("empty", "rand", "normal_", "uniform_")
INDEX = torch.tensor([1, 0])
# The arguments to try. Those that a lone member refuses are passed over.
CALLS = [
    lambda x: (x,),
    lambda x: (x, x + 1),
    lambda x: (x, x, x + 1),
    lambda x: (x, 0, x[1] * 2),
    lambda x: (x.detach(), 0.25),
    lambda x: (x, (2,), 1.0),
    lambda x: (x, 0),
    lambda x: (x, 1),
    lambda x: (x, 0, 1),
    lambda x: (x, 0, 0, 1),
    lambda x: (x, 0.3, 0.6),
    lambda x: (x, (1, 1)),
    lambda x: (x, (2, 2)),
    lambda x: (x, (1, 0)),
    lambda x: (x, 0, (1, 2)),
    lambda x: (x, 0, INDEX),
    lambda x: (x, 0, INDEX[None]),
    lambda x: (x, 0, INDEX[None] // 2, x[:1] * 2),
    lambda x: (x, 1, INDEX[None] * 0, x[:1] * 2, "amax"),
    lambda x: (x, 1, INDEX[None] * 0, x[:1] * 2, "mean"),
    lambda x: (x, x > 0.5, 2.0),
    lambda x: (x > 0.5, x, -x),
    lambda x: (x > 0.5,),
    lambda x: (x > 0.5, x < 0.7),
    lambda x: ([x, x],),
    lambda x: (x, x[0]),
    lambda x: (x[None], 1),
    lambda x: (x[None], x[None]),
    lambda x: (x, x[None], x[None]),
    lambda x: (x, torch.float32),
    lambda x: ("ij,jk->ik", x, x),
]


def as_tensors(result):
    if isinstance(result, torch.dtype | torch.device | torch.layout):
        result = list(str(result).encode())
    return [torch.as_tensor(part) for part in (result if isinstance(result, tuple) else [result])]


@pytest.mark.parametrize("function", FUNCTIONS, ids=label)
@pytest.mark.slow
def test_vmap_agrees_with_the_loop(function):
    x, compared, learns, learned = randn(3, 2, 2), 0, False, False
    for arguments in CALLS:

        def call(member, arguments=arguments):
            given = arguments(member.sigmoid() * 1)
            result = function(*given)
            return as_tensors(given[0] if function is torch.Tensor.__setitem__ else result)

        try:
            expected = [torch.stack(parts) for parts in zip(*map(call, x), strict=True)]
            slopes = gradients(expected, [x]) if expected[0].requires_grad else None
        except (TypeError, RuntimeError, ValueError, IndexError, AttributeError, UserWarning):
            continue
        learns |= slopes is not None
        try:
            actual = torch.vmap(call, randomness="different")(x)
        except RuntimeError:  # a refusal only leads to the loop
            continue
        if any(word in function.__name__ for word in NOT_REPEATABLE):
            assert [(y.shape, y.dtype) for y in actual] == [(y.shape, y.dtype) for y in expected]
        else:
            torch.testing.assert_close(actual, expected, equal_nan=True)
        if slopes is not None:
            torch.testing.assert_close(gradients(actual, [x]), slopes, equal_nan=True)
            learned = True
        compared += 1
    assert compared, "vmap ran none of the calls, so nothing shows that it can be trusted"
    assert learned == learns


def test_the_lists_are_not_empty_and_hold_methods_functions_operators_and_properties():
    named = {"Tensor.add", "torch.add", "F.relu", "Tensor.__add__", "Tensor.mT", "Tensor.add_"}
    assert named <= set(map(label, FUNCTIONS))
