import torch


def stacked(outputs):
    """The members' tensors, or tuples of them, with the members on axis 1."""
    if isinstance(outputs[0], tuple):
        return tuple(map(stacked, zip(*outputs, strict=True)))
    return None if outputs[0] is None else torch.stack(list(outputs), 1)


def assert_same_gradients(ensemble, models, actual, expected):
    weights = torch.randn_like(expected)
    for module in (ensemble, *models):
        module.zero_grad()
    (actual * weights).sum().backward()
    (expected * weights).sum().backward()
    reached = [name for name, p in models[0].named_parameters() if p.grad is not None]
    assert reached
    for name in reached:
        lone = torch.stack([model.get_parameter(name).grad for model in models])
        torch.testing.assert_close(ensemble.get_parameter(name).grad, lone, atol=1e-4, rtol=1e-4)


def unbatched(ensemble):
    plan = ensemble.plan()
    assert not any(row.reason.startswith("expected") for row in plan)
    return {row.name: row.reason for row in plan if row.method != "batched"}
