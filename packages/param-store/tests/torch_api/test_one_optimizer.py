"""`StoreOptimizer(model, dense=)` against one torch optimizer of the same model on nn.Embedding."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import param_store as ps
from param_store import optim
from param_store._torch import devices
from twin_models import ROWS, Net, assert_same, loss_of, twins


def in_groups(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def halve(model, optimizer):
    for param in model.parameters():
        if param.grad is not None:
            param.grad = param.grad / 2


def halve_data(model, optimizer):
    for param in model.parameters():
        if param.grad is not None:
            param.grad.data = param.grad.data / 2


CLIPS = {
    "none": lambda model, optimizer: None,
    "norm": lambda model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "groups": lambda model, optimizer: nn.utils.clip_grad_norm_(in_groups(optimizer), 0.1),
    "max": lambda model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 0.01, "inf"),
    "value": lambda model, optimizer: nn.utils.clip_grad_value_(in_groups(optimizer), 0.01),
    "assigned": halve,
    "assigned_data": halve_data,
}


def train(model, optimizer, steps=range(3), clip=CLIPS["norm"], passes=1, after=lambda: None):
    norms = []
    for step in steps:
        optimizer.zero_grad()
        for part in range(passes):
            loss_of(model, step * passes + part).backward()
        norms.append(clip(model, optimizer))
        optimizer.step()
        after()
    return norms


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("clip", CLIPS)
def test_what_is_done_to_gradients_reaches_the_rows(store, clip, passes):
    ours, stock = twins(store)
    norms = [train(*side, clip=CLIPS[clip], passes=passes) for side in (ours, stock)]
    torch.testing.assert_close(*norms)
    assert_same(ours, stock)


@pytest.mark.parametrize("device", ["simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_gradient_is_shown_on_the_models_device(local, device, monkeypatch):
    if device == "simulated":
        monkeypatch.setattr(devices, "is_host", lambda device: False)
        device = "cpu"
    ours, stock = twins(local)
    for model, optimizer in ours, stock:
        train(model.to(device), optimizer, passes=2)
        loss_of(model, 0).backward()
        assert {param.grad.device.type for param in model.parameters()} == {device}
        model.cpu()
    assert_same(ours, stock)


def test_its_own_clip_counts_the_rows_once(local):
    ours, stock = twins(local)
    norms = train(*ours, clip=lambda model, opt: opt.clip_grad_norm_(model.parameters(), 0.1))
    torch.testing.assert_close(norms, train(*stock))
    assert_same(ours, stock)


def test_a_backward_after_clipping_adds_to_the_clipped_gradient(local):
    def clip(model, optimizer):
        CLIPS["norm"](model, optimizer)
        loss_of(model, 99).backward()

    ours, stock = twins(local)
    for side in ours, stock:
        train(*side, clip=clip)
    assert_same(ours, stock)


def test_a_gradient_of_another_shape_is_refused(local):
    (model, optimizer), _ = twins(local)
    loss_of(model, 0).backward()
    with pytest.raises(ValueError, match=r"must stay a tensor of shape \[\d+, 4\], got"):
        optimizer.param_groups[1]["params"][0].grad = torch.zeros(0)


@pytest.mark.parametrize("unscaled_first", [False, True])
@pytest.mark.parametrize("overflowing", ["users", "head"])
@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_overflow_on_either_side_skips_both(local, kind, overflowing, unscaled_first):
    ours, stock = twins(local, lambda params: torch.optim.SGD(params, 0.5, **kind))
    for model, optimizer in ours, stock:
        scaler = torch.amp.GradScaler("cpu")
        for step in range(4):
            optimizer.zero_grad()
            loss = loss_of(model, step)
            if step == 1:
                part = model.users(torch.tensor(1)) if overflowing == "users" else model.head.bias
                loss = loss + 1e38 * part.sum()
            scaler.scale(loss).backward()
            if unscaled_first:
                scaler.unscale_(optimizer)
                CLIPS["norm"](model, optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
    assert ours[0].users.table.step == 3
    assert_same(ours, stock)


def test_rows_that_the_store_refuses_leave_the_parameters_too(local):
    ours, stock = twins(local)
    (loss_of(ours[0], 0) + torch.nan * ours[0].users(torch.tensor(1)).sum()).backward()
    with pytest.raises(ValueError, match="must be finite"):
        ours[1].step()
    assert_same(ours, stock)


SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: 0.8**step),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.8),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [1, 3]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, total_iters=2),
    "LinearLR": lambda o: schedulers.LinearLR(o, 0.1, 0.0, 3),
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.7),
    "PolynomialLR": schedulers.PolynomialLR,
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 3),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.1, 0.5, 2, cycle_momentum=False),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.5, 10, cycle_momentum=False),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0),
    "SequentialLR": lambda o: schedulers.SequentialLR(
        o, [schedulers.ConstantLR(o), schedulers.ExponentialLR(o, 0.5)], [2]
    ),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o), schedulers.ExponentialLR(o, 0.5)]
    ),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.1, 3),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_sets_the_rate_of_both_sides(local, name):
    ours, stock = twins(local)
    for model, optimizer in ours, stock:
        scheduler = SCHEDULERS[name](optimizer)
        arguments = [1.0] if name == "ReduceLROnPlateau" else []
        for step in range(5):
            train(model, optimizer, [step])
            scheduler.step(*arguments)
            optimizer.load_state_dict(optimizer.state_dict())  # which makes new groups
    assert_same(ours, stock)


@pytest.mark.parametrize(
    ("rows", "stock_rows"),
    [
        (optim.AdamW(0.5), torch.optim.AdamW),
        (optim.Adagrad(0.5), torch.optim.Adagrad),
        (optim.SGD(0.5), torch.optim.SGD),
    ],
)
def test_one_cycle_also_cycles_the_betas_of_the_sides_that_have_them(local, rows, stock_rows):
    ours, (stock, _) = twins(local, torch.optim.AdamW, rows)
    sides = [ours[1]], [torch.optim.AdamW(stock.head.parameters()), stock_rows(stock.rows())]
    for model, optimizers in zip((ours[0], stock), sides, strict=True):
        cycles = [
            schedulers.OneCycleLR(o, 0.1, 10, cycle_momentum="betas" in o.defaults)
            for o in optimizers
        ]
        for _ in range(4):
            model.zero_grad()
            model(*[torch.arange(ROWS)] * 2).square().mean().backward()
            for stepped in (*optimizers, *cycles):
                stepped.step()
    assert_same(ours, (stock,))


def test_a_closure_runs_once_and_its_loss_comes_back(local):
    ours, stock = twins(local)
    calls = []

    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            calls.append(loss := loss_of(model, 0))
            loss.backward()
            CLIPS["groups"](model, optimizer)
            return loss

        with torch.no_grad():
            return optimizer.step(closure)

    assert [step(*ours), step(*stock)] == calls
    assert_same(ours, stock)


def test_a_dense_that_cannot_work_is_refused_and_the_model_stays_as_it_was(local):
    model = Net(local)
    other = ps.StoreOptimizer(model)
    for dense, error, text in [
        (torch.optim.LBFGS(model.parameters()), TypeError, "without a closure, got LBFGS"),
        (model.parameters(), TypeError, "must be a torch optimizer, got generator"),
        (other, ValueError, "for parameters alone"),
    ]:
        with pytest.raises(error, match=f"^dense .*{text}"):
            ps.StoreOptimizer(model, dense=dense)
    with pytest.raises(TypeError, match="process_group must be"):
        ps.StoreOptimizer(model, process_group=0, dense=torch.optim.SGD(model.parameters()))
    assert len(list(model.parameters())) == 2


@pytest.mark.parametrize("directly", [False, True])
def test_a_later_group_comes_last_and_keeps_its_state(local, directly):
    def make():
        model = Net(local)
        dense = torch.optim.Adam([model.head.weight])
        optimizer = ps.StoreOptimizer(model, dense=dense)
        (dense if directly else optimizer).add_param_group({"params": model.head.bias, "lr": 0.25})
        return model, optimizer, dense

    model, optimizer, dense = make()
    assert [group.get("table") for group in optimizer.param_groups] == [
        None,
        "users",
        "items",
        None,
    ]
    train(model, optimizer)
    state = optimizer.state_dict()
    assert [group["params"] for group in state["param_groups"]] == [[0], [1], [2], [3]]
    assert state["state"][3]["exp_avg"] is optimizer.state[model.head.bias]["exp_avg"]
    _, resumed, resumed_dense = make()
    resumed.load_state_dict(state)
    torch.testing.assert_close(resumed_dense.state_dict()["state"], dense.state_dict()["state"])
    resumed.param_groups = [group | {"lr": 0.125} for group in resumed.param_groups]
    assert [group["lr"] for group in resumed_dense.param_groups] == [0.125] * 2
    assert [group["lr"] for group in resumed.param_groups] == [0.125] * 4


@pytest.mark.parametrize("has_dense", [False, True])
def test_hooks_run_once_around_both_sides(local, has_dense):
    model, seen = Net(local), []
    dense = torch.optim.SGD(model.parameters()) if has_dense else None
    optimizer = ps.StoreOptimizer(model, dense=dense)
    for kind in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            register = getattr(optimizer, f"register_{kind}_{when}_hook")
            register(lambda *_, name=f"{kind} {when}": seen.append((name, model.users.table.step)))
    optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    train(model, optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    assert [step for _, step in seen] == [0, 1, 1, 1, 1, 1]
    assert len(set(seen)) == 6


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("of", ["optimizer", "model", "later wrapper"])
def test_each_zero_grad_drops_both_sides(local, of, set_to_none):
    ours, stock = twins(local)
    for model, optimizer in ours, stock:
        loss_of(model, 7).backward()
        owners = {"optimizer": optimizer, "model": model, "later wrapper": nn.Sequential(model)}
        owners[of].zero_grad(set_to_none)
        loss_of(model, 0).backward()
        optimizer.step()
    assert_same(ours, stock)


def test_saving_and_restoring_requires_grad_freezes_the_rows_meanwhile(local):
    ours, stock = twins(local)
    for model, optimizer in ours, stock:
        before = {param: param.requires_grad for param in model.parameters()}
        model.requires_grad_(False)
        outer = torch.ones((), requires_grad=True)
        (outer * loss_of(model, 5)).backward()
        for param, flag in before.items():
            param.requires_grad = flag
        loss_of(model, 0).backward()
        optimizer.step()
        model.requires_grad_(False).requires_grad_(True)
        train(model, optimizer)
        model.requires_grad_(False).users.requires_grad_(True)
        train(model, optimizer)
    assert_same(ours, stock)
    assert not ours[0].users.rows_stand_in.requires_grad


def test_freezing_the_stand_in_alone_is_reported(local):
    (model, optimizer), _ = twins(local)
    for param in model.users.parameters():
        param.requires_grad = False
    with pytest.warns(RuntimeWarning, match="'users' are still trained.*on their layer") as said:
        train(model, optimizer)
    assert len(said) == 1
    model.users.requires_grad_(False)
    train(model, optimizer)
    assert model.users.table.step == 3


@pytest.mark.parametrize("swap", [False, True])
def test_the_stand_in_follows_the_models_dtype_and_keeps_a_pending_gradient(local, swap):
    ours, stock = twins(local)
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        for model, optimizer in ours, stock:
            loss_of(model, 0).backward()
            CLIPS["norm"](model, optimizer)
            model.double()
            optimizer.step()
            train(model, optimizer)
            assert {param.dtype for param in model.parameters()} == {torch.float64}
            model.float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_same(ours, stock)
    assert all(param.is_meta for param in ours[0].to("meta").parameters())


def test_autocast_gives_torchs_result(local):
    ours, stock = twins(local)
    for model, optimizer in ours, stock:
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        train(model, optimizer)
    assert_same(ours, stock)


def to_own_device(model, inputs):
    return tuple(ids.to(next(model.parameters()).device) for ids in inputs)


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # Dynamo's, at any break
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method`")  # as torch 2.11 imports Inductor
@pytest.mark.slow
def test_a_compiled_model_clip_and_step_give_torchs_result(local):
    ours, stock = twins(local)
    model = ours[0]
    model.register_forward_pre_hook(to_own_device)
    compiled = torch.compile(model, backend="aot_eager")
    ours[1].step = torch.compile(ours[1].step, backend="eager")
    clip = torch.compile(CLIPS["norm"], backend="eager")
    clip(*ours)  # with no gradient yet
    train(compiled, ours[1], clip=clip, passes=2)
    train(*stock, passes=2)
    assert_same(ours, stock)


def test_the_stand_in_is_in_no_state_and_adds_no_numbers(local):
    model = Net(local)
    state, count = model.state_dict(), sum(param.numel() for param in model.parameters())
    ps.StoreOptimizer(model)
    assert len(list(model.parameters())) == 2
    optimizer = ps.StoreOptimizer(model, dense=torch.optim.SGD(model.parameters()))
    assert len(list(model.parameters())) == 4
    assert sum(param.numel() for param in model.parameters()) == count
    assert model.state_dict().keys() == state.keys()
    model.load_state_dict(state, assign=True)
    assert optimizer.param_groups[1]["params"][0] is model.users.rows_stand_in
    assert model.items.rows_stand_in is model.history.rows_stand_in


def test_a_copy_of_the_model_has_gradients_of_its_own(local):
    ours, stock = twins(local)
    for model, optimizer in ours, stock:
        loss_of(model, 0).backward()
        target = copy.deepcopy(model)
        assert [p.shape for p in target.parameters()] == [p.shape for p in model.parameters()]
        loss_of(target, 1).backward()
        CLIPS["norm"](target, None)
        target.zero_grad()
        optimizer.step()
    assert_same(ours, stock)


@pytest.mark.parametrize("named", [False, True])
def test_a_second_optimizer_of_all_parameters_works_beside_the_first(local, named):
    ours, stock = twins(local)
    parameters = ours[0].named_parameters() if named else ours[0].parameters()
    second = ps.StoreOptimizer(ours[0], dense=torch.optim.SGD(parameters, 0.5))
    for optimizer in second, ours[1], second:
        train(ours[0], optimizer, clip=CLIPS["groups"])
        train(*stock)
    assert_same(ours, stock)


def test_a_model_goes_back_to_two_optimizers(local):
    (model, first), stock = twins(local)
    del first
    rows, dense = ps.StoreOptimizer(model), torch.optim.SGD(model.parameters(), 0.5)
    loss_of(model, 0).backward()
    rows.clip_grad_norm_(model.parameters(), 0.1)
    dense.step()
    rows.step()
    train(*stock, [0])
    assert_same((model,), stock)


def test_without_dense_its_groups_can_be_unscaled_and_clipped(local):
    model, stock = Net(local), Net(local).as_stock()
    sides = (model, ps.StoreOptimizer(model)), (stock, torch.optim.SGD(stock.rows(), 0.5))
    for net, optimizer in sides:
        scaler = torch.amp.GradScaler("cpu")
        for step, weight in enumerate([1, 1e38, 1]):
            optimizer.zero_grad()
            scaler.scale(weight * loss_of(net, step)).backward()
            scaler.unscale_(optimizer)
            CLIPS["groups"](net, optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert model.users.table.step == 2
    assert_same(*sides)


def test_a_model_and_its_optimizer_are_freed_without_the_collector(local):
    ours, _ = twins(local)
    train(*ours)
    gc.disable()
    try:
        left = [weakref.ref(x) for x in (*ours, ours[0].users, ours[0].users.rows_stand_in)]
        del ours
        assert [ref() for ref in left] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_optimizer_keeps_its_state_and_says_that_it_cannot_step(local, clone):
    (model, optimizer), _ = twins(local, torch.optim.Adam)
    train(model, optimizer)
    torch.save(clone(optimizer).state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    torch.testing.assert_close(state["state"], optimizer.state_dict()["state"])
    with pytest.raises(RuntimeError, match="has no tables to step"):
        clone(optimizer).step()
