import copy
import pickle

import numpy as np
import pytest
import torch

from spec_core import BoundedTensorSpec, TensorSpec


def test_properties():
    spec = TensorSpec([2, np.int64(3)], "int32")
    assert (spec.shape, spec.dtype, spec.dtype_str) == ((2, 3), torch.int32, "int32")
    assert (spec.ndim, spec.numel, spec.nbytes) == (2, 6, 24)
    assert (spec.is_discrete, spec.is_continuous, spec.is_bounded()) == (True, False, False)
    assert TensorSpec(()).numel == 1
    assert TensorSpec((0, 3)).numel == 0
    assert repr(TensorSpec(torch.Size([3]))) == "TensorSpec(shape=(3,), dtype=torch.float32)"


@pytest.mark.parametrize(
    "spec", [TensorSpec((2,), torch.bfloat16), BoundedTensorSpec((2,), "int64", [0, 1], 5)]
)
def test_specs_are_values(spec):
    for twin in (pickle.loads(pickle.dumps(spec)), copy.deepcopy(spec), spec.from_spec(spec)):
        assert twin == spec
        assert hash(twin) == hash(spec)
    assert spec != spec.replace(dtype=torch.float64)
    assert spec != "spec"
    for field in ("shape", "dtype", "other"):
        with pytest.raises(AttributeError):
            setattr(spec, field, ())


def test_equality_needs_the_same_class_and_bounds():
    bounded = BoundedTensorSpec((2,))
    assert TensorSpec((2,)) != bounded
    assert bounded != TensorSpec((2,))
    assert bounded == BoundedTensorSpec((2,), minimum=[0, 0], maximum=1 + 1e-7)
    assert bounded != bounded.replace(maximum=2)
    large = BoundedTensorSpec((), "int64", 0, 10**7)
    assert large != large.replace(maximum=10**7 + 1)


def test_replace_accepts_the_empty_shape():
    assert TensorSpec((3,)).replace(shape=()) == TensorSpec(())
    assert BoundedTensorSpec((3,), minimum=-1).replace(shape=(), minimum=0) == BoundedTensorSpec(())


def test_from_tensor_and_array():
    assert TensorSpec.from_tensor(torch.zeros(4, 2, 3), 1) == TensorSpec((2, 3))
    assert TensorSpec.from_array(np.zeros((4, 2)), 2) == TensorSpec((), torch.float64)
    assert TensorSpec.from_array(np.int8(1)) == TensorSpec((), torch.int8)
    assert TensorSpec.from_spec(BoundedTensorSpec((2,))) == TensorSpec((2,))


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int64])
def test_constant_factories(shape, dtype):
    spec = TensorSpec(shape, dtype)
    torch.testing.assert_close(spec.zeros(), torch.zeros(shape, dtype=dtype))
    torch.testing.assert_close(spec.ones((4,)), torch.ones((4, *shape), dtype=dtype))
    assert spec.check(spec.zeros((5, 4), device="meta")) == (5, 4)


def test_numpy_factories():
    spec = TensorSpec((2,), "int16")
    expected = np.full((3, 2), 7, np.int16)
    np.testing.assert_array_equal(spec.numpy_constant(7, (3,)), expected, strict=True)
    np.testing.assert_array_equal(spec.numpy_zeros(), np.zeros(2, np.int16), strict=True)


