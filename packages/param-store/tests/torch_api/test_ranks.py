"""Two ranks under DDP, against one process that trains nn.Embedding on both ranks' batches."""

import contextlib
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import param_store as ps
from twin_models import Net, batch, values

STEPS = 4


def usual(rank, step, part):
    return tuple(batch(100 * step + 10 * part + rank))


def one_table_unused(rank, step, part):
    users, items = usual(rank, step, part)
    return (None if rank == step % 2 else users), items


def no_table_used(rank, step, part):
    return (None, None) if rank == step % 2 else usual(rank, step, part)


def loss_of(model, ids):
    return (model(*ids) - 1).square().mean()


def expected(ids_of, passes, skipped):
    stock = Net(ps.connect()).as_stock()
    optimizer = torch.optim.SGD(stock.parameters(), 0.5)
    for step in set(range(STEPS)) - {skipped}:
        optimizer.zero_grad()
        for rank in range(2):
            for part in range(passes[rank]):
                (loss_of(stock, ids_of(rank, step, part)) / 2).backward()
        assert nn.utils.clip_grad_norm_(stock.parameters(), 0.1) > 0.1
        optimizer.step()
    return values(stock)


def made(store, model_class=Net, momentum=0):
    model = model_class(store)
    dense = torch.optim.SGD(model.parameters(), 0.5, momentum)
    optimizer = ps.StoreOptimizer(model, process_group=dist.group.WORLD, dense=dense)
    return model, DistributedDataParallel(model), optimizer


