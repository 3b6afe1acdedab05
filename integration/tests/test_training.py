"""All four packages training one model."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import param_store
from next_token._corpus import Corpus
from next_token._model import Model
from next_token._text import read_text
from next_token._training import train

STEPS = 40


@pytest.fixture(scope="module")
def corpus():
    return Corpus(read_text([]))


@pytest.fixture(scope="module")
def alone(corpus):
    return train(corpus, steps=STEPS, seed=1, shards=0, workers=0)


def test_the_loss_falls_on_the_native_kernel(corpus, alone):
    assert alone.lstm_backend != "reference"
    assert param_store.backend() != "reference"
    assert alone.losses[0] == pytest.approx(np.log(corpus.classes), abs=0.05)
    assert np.mean(alone.losses[-5:]) < 0.5 * alone.losses[0]
    assert alone.validation_loss < 0.55 * alone.losses[0]


@pytest.mark.parametrize(("shards", "workers"), [(0, 2), (2, 0)])
def test_shards_and_workers_change_no_result(corpus, alone, shards, workers):
    result = train(corpus, steps=STEPS, seed=1, shards=shards, workers=workers)
    assert result.losses == pytest.approx(alone.losses, abs=1e-4)
    assert result.validation_loss == pytest.approx(alone.validation_loss, abs=1e-4)
    assert result.rows == alone.rows


def test_the_command_with_shards_and_workers(alone):
    options = f"--steps {STEPS} --seed 1 --shards 2 --workers 2 --json".split()
    command = [sys.executable, "-W", "error", "-m", "next_token", "train", *options]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=200)
    assert done.returncode == 0, done.stderr
    (bar,) = done.stderr.splitlines()
    assert f"{STEPS}/{STEPS}" in bar
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["losses"] == pytest.approx(alone.losses, abs=1e-4)
    assert report["lstm_backend"] == alone.lstm_backend
    for line in (
        f"validation loss  {report['validation_loss']:.3f} nats per byte",
        f"5-gram baseline  {report['baseline_loss']:.3f} nats per byte",
        f"{report['tokens_per_s']:,.0f} tokens per second",
        "2 loader workers",
        "on 2 gRPC shards",
        report["sample"],
    ):
        assert line in done.stdout


def test_the_model_equals_one_made_of_torch_parts(corpus):
    """The same loss, the same dense gradients, and the same rows after a step."""
    ids, targets = torch.utils.data.default_collate(list(corpus.training_windows(4, seed=0)))
    distinct, places = ids.unique(return_inverse=True)
    torch.manual_seed(0)
    with param_store.connect() as store:
        model = Model(store, corpus.classes, seed=0)
        model.dropout.p = 0
        bag = nn.EmbeddingBag.from_pretrained(model.table.pull(distinct), freeze=False, mode="sum")
        loss = model.losses(ids, targets).mean()
        loss.backward()
        param_store.StoreOptimizer(model).step()
        rows = model.table.pull(distinct)

    lstm = nn.LSTM(64, 128, batch_first=True)
    lstm.load_state_dict(model.lstm.state_dict())
    weight, bias = (p.detach().requires_grad_() for p in model.heads.parameters())
    hidden = lstm(bag(places.view(-1, 4)).view(4, 64, 64))[0].flatten(0, 1)
    mean = sum(F.linear(hidden, w, b).softmax(1) for w, b in zip(weight, bias, strict=True)) / 4
    expected = F.nll_loss(mean.log(), targets.flatten())
    expected.backward()
    torch.optim.Adagrad(bag.parameters(), lr=0.1, initial_accumulator_value=3e-4).step()

    torch.testing.assert_close(loss, expected)
    grads = [p.grad for p in (*lstm.parameters(), weight, bias)]
    torch.testing.assert_close([p.grad for p in model.parameters()], grads, rtol=1e-4, atol=1e-7)
    torch.testing.assert_close(rows, bag.weight, rtol=0, atol=1e-7)
