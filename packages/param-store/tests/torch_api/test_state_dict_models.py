"""Persistent layers in whole models: shared tables, copies, wrappers and several trainers."""

import copy
import gc
import io
import sys

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.optim.swa_utils import AveragedModel

import param_store as ps
from helpers import train

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

IDS = torch.arange(-40, 40)


def table_on(store=None):
    return (store or ps.connect()).table("t", 4, ps.optim.Adagrad(0.1))


def model_on(store=None, steps=0):
    table = table_on(store)
    if steps:
        train(table, range(steps))
    return nn.Sequential(ps.Embedding(table, persistent=True), nn.Linear(4, 1))


def sharing(*persistent, steps=0):
    train(table_on(store := ps.connect()), range(steps))
    return nn.ModuleList(ps.Embedding(table_on(store), persistent=each) for each in persistent)


def assert_same(first, second):
    with torch.no_grad():
        assert torch.equal(first(IDS), second(IDS))


def prefixes(state):
    return {key.partition(".")[0] for key in state}


@pytest.mark.parametrize("kinds", [(True, True), (True, False), (False, True, False, True)])
def test_a_shared_table_appears_once_and_loads_in_silence(kinds):
    source, target = sharing(*kinds, steps=3), sharing(*kinds)
    state = source.state_dict()
    assert prefixes(state) == {str(kinds.index(True))}
    target.load_state_dict(state)
    assert_same(target[-1], source[-1])


def test_a_layer_that_is_registered_twice_appears_once():
    source, target = (nn.ModuleList([model_on(steps=n)[0]] * 2) for n in (3, 0))
    assert prefixes(source.state_dict()) == prefixes(source.state_dict(destination={})) == {"0"}
    target.load_state_dict(source.state_dict())
    assert_same(target[1], source[1])


def test_each_call_holds_the_table_and_reports_it_missing_anew():
    source, target = sharing(True, True, steps=3), sharing(True, True)
    copies = [dict(source.state_dict()) for _ in range(9)] + [source[1].state_dict()]
    assert {len(state) for state in copies} == {10}
    target.load_state_dict(copies[0])
    assert target.load_state_dict({}, strict=False).missing_keys == list(copies[0])


def test_a_shared_table_may_come_under_a_later_layer():
    source, target = sharing(False, True, steps=3), sharing(True, True)
    target.load_state_dict(source.state_dict())
    assert_same(target[0], source[0])


def test_tables_of_one_name_in_two_stores_stay_apart():
    source = nn.ModuleList(model_on(steps=n) for n in (2, 3))
    (target := nn.ModuleList([model_on(), model_on()])).load_state_dict(source.state_dict())
    assert [model[0].table.step for model in target] == [2, 3]


def test_layers_that_share_a_table_take_tied_weights_and_refuse_different_ones():
    old, new = nn.ModuleList([nn.Embedding(9, 4), nn.Embedding(9, 4)]), sharing(True, True)
    with pytest.raises(RuntimeError, match=r"under '1.': an earlier layer shares it"):
        new.load_state_dict(old.state_dict())
    old[0].weight = old[1].weight
    new.load_state_dict(old.state_dict())
    assert torch.equal(new[0](torch.arange(9)), old[1].weight)


def test_loading_other_rows_into_a_copy_warns():
    model = model_on(steps=2)
    earlier, twin = model.state_dict(), copy.deepcopy(model)
    train(model[0].table)
    twin.load_state_dict(model.state_dict())
    with pytest.warns(RuntimeWarning, match="is a copy, and shares table 't'"):
        twin.load_state_dict(earlier)
    assert model[0].table.step == 2


def test_a_copy_that_outlives_its_original_loads_in_silence():
    twin = copy.deepcopy(model_on())
    gc.collect()
    twin.load_state_dict((source := model_on(steps=2)).state_dict())
    assert_same(twin, source)


