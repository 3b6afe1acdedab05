"""The kernels behind a layer's forward, on every backend."""

import numpy as np
import pytest

from param_store import _backend


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("group", [1, 2, 5])
def test_gather_rows_sums_each_group_in_order(backend, dtype, group):
    rng = np.random.default_rng(0)
    for dim in (1, 3, 8, 17, 64, 67):
        rows = rng.normal(size=(11, dim)).astype(dtype)
        rows[0, 0], rows[1, 0] = -0.0, np.inf
        rows.flags.writeable = False  # as a shard's reply is
        for bags in (0, 1, 23):
            sources = rng.integers(len(rows), size=bags * group)
            memory = np.full((bags + 2, dim), np.nan, dtype)
            _backend.gather_rows(rows, sources, group, memory[1:-1])
            expected = rows[sources].reshape(bags, group, dim).cumsum(axis=1)[:, -1]
            assert memory[1:-1].tobytes() == expected.tobytes()
            assert np.isnan(memory[[0, -1]]).all()