@pytest.mark.parametrize("name", ["rand", "randn"])
def test_random_factories_draw_like_torch(name):
    ours = getattr(TensorSpec((3,)), name)((2,), generator=torch.Generator().manual_seed(1))
    assert torch.equal(ours, getattr(torch, name)(2, 3, generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int8", "int64"])
def test_samples_fill_the_bounds(dtype):
    spec = BoundedTensorSpec((2,), dtype, [-3, 2], [0, 5])
    values = spec.sample((4000,), generator=torch.Generator().manual_seed(0))
    assert spec.check(values) == (4000,)
    assert torch.equal(values, spec.sample((4000,), generator=torch.Generator().manual_seed(0)))
    values = values.double()
    assert (values >= torch.tensor([-3, 2])).all()
    assert (values <= torch.tensor([0, 5])).all()
    assert values.amin(0).tolist() == pytest.approx([-3, 2], abs=0.02)
    assert values.amax(0).tolist() == pytest.approx([0, 5], abs=0.02)
    assert values.mean(0).tolist() == pytest.approx([-1.5, 3.5], abs=0.1)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "int64", "uint64", "bool"])
def test_the_whole_range_can_be_sampled(dtype):
    spec = BoundedTensorSpec.from_spec(TensorSpec((), dtype))
    assert spec.check(spec.sample()) == ()
    values = spec.sample((50,), generator=torch.Generator().manual_seed(0)).double()
    assert values.isfinite().all()
    assert values.min() < values.max()


@pytest.mark.parametrize("make_rng", [np.random.default_rng, np.random.RandomState])
def test_numpy_sample_follows_its_generator(make_rng):
    spec = BoundedTensorSpec((), "int32", 1, 3)
    values = spec.numpy_sample((100,), make_rng(0))
    assert (values.dtype, set(values)) == (np.int32, {1, 2, 3})
    np.testing.assert_array_equal(values, spec.numpy_sample((100,), make_rng(0)))


def test_bounds_are_private_and_read_only():
    maximum = np.ones(2, np.float32)
    spec = BoundedTensorSpec((2,), maximum=maximum)
    maximum[0] = 9
    assert spec.maximum.tolist() == [1, 1]
    with pytest.raises(ValueError, match="read-only"):
        spec.maximum[0] = 9


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TensorSpec(3), TypeError, "shape must be a sequence of ints .* got 3"),
        (lambda: TensorSpec((2.0,)), TypeError, "shape must be a sequence of ints"),
        (lambda: TensorSpec((-1,)), ValueError, r"shape .* got \(-1,\)"),
        (lambda: TensorSpec(()).zeros(4), TypeError, "outer_dims must be a sequence"),
        (lambda: TensorSpec((), "int32").constant(1.7), ValueError, "whole number .* got 1.7"),
        (lambda: TensorSpec((), "int32").randn(), ValueError, "floating-point .* torch.int32"),
        (lambda: TensorSpec((), "bfloat16").numpy_zeros(), ValueError, "NumPy has no bfloat16"),
        (lambda: TensorSpec.from_tensor(torch.zeros(2), 2), ValueError, "from_dim .* got 2"),
        (lambda: TensorSpec((3,)).check([1], "obs"), TypeError, "obs must be a torch.Tensor"),
        (lambda: TensorSpec((3,)).check(torch.zeros(3, 4)), ValueError, r"3\], got \[3, 4\]"),
        (lambda: TensorSpec((1, 3)).check(torch.zeros(3)), ValueError, r"1, 3\], got \[3\]"),
        (lambda: TensorSpec(()).check(torch.tensor(1)), ValueError, "float32, got torch.int64"),
        (lambda: BoundedTensorSpec((2,), minimum=[0, 0, 0]), ValueError, "minimum must broadcast"),
        (lambda: BoundedTensorSpec((), minimum=2), ValueError, "exceed maximum, got 2 and 1"),
        (lambda: BoundedTensorSpec((), maximum=np.nan), ValueError, "maximum must hold real"),
        (lambda: BoundedTensorSpec((), "uint8", 0, 256), ValueError, "representable .* 256"),
        (lambda: BoundedTensorSpec((), "int32", 0, 1.5), ValueError, "representable"),
        (lambda: BoundedTensorSpec((), "float16", 0, 1e6), ValueError, "representable"),
        (lambda: BoundedTensorSpec((), maximum=np.inf).sample(), ValueError, "finite bounds"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
