"""Opacus is refused, and the manual's recipe gives the gradients that Opacus' own layer gives."""

import re
from pathlib import Path

import pytest
import torch
from opacus import GradSampleModule, PrivacyEngine
from opacus.layers import DPLSTM
from opacus.validators import ModuleValidator
from torch import nn
from torch.utils.data import DataLoader

import lstm_ops

PAGE = Path(__file__).parents[3] / "docs" / "lstm-ops" / "recipes.md"

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")


def make_private(model):
    return PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters()),
        data_loader=DataLoader(torch.randn(6, 5, 4), batch_size=3),
        noise_multiplier=1,
        max_grad_norm=1,
    )[0]


@pytest.mark.parametrize("is_accelerated", [False, True])
@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_make_private_names_the_layer_and_the_way_out(name, is_accelerated):
    layer = lstm_ops.accelerate(getattr(nn if is_accelerated else lstm_ops, name)(4, 8))
    with pytest.raises(TypeError, match=f"lstm_ops' {name}, since its hooks need its own DPLSTM"):
        make_private(nn.Sequential(layer))


def test_the_validator_fixes_a_model_that_is_no_longer_accelerated():
    model = lstm_ops.accelerate(nn.Sequential(nn.LSTM(4, 8)))
    fixed = ModuleValidator.fix(lstm_ops.accelerate(model, enabled=False))
    assert type(make_private(fixed)._module[0]) is DPLSTM


def test_a_subclass_that_gives_one_tensor_gets_its_gradients():
    class LastStep(lstm_ops.LSTM):
        def forward(self, input):
            return super().forward(input)[0][:, -1]

    layer, inputs = LastStep(4, 8, batch_first=True), torch.randn(3, 5, 4)
    weight = layer.weight_hh_l0
    expected = [torch.autograd.grad(layer(x[None]).sum(), weight)[0] for x in inputs]
    GradSampleModule(nn.Sequential(layer), loss_reduction="sum")(inputs).sum().backward()
    torch.testing.assert_close(weight.grad_sample, torch.stack(expected))


def test_the_recipe_equals_opacus_on_its_own_layer():
    section = PAGE.read_text(encoding="utf-8").partition("## Opacus")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], recipe := {})
    theirs = DPLSTM(8, 16, batch_first=True)
    theirs.load_state_dict(recipe["lstm"].state_dict())
    output, _ = GradSampleModule(theirs)(recipe["inputs"])
    (output[:, -1] - recipe["targets"]).square().mean().backward()
    expected = {name: getattr(theirs, name).grad_sample for name in recipe["per_sample"]}
    torch.testing.assert_close(recipe["per_sample"], expected)
