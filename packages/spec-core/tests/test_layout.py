import mmap
import pickle
import struct
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spec_core import Layout, TensorSpec, flatten, map_nest, specs_of
from test_dtypes import WIRE_CODES

specs = st.builds(
    TensorSpec, st.lists(st.integers(0, 5), max_size=3), st.sampled_from(sorted(WIRE_CODES))
)
nests = st.recursive(
    specs,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from("abc"), inner)
    ),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(nests)
def test_any_nest_survives_a_round_trip(nest):
    generator = torch.Generator().manual_seed(0)
    values = map_nest(lambda s: torch.randint(4, s.shape, generator=generator).to(s.dtype), nest)
    layout = Layout(nest)
    buffer = layout.pack(values)
    assert len(buffer) == layout.nbytes
    assert all(offset % 64 == 0 for offset in (*layout.offsets, layout.nbytes))
    assert pickle.loads(pickle.dumps(layout)) == layout
    for back in (layout.views(buffer), layout.unpack(b"x" + bytes(buffer), 1)):
        assert specs_of(back) == nest
        assert [t.tolist() for t in flatten(back)] == [t.tolist() for t in flatten(values)]


def test_the_bytes_of_version_1():
    nest = {
        "d": torch.tensor([True, False, True]),
        "c": torch.empty(0, 3),
        "b": torch.tensor(1.0, dtype=torch.bfloat16),
        "a": np.arange(18, dtype=np.int32).reshape(9, 2).T,
    }
    layout = Layout(specs_of(nest))
    assert layout.offsets == (0, 128, 192, 192)
    assert layout.pack(nest) == (
        struct.pack("<18i", *range(0, 18, 2), *range(1, 18, 2)).ljust(128, b"\0")
        + b"\x80\x3f".ljust(64, b"\0")
        + b"\1\0\1".ljust(64, b"\0")
    )


def test_views_share_the_buffer():
    layout = Layout([TensorSpec((2,), "bfloat16"), TensorSpec((), "int64")])
    buffer = bytearray(64 + layout.nbytes)
    halves, number = layout.views(buffer, 64)
    halves.fill_(1)
    buffer[128] = 5
    assert number.item() == 5
    bits, _ = layout.numpy_views(bytes(buffer), 64)
    assert (bits.tolist(), bits.flags.writeable) == ([0x3F80] * 2, False)


@pytest.mark.parametrize("method", ["views", "numpy_views"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_view_of_a_view_holds_the_object_it_was_given(method, dtype):
    lease = np.zeros(256, np.uint8)[64:]
    alive = weakref.ref(lease)
    part = getattr(Layout(TensorSpec((4,), dtype)), method)(lease)[1:]
    del lease
    assert alive() is not None
    del part
    assert alive() is None


def test_a_viewed_mapping_cannot_be_closed():
    with mmap.mmap(-1, 4096) as mapping:
        view = Layout(TensorSpec((4,))).views(mapping)
        with pytest.raises(BufferError):
            mapping.close()
        del view


def test_write_takes_tensors_that_need_gradients():
    layout = Layout(TensorSpec((2,)))
    back = layout.views(layout.pack(torch.ones(2, requires_grad=True)))
    assert (back.tolist(), back.requires_grad) == ([1, 1], False)


@pytest.mark.parametrize(
    ("last", "error"),
    [
        (torch.ones(1), ValueError),
        (torch.ones(2, dtype=torch.float64), ValueError),
        (np.ones(2), ValueError),
        (torch.ones(2).to_sparse(), TypeError),
        (torch.ones(2, device="meta"), TypeError),
        ([1.0, 1.0], TypeError),
    ],
)
def test_a_refused_write_changes_nothing(last, error):
    layout = Layout((TensorSpec((2,)), TensorSpec((2,))))
    buffer = bytearray(layout.nbytes)
    with pytest.raises(error, match=r"nest\[1\] must"):
        layout.write(buffer, (torch.ones(2), last))
    assert not any(buffer)


@pytest.mark.parametrize(
    ("buffer", "offset", "error", "message"),
    [
        (bytearray(63), 0, ValueError, "must hold 64 bytes from offset 0, got 63"),
        (bytearray(128), -1, ValueError, "from offset -1"),
        (bytearray(128), 1, ValueError, "aligned for torch.float32"),
        (bytes(64), 0, ValueError, "must be writable"),
        ("text", 0, TypeError, "buffer protocol, got str"),
        (np.zeros(256, np.uint8)[::2], 0, TypeError, "contiguous"),
    ],
)
def test_bad_buffers(buffer, offset, error, message):
    with pytest.raises(error, match=message):
        Layout(TensorSpec((2,))).views(buffer, offset)


@pytest.mark.parametrize("method", ["views", "numpy_views"])
def test_write_may_read_from_the_same_buffer(method):
    layout = Layout([TensorSpec((2,))] * 2)
    buffer = layout.pack([torch.zeros(2), torch.ones(2)])
    views = getattr(layout, method)(buffer)
    layout.write(buffer, views[::-1])
    assert [view.tolist() for view in views] == [[1, 1], [0, 0]]
