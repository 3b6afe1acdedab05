"""`compare`: what `accelerate` does to the results and the speed of a user's model."""

from typing import Any

from torch import nn

from lstm_ops._accelerate import accelerate
from lstm_ops._modules.accelerated import TORCH_CLASSES
from spec_core.comparing.differences import difference, worst
from spec_core.comparing.generators import aside, seeded
from spec_core.comparing.models import Run, copy_of, rows
from spec_core.comparing.report import Comparison
from spec_core.comparing.trial import Trial


def compare(model: nn.Module, /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `model(*args, **kwargs)` on two copies, one accelerated. Print the result."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not any(isinstance(module, TORCH_CLASSES) for module in model.modules()):
        raise ValueError(
            "model must hold one of torch's nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell and nn.GRUCell, "
            f"got {type(model).__module__.partition('.')[0]}'s {type(model).__name__} with none"
        )

    def prepared(*, enabled: bool, checked: bool = False) -> tuple[nn.Module, Run]:
        own, own_args, own_kwargs = copy_of((model, args, kwargs), "model and its arguments")
        accelerate(own, enabled=enabled)
        for layer in own.modules():
            if checked and isinstance(layer, nn.RNNBase):
                layer.dropout = 0  # our masks are not torch's
        return own, Run(lambda: own(*own_args, **own_kwargs), own.parameters())

    with aside():
        trial = Trial([model], lambda: prepared(enabled=False)[1])
        ours, theirs = (prepared(enabled=on, checked=True)[1] for on in (True, False))
        forward = difference(seeded(ours.forward), seeded(theirs.forward), "output")
        pair = [prepared(enabled=on, checked=True) for on in (True, False)]
        outputs = [seeded(run.train) for _, run in pair]
        grads = [{name: p.grad for name, p in own.named_parameters()} for own, _ in pair]
        training = worst(
            difference(outputs[0], outputs[1], "output"), difference(grads[0], grads[1], "gradient")
        )
        forward, training = trial.judged(forward), trial.judged(training)
        trains = pair[1][1].has_gradients
        del pair, outputs, grads
        ours, theirs = (prepared(enabled=on)[1] for on in (True, False))
        return Comparison(rows(ours, {"torch": theirs}, forward, training if trains else None))
