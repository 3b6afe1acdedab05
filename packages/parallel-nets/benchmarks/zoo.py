"""Times recurrent members, and models that gain little from batching, against a loop by hand.

    python benchmarks/zoo.py                    every row
    python benchmarks/zoo.py resnet wide-lstm   only these
    python benchmarks/zoo.py --seconds 0        a check that it runs

Everything is eager float32. The loop is over torch's own modules, with one fused Adam for all of
them, and ours trains with `parallel_nets.optim.Adam`. A forward pass is in eval mode without
gradients. A step is zero_grad, forward, loss, backward and Adam, in training mode. The contenders
take turns, and a ratio is of medians from this one run. The rows on lstm-ops need that package.
"""

import argparse
import copy
import functools
import importlib.util
import warnings
from collections.abc import Callable

import harness
import torch
from harness import header, row
from torch import Tensor, nn

from parallel_nets import Ensemble, PerMember, optim


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        first, second = conv_norm(inputs, outputs, 3, stride), conv_norm(outputs, outputs, 3)
        self.body = nn.Sequential(*first, nn.ReLU(inplace=True), *second)
        self.shortcut = nn.Sequential(*conv_norm(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def resnet18() -> nn.Module:
    stem = [*conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(*stem, *map(BasicBlock, widths, widths[1:]), *classifier(512))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide = inputs * expansion
        widen = [*conv_norm(inputs, wide, 1), nn.ReLU6(inplace=True)] if expansion > 1 else []
        depthwise = [*conv_norm(wide, wide, 3, stride, wide), nn.ReLU6(inplace=True)]
        self.body = nn.Sequential(*widen, *depthwise, *conv_norm(wide, outputs, 1))
        self.adds = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.adds else self.body(x)


def mobilenet_v2() -> nn.Module:
    layers, inputs = [*conv_norm(3, 32, 3, 2), nn.ReLU6(inplace=True)], 32
    stages = zip((16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), strict=True)
    for (outputs, count), stride in zip(stages, (1, 2, 2, 2, 1, 2, 1), strict=True):
        for k in range(count):
            expansion = 1 if outputs == 16 else 6
            layers.append(InvertedResidual(inputs, outputs, 1 if k else stride, expansion))
            inputs = outputs
    last = [*conv_norm(inputs, 1280, 1), nn.ReLU6(inplace=True)]
    return nn.Sequential(*layers, *last, *classifier(1280))


def transformer() -> nn.Module:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers, nn.Linear(256, 10))


class Recurrent(nn.Module):
    """A recurrent layer and a linear head. Given a state, it returns the next one too."""

    def __init__(self, kind: type, inputs: int, units: int, layers: int = 1) -> None:
        super().__init__()
        self.core, self.head = kind(inputs, units, layers), nn.Linear(units, 4)

    def forward(self, x: Tensor, state: tuple | None = None) -> Tensor | tuple:
        y, last = self.core(x, state)
        return self.head(y) if state is None else (self.head(y), last)


class Branching(nn.Module):
    """It reads a tensor into Python, so it has to loop."""

    def __init__(self) -> None:
        super().__init__()
        self.a, self.b, self.c = nn.Linear(17, 64), nn.Linear(64, 64), nn.Linear(64, 6)

    def forward(self, x: Tensor) -> Tensor:
        h = self.a(x).tanh()
        if h.abs().max() > 0.5:
            h = h / 2
        return self.c(self.b(h).tanh())


# name: (model, input shape)
ZOO = {
    "resnet": (resnet18, (8, 3, 64, 64)),
    "mobilenet": (mobilenet_v2, (8, 3, 64, 64)),
    "transformer": (transformer, (8, 32, 256)),
    "wide-lstm": (functools.partial(Recurrent, nn.LSTM, 8, 128), (64, 32, 8)),
    "deep-lstm": (functools.partial(Recurrent, nn.LSTM, 128, 512, 2), (16, 8, 128)),
    "must-loop": (Branching, (64, 17)),
}
SIZES = (2, 8)
# name: (torch's layer, whether it is accelerated and not replaced, n, steps, rows). A single step
# is inference with a carried state, and the others are training steps.
ON_LSTM_OPS = {
    "lstm-ops": (nn.LSTM, False, 16, 32, 16),
    "accelerated": (nn.LSTM, True, 16, 32, 16),
    "gru-ops": (nn.GRU, False, 16, 32, 16),
    "lstm-ops-1": (nn.LSTM, False, 64, 1, 1),
    "accelerated-1": (nn.LSTM, True, 64, 1, 1),
}
INPUTS, UNITS = 8, 64


def looped(models: nn.ModuleList) -> Callable:
    return lambda x: torch.stack([model(x) for model in models], 1)


def training(forward: Callable, optimizer: torch.optim.Optimizer, x: Tensor) -> Callable:
    def step() -> None:
        optimizer.zero_grad()
        (forward(x) - 1).square().mean().backward()
        optimizer.step()

    return step


def medians_ms(ours: Callable, loop: Callable, seconds: float) -> tuple[float, float]:
    """Calls of over 20 ms outlast the cache anyway, so each of their turns is a single one."""
    calls = {"ours": ours, "loop": loop}
    first_s = min(harness.timed(call) for call in calls.values())
    times, untimed = (3, 1) if seconds and first_s < 0.02 else (1, 0)
    turns = {name: harness.repeated(call, times, untimed=untimed) for name, call in calls.items()}
    found = harness.race(turns, rounds=5 if seconds else 1, seconds=seconds, warm_up=bool(seconds))
    return 1e3 * found["ours"], 1e3 * found["loop"]


def forward_ms(ensemble: Ensemble, models: nn.ModuleList, x: Tensor, seconds: float) -> tuple:
    ours, loop = ensemble.eval(), looped(models.eval())
    with torch.no_grad():
        torch.testing.assert_close(ours(x), loop(x), atol=1e-4, rtol=1e-4)
        return medians_ms(lambda: ours(x), lambda: loop(x), seconds)


def step_ms(ensemble: Ensemble, models: nn.ModuleList, x: Tensor, seconds: float) -> tuple:
    fused = torch.optim.Adam(models.parameters(), lr=1e-5, fused=True)
    ours = training(ensemble.train(), optim.Adam(ensemble, lr=1e-5), x)
    return medians_ms(ours, training(looped(models.train()), fused, x), seconds)


@torch.no_grad()
def carried_ms(ensemble: Ensemble, models: nn.ModuleList, x: Tensor, seconds: float) -> tuple:
    n, rows = len(models), x.shape[1]
    stacked = (torch.zeros(1, n, rows, UNITS),) * 2
    states = [(torch.zeros(1, rows, UNITS),) * 2] * n

    def ours() -> Tensor:
        nonlocal stacked
        y, stacked = ensemble(x, PerMember(stacked))
        return y

    def loop() -> Tensor:
        nonlocal states
        ys, states = zip(
            *[model(x, s) for model, s in zip(models, states, strict=True)], strict=True
        )
        return torch.stack(ys, 1)

    ensemble.eval()
    models.eval()
    for _ in range(3):
        torch.testing.assert_close(ours(), loop(), atol=1e-4, rtol=1e-4)
    return medians_ms(ours, loop, seconds)


def cells(ours: float, loop: float) -> list[str]:
    return [f"{ours:.3f}", f"{loop:.3f}", f"{loop / ours:.2f}x"]


def zoo_table(names: list[str], sizes: list[int], seconds: float) -> None:
    columns = [f"{p}: {c}" for p in ("forward", "step") for c in ("ms", "loop", "speed-up")]
    header("Model", "n", *columns)
    ratios = []
    for name in names:
        factory, shape = ZOO[name]
        for n in sizes:
            models, x = nn.ModuleList(factory() for _ in range(n)), torch.randn(shape)
            ensemble = Ensemble(models)
            phases = [measure(ensemble, models, x, seconds) for measure in (forward_ms, step_ms)]
            row(name, n, *cells(*phases[0]), *cells(*phases[1]))
            ratios.append([loop / ours for ours, loop in phases])
    forward, step = (f"{min(column):.2f}x" for column in zip(*ratios, strict=True))
    row("worst", "", "", "", forward, "", "", step)


def lstm_ops_table(names: list[str], seconds: float) -> None:
    import lstm_ops

    header("Members on lstm-ops", "n", "T", "B", "Work", "ms", "loop", "speed-up")
    for name in names:
        kind, accelerated, n, steps, rows = ON_LSTM_OPS[name]
        models = nn.ModuleList(Recurrent(kind, INPUTS, UNITS) for _ in range(n))
        members, x = copy.deepcopy(models), torch.randn(steps, rows, INPUTS)
        for member, model in zip(members, models, strict=True):
            if accelerated:
                lstm_ops.accelerate(member)
            else:
                member.core = getattr(lstm_ops, kind.__name__)(INPUTS, UNITS)
                member.load_state_dict(model.state_dict())
        ensemble = Ensemble(members)
        torch.testing.assert_close(ensemble(x), looped(models)(x), atol=1e-4, rtol=1e-4)
        work, measure = ("step", step_ms) if steps > 1 else ("forward", carried_ms)
        row(name, n, steps, rows, work, *cells(*measure(ensemble, models, x, seconds)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=2.0, help="for each comparison")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--members", type=int, action="append", help=f"the zoo's n, or {SIZES}")
    args = harness.parse(parser, [*ON_LSTM_OPS, *ZOO])
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", ".*Branching", RuntimeWarning)  # that it loops is the point
    print(f"torch {torch.__version__}, {args.threads} threads")
    if names := [name for name in args.names if name in ON_LSTM_OPS]:
        if importlib.util.find_spec("lstm_ops"):
            lstm_ops_table(names, args.seconds)
        else:
            print(f"\nlstm-ops is not installed, so these are left out: {', '.join(names)}")
    if names := [name for name in args.names if name in ZOO]:
        zoo_table(names, args.members or (SIZES if args.seconds else SIZES[:1]), args.seconds)


if __name__ == "__main__":
    main()
