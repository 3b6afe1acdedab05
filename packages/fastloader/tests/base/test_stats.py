"""`stats()`."""

import time

import pytest
import torch

from fastloader import DataLoader
from fastloader._base.stats import Meter
from helpers import Calls


def test_stats_count_the_waiting():
    loader = DataLoader(Calls(4, lambda i: time.sleep(0.02) or i), num_workers=1)
    assert "No batch" in loader.stats().advice
    for _ in loader:
        time.sleep(0.001)
    stats = loader.stats()
    assert stats.batches == 4
    assert 0 < stats.wait_s < stats.elapsed_s
    assert stats.elapsed_s >= 0.08
    assert 0 < stats.worker_utilization <= 1
    assert str(stats).startswith("4 batches; waited")


@pytest.mark.parametrize(
    ("wait_s", "busy_s", "workers", "helps"),
    [(0.01, 2.0, 2, False), (1.0, 3.9, 2, True), (1.0, 0.5, 2, False), (1.0, 0.0, 0, True)],
)
def test_more_workers_help_when_we_wait_for_busy_ones(wait_s, busy_s, workers, helps):
    assert Meter(10, wait_s, 1.0, busy_s).read(workers).more_workers_would_help == helps


@pytest.mark.parametrize("options", [{}, {"worker_type": "thread"}, {"vectorized": True}], ids=str)
def test_workers_count_the_time_of_fetching_alone(options):
    loader = DataLoader(torch.arange(400), 4, num_workers=1, **options)
    assert len(list(loader)) == loader.stats().batches == 100
    meter = loader._fastloader_meter
    assert meter.whole
    assert 0 < meter.fetch_s <= meter.busy_s


@pytest.mark.parametrize(
    ("meter", "workers", "only_cost"),
    [
        (Meter(1000, 0.1, 9.0, 0.1, fetch_s=0.02, whole=True), 2, True),
        (Meter(1000, 0.1, 0.0, 0.19, fetch_s=0.02), 2, True),
        (Meter(1000, 0.02, 0.0, whole=True), 0, True),
        (Meter(1000, 9.0, 0.0, whole=True), 0, False),  # such as a file that is not in memory
        (Meter(1000, 9.1, 0.0, 9.0, fetch_s=9.0, whole=True), 1, False),
        (Meter(1000, 0.01, 9.0, 5.0, fetch_s=5.0, whole=True), 2, False),
        (Meter(10, 5.0, 0.0, 1.0, fetch_s=1.0), 2, False),  # slow to start
    ],
)
def test_stats_say_when_workers_only_add_cost(meter, workers, only_cost):
    stats = meter.read(workers)
    assert ("only add cost" in stats.advice) == only_cost
    assert not (only_cost and stats.more_workers_would_help)
