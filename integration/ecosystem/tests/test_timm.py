"""timm's image models, with random weights."""

import pytest
import timm
import torch
from comparing import assert_same_gradients, stacked, unbatched

from parallel_nets import Ensemble

MODELS = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {},
    "test_vit": {"img_size": 32},
}


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_three_models_run_as_one(name, is_training):
    models = [timm.create_model(name, num_classes=5, **MODELS[name]) for _ in range(3)]
    dtype = torch.float64 if is_training else torch.float32  # batch norm magnifies rounding
    models = [model.train(is_training).to(dtype) for model in models]
    ensemble, images = Ensemble(models), torch.randn(8, 3, 32, 32, dtype=dtype)
    actual, expected = ensemble(images), stacked([model(images) for model in models])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert_same_gradients(ensemble, models, actual, expected)
    for index, model in enumerate(models):  # with the running statistics
        torch.testing.assert_close(ensemble.member(index).state_dict(), model.state_dict())
    looped = unbatched(ensemble)
    assert not looped or "faster one member at a time" in looped[""]
