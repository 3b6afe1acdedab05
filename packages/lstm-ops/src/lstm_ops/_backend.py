"""Which implementation runs float32 work on the CPU."""

import os
import warnings

import torch  # first, so that the kernel finds torch's OpenMP runtime already loaded

try:
    from lstm_ops._kernel import instruction_sets
except ImportError as error:
    NATIVE: list[str] = []
    _unannounced = [str(error)]
else:
    NATIVE = instruction_sets()  # best first
    _unannounced = []


def backend() -> str:
    """Returns "avx512", "avx2", "baseline" or "reference". `LSTM_OPS_BACKEND` forces one."""
    forced = os.environ.get("LSTM_OPS_BACKEND")
    if forced:
        if forced != "reference" and forced not in NATIVE:
            raise ValueError(
                f"LSTM_OPS_BACKEND must be one of {[*NATIVE, 'reference']} on this machine, "
                f"got {forced!r}"
            )
        return forced
    if NATIVE:
        return NATIVE[0]
    if not torch.compiler.is_compiling() and _unannounced:
        warnings.warn(
            f"lstm-ops has no native kernel ({_unannounced.pop()}) and runs on plain torch, which "
            "is several times slower. Reinstall it where GCC or Clang is available.",
            RuntimeWarning,
            stacklevel=2,
        )
    return "reference"
