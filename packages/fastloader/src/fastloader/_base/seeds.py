"""Seeding the global CPU generators of Python, NumPy and torch."""

import hashlib
import random

import numpy as np
import torch

from fastloader._base.plain_data import same
from spec_core.global_generators import get_globals

_MASK_63 = 2**63 - 1
_ODD_STEP = 0x9E3779B97F4A7C15
_last_seed = 0


def derive(*parts: int | str) -> int:
    """A 63-bit seed that depends on all the parts. Saved runs rely on its value."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") & _MASK_63


def nth_seed(base: int, number: int) -> int:
    """torch reads only a seed's low 32 bits; an odd step keeps those distinct in a series."""
    return (base + number * _ODD_STEP) & _MASK_63


def reseed(seed: int) -> None:
    global _last_seed
    _last_seed = seed
    random.seed(seed)
    np.random.seed(seed >> 31)  # not torch's bits, which would give the same raw stream
    torch.default_generator.manual_seed(seed)


def drawn_since_reseeding() -> bool:
    """It leaves the generators reseeded."""
    states = get_globals()
    reseed(_last_seed)
    return not same(states, get_globals())


def seed_worker(base_seed: int, worker: int) -> None:
    """Seeds a new worker process as torch does."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    high, low = divmod(base_seed, 2**32)
    np.random.seed(np.random.SeedSequence([worker, low, high, 0]).generate_state(4))


def draw_base_seed(generator: torch.Generator | None) -> int:
    """The one draw that torch makes for each new iterator."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())