def test_a_copy_of_the_model_is_not_taken_for_a_snapshot():
    best = copy.deepcopy(model := model_on(steps=2))
    model.load_state_dict(best.state_dict())
    train(model[0].table, range(3))
    with pytest.warns(RuntimeWarning, match=r"copy that was made at step 2.*those of step 5"):
        model.load_state_dict(best.state_dict())


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_resumes_beside_its_model(use_buffers):
    def pair(model):
        return model, AveragedModel(model, use_buffers=use_buffers)

    source, target = pair(model_on()), pair(model_on())
    for step in range(3):
        train(source[0][0].table, [step])
        source[0][1].bias.data += 1
        source[1].update_parameters(source[0])
    for saved, fresh in zip(source, target, strict=True):
        fresh.load_state_dict(saved.state_dict())
        assert_same(fresh, saved)


def test_a_model_from_the_meta_device_takes_a_state_by_assignment():
    source = model_on(steps=3)
    with torch.device("meta"):
        target = model_on()
        state = source.state_dict()
    target.load_state_dict(state, assign=True)
    assert_same(target.to("cpu"), source)
    assert not any(buffer.numel() for buffer in target.buffers())


@pytest.mark.parametrize("steps", [0, 3])
def test_safetensors_saves_and_loads_a_model_that_has_one_optimizer(tmp_path, steps):
    source, target = model_on(steps=steps), model_on(steps=1)
    optimizers = [
        ps.StoreOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1))
        for model in (source, target)
    ]
    safetensors.torch.save_model(source, str(tmp_path / "model"))
    safetensors.torch.load_model(target, tmp_path / "model")
    for model, optimizer in zip((source, target), optimizers, strict=True):
        model(IDS).square().sum().backward()
        optimizer.step()
    assert_same(target, source)


def test_a_hook_may_rename_the_keys():
    def rename(module, state, *_):
        state.update({key.replace("old_", ""): state.pop(key) for key in list(state)})

    source, target = model_on(steps=3)[0], model_on()[0]
    target.register_load_state_dict_pre_hook(rename)
    target.load_state_dict({f"old_{key}": value for key, value in source.state_dict().items()})
    assert_same(target, source)


def test_a_model_still_refuses_to_be_pickled():
    with pytest.raises(TypeError, match="cannot be pickled; save the model's state_dict"):
        torch.save(model_on(), io.BytesIO())


def test_a_compiled_model_saves_and_loads():
    source, target = (torch.compile(model_on(steps=n), backend="eager") for n in (3, 0))
    with torch.no_grad():
        target(IDS)  # so that the load comes after compiling
    assert prefixes(source.state_dict()) == {"_orig_mod"}
    target.load_state_dict(source.state_dict())
    assert_same(target, source)
    set_model_state_dict(target, get_model_state_dict(other := model_on(steps=5)))
    assert_same(target, other)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_without_the_planner_refuses_another_size(tmp_path):
    dcp.save(get_model_state_dict(model_on(steps=3)), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch.*table_ids"):
        dcp.load(get_model_state_dict(model_on()), checkpoint_id=tmp_path)


def _rank(rank, addresses, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    state = torch.load(folder / "state.pt")
    if rank == 1:  # it does not even connect until the other has loaded and stepped
        dist.barrier()
    model = model_on(ps.connect(addresses))
    model.load_state_dict(state)
    if rank == 0:
        train(model[0].table, range(3, 5))
        dist.barrier()
    dist.barrier()
    source = model_on(steps=5)
    assert_same(model[0], source[0])

    wrapped = nn.parallel.DistributedDataParallel(model_on())
    wrapped(IDS).sum().backward()
    assert prefixes(wrapped.state_dict()) == {"module"}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(
        wrapped, get_model_state_dict(source) if rank == 0 else {}, options=options
    )
    assert_same(wrapped.module[0], source[0])
    wrapped(IDS).sum().backward()
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_load_late_and_under_ddp(remote, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.save(model_on(steps=3).state_dict(), tmp_path / "state.pt")
    torch.multiprocessing.spawn(_rank, (cluster.addresses, tmp_path), nprocs=2)
    assert remote.table("t").step == 5


def test_a_late_rank_undoes_no_step_but_a_restarted_job_rolls_back(remote, cluster, monkeypatch):
    state = model_on(steps=3).state_dict()
    monkeypatch.setenv("WORLD_SIZE", "2")
    for _job in range(2):
        for rank in range(2):
            monkeypatch.setenv("RANK", str(rank))
            with ps.connect(cluster.addresses) as store:
                (model := model_on(store)).load_state_dict(state)
                assert model[0].table.step == 3 + rank
                train(model[0].table, [rank])
