import numpy as np
import pytest
import torch

from spec_core import dtype_from_wire, dtype_info

# Stored data depends on these numbers.
WIRE_CODES = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "complex64": 8,
    "int64": 9, "bool": 10, "bfloat16": 14, "uint16": 17, "complex128": 18, "float16": 19,
    "uint32": 22, "uint64": 23,
}  # fmt: skip


@pytest.mark.parametrize(("name", "code"), WIRE_CODES.items())
def test_every_spelling_finds_the_same_row(name, code):
    row = dtype_info(name)
    assert (row.name, row.torch, row.wire) == (name, getattr(torch, name), code)
    assert dtype_info(row.torch) is dtype_from_wire(code) is row
    if name == "bfloat16":
        assert row.numpy is None
    else:
        assert row.numpy == torch.empty(0, dtype=row.torch).numpy().dtype
        assert dtype_info(row.numpy) is dtype_info(row.numpy.type) is row


@pytest.mark.parametrize("dtype", ["float", torch.qint8, np.dtype("U3"), np.dtype(">f4")])
def test_unsupported_dtypes_are_refused(dtype):
    with pytest.raises(ValueError, match="dtype must be one of bfloat16, bool"):
        dtype_info(dtype)


def test_bad_lookups():
    with pytest.raises(TypeError, match="got None"):
        dtype_info(None)
    with pytest.raises(ValueError, match="got 7"):
        dtype_from_wire(7)
