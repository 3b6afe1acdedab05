"""Loads the compiled CPU kernel, which an install without a compiler lacks."""

import warnings

import torch  # first, so that the kernel finds torch's OpenMP runtime already loaded
from torch import Tensor

from parallel_nets._base import compat

try:
    import parallel_nets._kernel as _kernel
except ImportError as error:
    INSTRUCTION_SETS: list[str] = []
    _unannounced = [str(error)]
else:
    INSTRUCTION_SETS = _kernel.instruction_sets()
    _unannounced = []
    Program, step, copy_members = _kernel.Program, _kernel.step, _kernel.copy_members

TERMS = (Tensor, torch.nn.Parameter, compat.DLPACK_EXCHANGE)  # see `Reader` in csrc/tensors.h
isa = len(INSTRUCTION_SETS) - 1  # the one that runs; -1 for none


def is_there() -> bool:
    """Ask only for work that it would do: the first time that it is missing, this warns."""
    if _unannounced:
        warnings.warn(
            f"parallel-nets has no native kernel ({_unannounced.pop()}), so small networks run two "
            "to five times slower. Reinstall it where GCC or Clang is available.",
            RuntimeWarning,
            stacklevel=2,
        )
    return isa >= 0
