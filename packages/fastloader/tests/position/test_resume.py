"""`state_dict` and `load_state_dict`."""

import multiprocessing
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch.utils.data import DistributedSampler

from fastloader import DataLoader
from helpers import Calls, Counter, Noisy, NoisyStream, assert_same, seed_all, stored


def cuts(loader, count):
    """All the batches of `count` epochs, and the state before the first and after each."""
    batches, states = [], [stored(loader.state_dict())]
    for _ in range(count):
        for batch in loader:
            batches.append(batch)
            states.append(stored(loader.state_dict()))
    return batches, states


def resumed(loader, state, count):
    loader.load_state_dict(state)
    passes = [list(loader) for _ in range(count)]
    assert all(passes)
    return [batch for each in passes for batch in each]


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (2, 3)])
def test_seeded_runs_resume_from_every_batch(before, after):
    def make(workers):
        return DataLoader(Noisy(7), 3, True, num_workers=workers, persistent_workers=True, seed=2)

    batches, states = cuts(make(before), 3)
    assert [(s["epoch"], s["position"]) for s in states[:5]] == [divmod(i, 3) for i in range(5)]
    for cut in range(5):
        assert_same(resumed(make(after), states[cut], 2), batches[cut : (cut // 3 + 2) * 3])


def loaders_of_each_kind(workers):
    return {
        "seeded": lambda: DataLoader(Noisy(7), 3, True, num_workers=workers, seed=2),
        "unseeded": lambda: DataLoader(range(7), 3, True, num_workers=workers),
        "iterable": lambda: DataLoader(Counter(), 2),
    }


def resume_all(path):
    """Runs in the new process: replaces each state in the file with the two passes after it."""
    makers, states = loaders_of_each_kind(2), torch.load(path, weights_only=True)
    torch.save({k: [resumed(makers[k](), s, 2) for s in each] for k, each in states.items()}, path)


@pytest.mark.slow
def test_a_new_process_resumes_from_every_batch(tmp_path):
    runs = {name: cuts(make(), 3) for name, make in loaders_of_each_kind(0).items()}
    path = tmp_path / "states.pt"
    torch.save(
        {name: states[: len(batches) // 3 + 1] for name, (batches, states) in runs.items()}, path
    )
    subprocess.run(
        [
            sys.executable,
            "-c",
            "import sys; from position.test_resume import resume_all; resume_all(sys.argv[1])",
            path,
        ],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONHASHSEED": "random", "OMP_NUM_THREADS": "1"},
        check=True,
        timeout=120,
    )
    results = torch.load(path, weights_only=True)
    for name, (batches, _) in runs.items():
        n = len(batches) // 3
        assert len(results[name]) == n + 1
        for cut, got in enumerate(results[name]):
            if name == "unseeded":  # only this epoch's order is promised
                assert_same(got[: n - cut], batches[cut:n])
            else:
                assert_same(got, batches[cut : (cut // n + 2) * n])


def test_a_loop_that_takes_up_its_saved_epoch_repeats_nothing():
    batches, states = cuts(DataLoader(Noisy(4), 2, seed=0), 2)
    loader, got = DataLoader(Noisy(4), 2, seed=0), []
    loader.load_state_dict(states[2])
    for epoch in (0, 1):
        loader.set_epoch(epoch)
        got += loader
    assert_same(got, batches[2:])


@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 2), (2, 0)])
@pytest.mark.parametrize("order", ["shuffle", "generator", "distributed"])
def test_unseeded_runs_resume_their_order(order, before, after):
    def make(workers, seed):
        seed_all(seed)
        options = {"shuffle": True}
        if order == "generator":
            options["generator"] = torch.Generator().manual_seed(seed)
        if order == "distributed":
            options = {"sampler": DistributedSampler(range(18), 2, 0)}
            options["sampler"].set_epoch(seed)
        return DataLoader(
            range(18), 6 if order != "distributed" else 3, num_workers=workers, **options
        )

    batches, states = cuts(make(before, 1), 2)
    for cut in (1, 2, 4) if order == "distributed" else (0, 1, 2, 4):
        assert_same(resumed(make(after, 9), states[cut], 1), batches[cut : (cut // 3 + 1) * 3])


@pytest.mark.parametrize("seed", [None, 0])
def test_no_skipped_sample_is_loaded(seed):
    seen = []
    loader = DataLoader(Calls(9, lambda i: seen.append(i) or i), 3, True, seed=seed)
    state = cuts(loader, 1)[1][2]
    seen.clear()
    assert resumed(loader, state, 1)[0].tolist() == seen


def test_out_of_order_runs_resume_with_what_is_owed():
    release = multiprocessing.Event()
    dataset = Calls(12, lambda i: (i or release.wait(30)) and i)
    loader = DataLoader(dataset, None, num_workers=2, in_order=False)
    got = list(islice(loader, 5))
    state = stored(loader.state_dict())
    assert 0 in state["missing"]
    assert sorted(got + resumed(DataLoader(range(12), None), state, 1)) == list(range(12))


@pytest.mark.parametrize(
    ("kind", "workers", "persistent"),
    [(kind, workers, True) for kind in ("own state", "read again") for workers in (0, 2)]
    + [("own state", 1, False)],
)
def test_iterable_datasets_resume_from_every_batch(kind, workers, persistent):
    def make():
        dataset, seed = (Counter(), None) if kind == "own state" else (NoisyStream(7), 1)
        return DataLoader(dataset, 2, num_workers=workers, persistent_workers=persistent, seed=seed)

    batches, states = cuts(make(), 3)
    n = len(batches) // 3
    for cut in range(n + 2):
        assert_same(resumed(make(), states[cut], 2), batches[cut : (cut // n + 2) * n])


def test_a_dataset_state_that_cannot_be_stored_falls_back_to_the_count():
    batches, states = cuts(DataLoader(Counter(object()), 2), 1)
    assert_same(resumed(DataLoader(Counter(), 2), states[1], 1), batches[1:])


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_reaches_every_workers_dataset(workers):
    class Epochs(Calls):
        def set_epoch(self, epoch):
            self.function = lambda _: epoch

    loader = DataLoader(Epochs(2, None), None, num_workers=workers, persistent_workers=True)
    for epoch in (4, 2):
        loader.set_epoch(epoch)
        assert list(loader) == [epoch, epoch]


def test_a_wrong_state_is_refused_and_changes_nothing():
    loader = DataLoader(range(6), 2, seed=0)
    state = cuts(loader, 1)[1][1]
    before = loader.state_dict()
    changes = {"version": 2, "seed": 1, "batch_size": 3, "length": 9, "position": -1}
    for name, value in changes.items():
        with pytest.raises(ValueError, match=name):
            loader.load_state_dict(state | {name: value})
    assert loader.state_dict() == before
    with pytest.raises(ValueError, match="num_workers"):
        DataLoader(Counter(), num_workers=2).load_state_dict(cuts(DataLoader(Counter()), 1)[1][1])


class SelfAdvancing(DistributedSampler):
    """Like Accelerate's seedable sampler, it sets its own next epoch when it runs out."""

    def __iter__(self):
        yield from super().__iter__()
        self.set_epoch(self.epoch + 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_samplers_own_set_epoch_does_not_skip_the_rest_of_the_epoch(workers):
    def make():
        sampler = SelfAdvancing(range(6), 1, 0)
        return DataLoader(Noisy(6), 2, sampler=sampler, num_workers=workers, seed=0)

    batches, states = cuts(make(), 3)
    assert [(s["epoch"], s["position"]) for s in states] == [divmod(i, 3) for i in range(10)]
    assert_same(resumed(make(), states[1], 2), batches[1:6])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_resumes_past_a_batch_that_failed_to_collate(workers):
    def collate(samples):
        return 1 / (samples[0][0] - 2)

    first, second = (
        DataLoader(NoisyStream(10), 2, collate_fn=collate, num_workers=workers) for _ in range(2)
    )
    iterator = iter(first)
    next(iterator)
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    next(iterator)
    assert resumed(second, stored(first.state_dict()), 1) == list(iterator) == [1 / 4, 1 / 6]
