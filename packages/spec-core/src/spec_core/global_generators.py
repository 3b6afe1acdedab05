"""Saving and restoring the global CPU generators of Python, NumPy and torch."""

import random
from typing import Any

import numpy as np
import torch


def get_globals() -> tuple[Any, Any, torch.Tensor]:
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def set_globals(states: tuple[Any, Any, torch.Tensor]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


class GlobalsKept:
    """Puts the caller's generator states back afterwards."""

    def __enter__(self) -> None:
        self._states = get_globals()

    def __exit__(self, *_: object) -> None:
        set_globals(self._states)
