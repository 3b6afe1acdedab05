"""What a program does to parameters or to `dense` alone either reaches the rows, or warns."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.optim.swa_utils import AveragedModel

import param_store as ps
from twin_models import Net, assert_same, loss_of, twins, values


def optimizer_for(model):
    return ps.StoreOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1))


def step(model, optimizer, seed=0):
    loss_of(model, seed).backward()
    optimizer.step()
    optimizer.zero_grad()


def test_an_average_that_was_made_first_pairs_up_and_warns_once(local):
    model = Net(local)
    averaged = AveragedModel(model)
    optimizer, biases = optimizer_for(model), []
    assert [*dict(averaged.module.named_parameters())] == [*dict(model.named_parameters())]
    with pytest.warns(RuntimeWarning, match="they are not averaged") as caught:  # noqa: PT031
        for seed in range(4):
            step(model, optimizer, seed)
            averaged.update_parameters(model)
            biases.append(model.head.bias.item())
    assert len(caught) == 2  # one for each table
    assert averaged.module.head.bias.item() == pytest.approx(sum(biases) / 4)


def test_a_copy_that_is_only_kept_gives_no_warning(local):
    model = Net(local)
    optimizer = optimizer_for(model)
    kept = copy.deepcopy(model)
    for seed in range(2):
        step(model, optimizer, seed)
        kept.load_state_dict(model.state_dict())
    assert torch.equal(kept.head.weight, model.head.weight)


@pytest.mark.parametrize("switch", [None, False, True])
def test_a_layer_in_a_frozen_tower_warns_unless_it_was_switched_itself(local, switch, recwarn):
    layer = ps.Embedding(local.table("t", 4))
    tower = nn.Sequential(nn.Sequential(layer), nn.Linear(4, 4)).requires_grad_(False)
    if switch is not None:
        layer.requires_grad_(switch)
    optimizer_for(nn.Sequential(tower, nn.Linear(4, 1)))
    said = [warning for warning in recwarn if "around their layer are frozen" in str(warning)]
    assert len(said) == (switch is None)


def test_thawing_the_model_thaws_the_rows(local):
    ours, stock = twins(local)
    for model, optimizer in ours, stock:
        model.users.requires_grad_(False)
        step(model, optimizer)
        model.requires_grad_(True)
        step(model, optimizer)
    assert_same(ours, stock)
    assert ours[0].users.table.step == 1


def test_a_scheduler_of_dense_alone_warns_once(local):
    model = Net(local)
    dense = torch.optim.SGD(model.parameters(), 0.1)
    scheduler, optimizer = StepLR(dense, 1), ps.StoreOptimizer(model, dense=dense)
    with pytest.warns(RuntimeWarning, match="dense has a scheduler of its own"):
        step(model, optimizer)
    scheduler.step()
    step(model, optimizer)


def test_a_model_without_parameters_is_clipped_through_an_empty_optimizer(local):
    stock = nn.Embedding(5, 4)
    layer = ps.Embedding.from_torch(stock, local, "t", optimizer=ps.optim.SGD(0.1))
    ours = ps.StoreOptimizer(layer, dense=torch.optim.SGD([{"params": []}]))
    for model, optimizer in (layer, ours), (stock, torch.optim.SGD(stock.parameters(), 0.1)):
        model(torch.arange(5)).square().sum().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
    torch.testing.assert_close(layer(torch.arange(5)), stock.weight)


def test_the_state_of_a_plain_optimizer_is_refused_with_the_way_on(local):
    (_, optimizer), (_, plain) = twins(local)
    with pytest.raises(ValueError, match=r"plain torch optimizer.*load its weights alone"):
        optimizer.load_state_dict(plain.state_dict())


def test_a_layer_of_a_dropped_table_still_prints(local):
    layer = ps.Embedding(local.table("t", 4))
    local.drop("t")
    assert repr(layer) == "Embedding('t', dropped)"


def test_edits_of_the_list_of_groups_take_effect(local):
    model, extra = Net(local), nn.Parameter(torch.ones(()))
    optimizer, before = optimizer_for(model), copy.deepcopy(values(model))
    groups = optimizer.param_groups
    groups[1] = groups[1] | {"lr": 0.0}
    groups.append(groups[0] | {"params": [extra]})
    del groups[0]
    with pytest.raises(ValueError, match="param_groups must have parameter groups for the 2"):
        groups.pop(0)
    assert [group.get("table") for group in optimizer.param_groups] == ["users", "items", None]
    assert type(copy.copy(groups)) is list
    extra.backward()
    step(model, optimizer)
    assert list(map(torch.equal, before, values(model))) == [True, False, True, True]
    assert extra.item() == pytest.approx(0.9)