def trains_as_one(store, ids_of=usual, passes=(1, 1), no_sync=True, overflow=None, model_class=Net):
    rank, scaler = dist.get_rank(), torch.amp.GradScaler("cpu", enabled=overflow is not None)
    model, wrapped, optimizer = made(store, model_class)
    for step in range(STEPS):
        wrapped.zero_grad()
        for part in range(passes[rank]):
            is_last = part == passes[rank] - 1
            with wrapped.no_sync() if no_sync and not is_last else contextlib.nullcontext():
                loss = loss_of(wrapped, ids_of(rank, step, part))
                if overflow is not None and (step, rank) == (1, 1):
                    loss = loss + 1e38 * overflow(model).sum()
                scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(wrapped.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    assert_replicas_equal(model)
    torch.testing.assert_close(values(model), expected(ids_of, passes, overflow and 1))


def assert_replicas_equal(model):
    dist.all_gather_object(replicas := [None, None], values(model))
    torch.testing.assert_close(*replicas, rtol=0, atol=0)


class Recomputed(Net):
    def forward(self, users=None, items=None):
        features = torch.ones(1, 4, requires_grad=True)
        if users is not None:
            features = checkpoint(lambda x: x * self.users(users), features, use_reentrant=True)
        return self.head(features * self.items(items) + self.history(items[None]))


def a_second_optimizer_takes_over(store):
    model, wrapped, first = made(store)
    dense = torch.optim.SGD(model.parameters(), 0.5)
    optimizer = ps.StoreOptimizer(model, process_group=dist.group.WORLD, dense=dense)
    if dist.get_rank():
        del first
    for step in range(STEPS):
        loss_of(wrapped, usual(dist.get_rank(), step, 0)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(values(model), expected(usual, (1, 1), None))


def a_failed_backward_leaves_the_next_one_averaged(store):
    model, _, optimizer = made(store)
    first = torch.ones((), requires_grad=True)
    first.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (first.exp() * model.users(torch.tensor(0))).sum().backward()
    optimizer.zero_grad()
    model.users(torch.tensor(dist.get_rank())).sum().backward()
    assert model.users.rows_stand_in.grad.tolist() == [[0.5] * 4] * 2


def unequal_passes_are_reported(store):
    model, _, optimizer = made(store)
    act = model.users(torch.tensor(0)).sum().backward if dist.get_rank() else optimizer.step
    with pytest.raises(RuntimeError, match=r"ranks \[1\] ended a backward pass"):
        act()


def a_checkpoint_goes_through_the_wrapper(store, folder):
    model, wrapped, optimizer = made(store, momentum=0.9)
    loss_of(wrapped, usual(dist.get_rank(), 0, 0)).backward()
    optimizer.step()
    weights, state = get_state_dict(wrapped, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
    for options in None, StateDictOptions(full_state_dict=True):
        other, wrapped, optimizer = made(store, momentum=0.9)
        weights, state = get_state_dict(wrapped, optimizer, options=options)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
        set_state_dict(
            wrapped, optimizer, model_state_dict=weights, optim_state_dict=state, options=options
        )
        torch.testing.assert_close(values(other), values(model), rtol=0, atol=0)


def what_would_part_the_ranks_is_reported(shared):
    model = Net(shared)
    optimizer = ps.StoreOptimizer(model, dense=torch.optim.SGD(model.parameters()))
    loss_of(model, usual(0, 0, 0)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with pytest.warns(RuntimeWarning, match="has its own gradients.*process_group="):
        optimizer.step()
    model = Net(shared)
    optimizer = ps.StoreOptimizer(model, process_group=dist.group.WORLD)
    loss_of(model, usual(0, 0, 0)).backward()
    with pytest.warns(RuntimeWarning, match="without dense=.*miss them"):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)


def tables_in_process_start_as_the_first_ranks(dtype):
    def converted(rank):
        torch.manual_seed(rank)
        return ps.Embedding.from_torch(nn.Embedding(5 + rank, 2, dtype=dtype), ps.connect(), "t")

    layer = converted(dist.get_rank())
    ps.StoreOptimizer(layer, process_group=dist.group.WORLD)
    torch.testing.assert_close(layer.state_dict(), converted(0).state_dict(), rtol=0, atol=0)


def a_rank_that_has_trained_is_not_late(shared):
    layer, rank = ps.Embedding(shared.table("late", 2), persistent=True), dist.get_rank()
    optimizer, state = ps.StoreOptimizer(layer, process_group=dist.group.WORLD), layer.state_dict()
    for loader in range(2):
        dist.barrier()
        if rank == loader:
            layer.load_state_dict(state)
            assert layer.table.step == 0
        dist.barrier()
        layer(torch.tensor([rank])).sum().backward()
        optimizer.step()


def on_each_rank(rank, folder, addresses):
    torch.set_num_threads(1)
    warnings.simplefilter("error", RuntimeWarning)
    dist.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=2)
    trains_as_one(ps.connect())
    trains_as_one(ps.connect(), passes=(3, 3), no_sync=False)
    trains_as_one(ps.connect(), passes=(3, 1))
    trains_as_one(ps.connect(), one_table_unused)
    trains_as_one(ps.connect(), one_table_unused, model_class=Recomputed)
    trains_as_one(ps.connect(), no_table_used, passes=(2, 2))
    trains_as_one(ps.connect(), overflow=lambda model: model.users(torch.tensor(0)))
    trains_as_one(ps.connect(), overflow=lambda model: model.head.bias)
    a_second_optimizer_takes_over(ps.connect())
    a_failed_backward_leaves_the_next_one_averaged(ps.connect())
    unequal_passes_are_reported(ps.connect())
    a_checkpoint_goes_through_the_wrapper(ps.connect(), folder / "dcp")
    for dtype in torch.float32, torch.bfloat16:
        tables_in_process_start_as_the_first_ranks(dtype)
    with ps.connect(addresses) as shared:
        a_rank_that_has_trained_is_not_late(shared)
        trains_as_one(shared, no_table_used, (2, 3), overflow=lambda x: x.items(torch.tensor(0)))
        dist.barrier()
        what_would_part_the_ranks_is_reported(shared)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_train_as_one_and_stay_equal(remote, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(on_each_rank, (tmp_path, cluster.addresses), nprocs=2)
