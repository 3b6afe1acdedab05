"""All four packages training one model, and torch's own parts training the same one."""

import json
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import param_store
from next_token._base.settings import Settings
from next_token._data.corpus import Corpus, TrainingBatches
from next_token._data.text import read_text
from next_token._model.network import dropout_mask
from next_token._training.trainer import Trainer
from running import job, refusal_of, report_of

RUN = ("--steps", 60, "--seed", 1)


@pytest.fixture(scope="module")
def corpus():
    return Corpus(read_text([]))


@pytest.fixture(scope="module")
def alone():
    return report_of(*RUN, "--workers", 0)


@pytest.mark.slow
def test_the_loss_falls_on_the_native_kernel(corpus, alone):
    assert alone["lstm_backend"] != "reference"
    assert param_store.backend() != "reference"
    assert alone["losses"][0] == pytest.approx(np.log(corpus.classes), abs=0.05)
    # No model that ignores the context can beat the held-out bytes' own frequencies.
    held_out = corpus.data[corpus.split :]
    without_context = -np.log(np.bincount(held_out)[held_out] / len(held_out)).mean()
    assert alone["validation_loss"] < without_context - 0.2


@pytest.mark.slow
def test_the_command_with_shards_and_workers(alone):
    with job(*RUN, "--shards", 2, "--workers", 2, "--json") as process:
        stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    (bar,) = stderr.splitlines()
    assert "60/60" in bar
    report = json.loads(stdout.splitlines()[-1])
    for name in ("losses", "validation_loss", "rows"):
        assert report[name] == pytest.approx(alone[name], abs=1e-4)
    assert report["lstm_backend"] == alone["lstm_backend"]
    for line in (
        f"validation loss  {report['validation_loss']:.3f} nats per byte",
        f"5-gram baseline  {report['baseline_loss']:.3f} nats per byte",
        f"{report['tokens_per_s']:,.0f} tokens per second",
        "2 loader workers",
        "on 2 gRPC shards",
        report["sample"],
    ):
        assert line in stdout


@pytest.mark.slow
def test_stock_parts_follow_the_same_curve(alone):
    stock = report_of(*RUN, "--stock", "--workers", 0)
    assert stock["lstm_backend"] == "torch"
    assert stock["losses"][:10] == pytest.approx(alone["losses"][:10], abs=1e-5)
    assert stock["losses"] == pytest.approx(alone["losses"], rel=0.01)
    assert stock["validation_loss"] == pytest.approx(alone["validation_loss"], rel=0.01)


def test_the_stock_model_holds_only_torch_parts(corpus):
    with param_store.connect() as store:
        trainer = Trainer(corpus, Settings(stock=True), store)
        next(trainer.steps(workers=0))
        assert len(store.table("ngrams")) == 0
    parts = {type(module) for module in list(trainer.model.modules())[1:]}
    assert parts == {nn.EmbeddingBag, nn.LSTM, nn.ModuleList, nn.Linear}


def test_training_equals_the_recipe_written_out_in_plain_torch(corpus):
    """Four steps, so that the last one has decayed rates."""
    settings = Settings(steps=4, seed=3)
    batches = [map(torch.from_numpy, batch) for batch in TrainingBatches(corpus, range(4), seed=3)]
    ids, targets = map(torch.stack, zip(*batches, strict=True))
    distinct, places = ids.unique(return_inverse=True)
    with param_store.connect() as store:
        trainer = Trainer(corpus, settings, store)
        model = trainer.model
        bag = nn.EmbeddingBag.from_pretrained(model.table.pull(distinct), freeze=False, mode="sum")
        lstm = nn.LSTM(64, 128)
        lstm.load_state_dict(model.lstm.state_dict())
        weight, bias = (p.detach().clone().requires_grad_() for p in model.heads.parameters())
        assert list(trainer.steps(workers=0)) == [1, 2, 3, 4]
        rows = model.table.pull(distinct)

    dense, losses = [*lstm.parameters(), weight, bias], []
    adamw = torch.optim.AdamW(dense)
    adagrad = torch.optim.Adagrad(bag.parameters(), initial_accumulator_value=3e-4)
    for step, decay in enumerate([1, 1, 1, 0.5]):
        inputs = bag(places[step].view(-1, 4)).view(64, 32, 64) * dropout_mask(settings, 0, step)
        hidden = lstm(inputs)[0].flatten(0, 1)
        heads = [F.linear(hidden, w, b).softmax(1) for w, b in zip(weight, bias, strict=True)]
        loss = F.nll_loss((sum(heads) / 4).log(), targets[step].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(dense, 1.0)
        for optimizer, rate in ((adamw, 8e-3), (adagrad, 0.1)):
            optimizer.param_groups[0]["lr"] = rate * decay
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())

    assert trainer.losses == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(list(model.parameters()), dense, rtol=0, atol=2e-4)
    torch.testing.assert_close(rows, bag.weight, rtol=0, atol=1e-6)


def test_dropout_drops_a_tenth_afresh_for_each_step_and_trainer():
    masks = [dropout_mask(Settings(), rank, step) for rank, step in ((0, 0), (0, 1), (1, 0))]
    assert masks[0].unique().tolist() == pytest.approx([0, 1 / 0.9])
    dropped = torch.stack(masks).flatten(1) == 0
    assert dropped.float().mean(1).tolist() == pytest.approx([0.1] * 3, abs=0.005)
    assert (dropped.float().corrcoef() - torch.eye(3)).abs().max() < 0.02


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--resume", "--resume needs --out"),
        ("--trainers 2", "--trainers 2 needs --ray"),
        ("--stock --shards 2", "leave out --shards"),
        ("--stock --ray", "leave out --ray"),
        ("--ray --shards 0", "--shards of at least 1"),
        ("--ray --device cuda", "leave out --device"),
        ("--device cuda", "needs an NVIDIA GPU"),
    ],
)
def test_options_that_cannot_be_met_give_one_line(monkeypatch, arguments, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cause in refusal_of("train", *arguments.split())


def test_ray_without_its_extra_gives_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.train.torch", None)
    assert "its extra, [ray]" in refusal_of("train", "--ray")
