"""The global generators of Python, NumPy and torch, any of which a model may draw from."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

_Value = TypeVar("_Value")


@contextmanager
def aside() -> Iterator[None]:
    """Turns gradients on, and puts the generators back afterwards."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        with torch.random.fork_rng(_gpus()), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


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
    torchs = torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus())
    numpy = pickle.dumps(np.random.get_state(legacy=False))
    return [random.getstate(), numpy, *(state.tolist() for state in torchs)]


def _gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
