"""The global generators of Python, NumPy and torch, any of which a model may draw from."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from spec_core.global_generators import GlobalsKept, get_globals

_Value = TypeVar("_Value")


@contextmanager
def aside() -> Iterator[None]:
    """Turns gradients on, and puts the generators back afterwards."""
    with (
        GlobalsKept(),
        torch.random.fork_rng(_gpus()),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


def seeded(call: Callable[[], _Value]) -> _Value:
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    if _gpus():
        torch.cuda.manual_seed_all(0)
    return call()


def draws(call: Callable[[], object]) -> bool:
    before = _states()
    call()
    return _states() != before


def _states() -> list[object]:
    python, numpy, cpu = get_globals()
    torchs = cpu, *map(torch.cuda.get_rng_state, _gpus())
    return [python, pickle.dumps(numpy), *(state.tolist() for state in torchs)]


def _gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
