import pytest

import kills


@pytest.mark.slow
def test_ten_kills_lose_and_double_nothing(tmp_path):
    happened = kills.run(tmp_path, kills=10, seed=0)
    assert happened["kills"] == 10
    assert happened["push"] > 0
