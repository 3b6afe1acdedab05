"""Which members step: the mark on gradients, in one process and across two."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
from torch import distributed, nn

import zoo
from oracle import assert_matches, assert_same_state, randn
from parallel_nets import Ensemble, optim
from test_zoo import build


def steps(optimizer):
    return [state["step"].tolist() for state in optimizer.state.values()]


def test_a_masked_loss_reaches_every_member():
    ensemble, models = build(lambda: nn.Linear(5, 1), 2)
    optimizers = [optim.AdamW(ensemble), *(torch.optim.AdamW(m.parameters()) for m in models)]
    for weight in (-1.0, -0.0, 1.0):
        x = randn(1, 5)
        for module, optimizer in zip((ensemble, *models), optimizers, strict=True):
            optimizer.zero_grad()
            (module(x) * weight).sum().backward()
            optimizer.step()
        assert_same_state(ensemble, models)


def test_a_gradient_whose_square_underflows_is_not_a_mark():
    ensemble = Ensemble(nn.Linear(5, 1) for _ in range(2))
    optimizer = optim.Adam(ensemble)
    (ensemble.subset([1])(torch.ones(3, 5)) * -1e-30).sum().backward()
    optimizer.step()
    assert steps(optimizer) == [[0, 1]] * 2


@pytest.mark.parametrize("how", ["zero_grad", "scaler", "compile"])
def test_the_mark_survives(how):
    ensemble = Ensemble(nn.Linear(5, 1) for _ in range(3))
    optimizer, x = optim.AdamW(ensemble), torch.randn(4, 5)
    scaler = torch.amp.GradScaler("cpu", enabled=how == "scaler")
    if how == "zero_grad":
        ensemble(x).sum().backward()
        ensemble.zero_grad(set_to_none=False)

    def loss(x):
        return ensemble.subset([0])(x).sum() + ensemble.subset([2])(x).sum()

    call = torch.compile(loss, fullgraph=True, backend="aot_eager") if how == "compile" else loss
    for _ in range(2):
        scaler.scale(call(x)).backward()
    scaler.step(optimizer)
    assert steps(optimizer) == [[1, 0, 1]] * 2


def run_rank(rank, path):
    """Each rank computes its own members on its own rows; lone models take the mean of both."""
    torch.manual_seed(0)
    store = distributed.FileStore(path, 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    for as_view in (False, True):
        ensemble, models = build(lambda: zoo.mlp(nn.Softsign()), 4)
        outer = zoo.Custom(lambda m, x, k: (m.all.subset(k) if k else m.all)(x), all=ensemble)
        wrapped = nn.parallel.DistributedDataParallel(outer, gradient_as_bucket_view=as_view)
        optimizer = optim.AdamW(ensemble, 0.1)
        lone = [torch.optim.AdamW(model.parameters(), 0.1) for model in models]
        for step, chosen in enumerate([([], []), ([0], [2]), ([1], [1, 0]), ([3], []), ([2], [2])]):
            rows = [randn(3, 5), randn(3, 5)]
            optimizer.zero_grad(set_to_none=bool(step % 2))
            wrapped(rows[rank], chosen[rank]).square().sum().backward()
            optimizer.step()
            for x, indices in zip(rows, chosen, strict=True):
                for i in indices or range(4):
                    (models[i](x).square().sum() / 2).backward()
            for single in lone:
                single.step()
                single.zero_grad()
            assert_same_state(ensemble, models)
        assert_matches(ensemble, models, randn(3, 5))
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_train_as_lone_models_on_the_mean_gradient(tmp_path):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = os.path.dirname(zoo.__file__)
    command = [sys.executable, __file__, str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, str(rank)], env=env) for rank in range(2)]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


if __name__ == "__main__":
    run_rank(int(sys.argv[2]), sys.argv[1])
