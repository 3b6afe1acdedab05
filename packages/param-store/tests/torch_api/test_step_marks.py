"""A state without the rows notices a table that is at another step."""

import copy
import runpy
import time

import pytest
import torch
from torch import nn

import param_store as ps
from helpers import FIXTURES, train

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def model_on(store, steps=0):
    train(table := store.table("t", 4), range(steps))
    return nn.Sequential(ps.Embedding(table), ps.EmbeddingBag(table), nn.Linear(4, 1))


def test_a_fresh_table_warns_once_at_the_users_line(store, tmp_path):
    torch.save(model_on(ps.connect(), 3).state_dict(), tmp_path / "model.pt")
    state = torch.load(tmp_path / "model.pt", weights_only=True)
    assert list(state) == ["2.weight", "2.bias"]
    with pytest.warns(RuntimeWarning, match=r"'t' was at step 3.*is at step 0") as caught:
        model_on(store).load_state_dict(state)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_table_that_trained_on_warns_until_the_store_is_loaded(store, tmp_path):
    model = model_on(store, 3)
    store.save(tmp_path)
    state = copy.deepcopy(model.state_dict())
    train(model[0].table, range(2))
    with pytest.warns(RuntimeWarning, match=r"was at step 3.*is at step 5"):
        model.load_state_dict(state)
    store.load(tmp_path)
    model.load_state_dict(state)


def test_a_target_network_and_a_state_without_a_mark_are_silent(local):
    target = copy.deepcopy(model := model_on(local))
    train(model[0].table)
    target.load_state_dict(model.state_dict())
    model_on(ps.connect()).load_state_dict(dict(model.state_dict()))


def test_a_persistent_layer_checks_the_mark_of_a_state_without_rows(local):
    state = model_on(local, 3)[0].state_dict()
    layer = ps.Embedding(ps.connect().table("t", 4), persistent=True)
    with pytest.warns(RuntimeWarning, match="was at step 3"):
        layer.load_state_dict(state, strict=False)


def test_the_mark_of_version_1_is_read(local):
    make = runpy.run_path(str(FIXTURES / "state-v1" / "write.py"))["make"]
    with pytest.warns(RuntimeWarning, match="was at step 6") as caught:
        make(local, persistent=False).load_state_dict(torch.load(FIXTURES / "state-v1/marked.pt"))
    assert len(caught) == 3


@pytest.mark.parametrize("fate", ["closed", "dropped", "killed"])
@pytest.mark.slow
def test_the_rest_of_a_model_saves_and_loads_without_its_store(serve, fate):
    earlier = model_on(ps.connect()).state_dict()
    with ps.connect((shard := serve()).address, timeout=600) as store:
        model = model_on(store, 3).extend(ps.Embedding(store.table("t")) for _ in range(99))
        if fate == "closed":
            store.close()
        elif fate == "dropped":
            store.drop("t")
        else:
            shard.process.kill()
            shard.wait()
        start = time.monotonic()
        model.load_state_dict(earlier)
        assert torch.equal(model.state_dict()["2.weight"], earlier["2.weight"])
        assert time.monotonic() - start < 100  # neither the timeout, nor a wait for each layer


def test_a_signal_handler_may_save_a_model_in_the_middle_of_a_call(local):
    model = model_on(local, 3)
    assert list(local._client.uninterrupted(model.state_dict)) == ["2.weight", "2.bias"]
