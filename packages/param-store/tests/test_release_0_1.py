"""What release 0.1.0 sent, stored and pickled. `fixtures/v1/write.py` made the samples."""

import base64
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import param_store as ps
from helpers import V1, channel_to, known, written
from param_store._protocol.message import Message

SESSION = V1 / "session"


def calls(root):
    return [json.loads(line) for line in (root / "calls.jsonl").read_text().splitlines()]


@pytest.fixture(params=["pickle", "torch.save"])
def unpickle(request):
    if request.param == "pickle":
        return lambda name: pickle.loads((V1 / "pickles" / f"{name}.pickle").read_bytes())
    return lambda name: torch.load(V1 / "pickles" / f"{name}.pt", weights_only=False)


def test_the_same_session_sends_answers_and_stores_the_same_bytes(tmp_path):
    def files(root):
        return {p.relative_to(root): p.read_bytes() for p in root.rglob("*") if p.is_file()}

    def without_describes(root):
        """Today's client asks about one table where that one asked about all.

        It also names its dumps, and fixes a checkpoint's instant in a call of its own.
        """
        kept = []
        for call in calls(root):
            request = Message.decode(base64.b64decode(call["request"]))
            if is_frozen := request.header.get("op") == "prepare_frozen":
                request.header["op"] = "prepare"
            if request.header.pop("save", None) or is_frozen:
                call["request"] = base64.b64encode(request.encode()).decode()
            kept += [call] * (request.header.get("op") not in ("describe", "freeze"))
        return kept

    written.session(tmp_path)
    assert without_describes(tmp_path) == without_describes(SESSION)
    ours, theirs = files(tmp_path), files(SESSION)
    assert ours.pop(Path("shard/acknowledged")) == (V1.parent / "acknowledged-v1").read_bytes()
    del ours[Path("calls.jsonl")], theirs[Path("calls.jsonl")]
    assert ours == theirs


def test_its_clients_requests_get_the_same_replies(tmp_path):
    command = [sys.executable, "-c", written.SERVE, "serve", "--port=0", "--durable"]
    with subprocess.Popen([*command, f"--directory={tmp_path}"], stdout=subprocess.PIPE) as shard:
        try:
            with channel_to(shard.stdout.readline().split()[-1].decode()) as channel:
                for call in filter(lambda call: "replies" in call, calls(SESSION)):
                    replies = channel.unary_stream(call["method"])(
                        base64.b64decode(call["request"])
                    )
                    assert [base64.b64encode(r).decode() for r in replies] == call["replies"]
        finally:
            shard.kill()


def test_its_checkpoint_trains_on(store):
    store.load(SESSION / "checkpoint")
    np.testing.assert_equal(written.train_on(store), known("checkpoint/"))


def test_its_log_replays_and_trains_on():
    np.testing.assert_equal(written.recovered(SESSION / "shard"), known("log/"))


def test_its_row_optimizers_train_on(unpickle):
    optimizers = unpickle("optimizers")
    assert optimizers == written.OPTIMIZERS
    assert {type(optimizer).__name__ for optimizer in optimizers} == set(ps.optim.__all__)
    for optimizer in optimizers:
        rows = written.train(ps.connect().table("t", 3, optimizer))
        np.testing.assert_equal(rows, known()[type(optimizer).__name__])


def test_allowing_the_row_optimizers_is_enough_under_weights_only():
    with torch.serialization.safe_globals([type(each) for each in written.OPTIMIZERS]):
        assert torch.load(V1 / "pickles" / "optimizers.pt") == written.OPTIMIZERS


def test_a_store_optimizers_state_trains_on(unpickle):
    for state in (unpickle("state"), torch.load(V1 / "pickles" / "state.pt", weights_only=True)):
        layer, optimizer = written.layer_and_optimizer()
        optimizer.load_state_dict(state)
        np.testing.assert_equal(written.train_layer(layer, optimizer), known()["resumed"])


def test_everything_else_that_pickled_opens(unpickle):
    others = unpickle("others")
    lost, busy = others["errors"]
    assert (type(lost), lost.args) == (ps.DataLossError, ("gone",))
    assert type(busy).__name__ == "BusyError"
    assert type(others["store_optimizer"]) is ps.StoreOptimizer
    assert others["store_optimizer"].param_groups[0]["lr"] == 0.05
    assert (type(others["ray_cluster"]), others["ray_cluster"].token) == (ps.RayCluster, "secret")
    assert others["message"] == ps.Model(version=3)
    assert others["tensor"] == ps.Tensor("t", [[1.0]], [7])
    assert len(others["names"]) == 18
    assert all(value is getattr(ps, name) for name, value in others["names"].items())

    model = others["model"]
    for _ in range(2):
        model.zero_grad()
        model(torch.tensor(1)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert model[0].weight.tolist() == [[1, 0], [-1, 0]]


def test_whatever_holds_rows_still_refuses_pickling(local):
    table = local.table("t", 1)
    for holder in (local, table, local.dense("w", [1.0]), ps.Embedding(table), ps.Parameters()):
        with pytest.raises(TypeError, match="pickle"):
            pickle.dumps(holder)
