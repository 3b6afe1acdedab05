"""Times small MLP ensembles against JAX's `jit(vmap(...))` with optax, and prints Markdown.

    python benchmarks/against_jax.py                 every row
    python benchmarks/against_jax.py critic-1 mlp    only these
    python benchmarks/against_jax.py --seconds 0     a check that it runs

Both sides get the same float32 weights and one shared input. A step is zero_grad, forward, loss,
backward and Adam; JAX's is one jitted function whose weights and state are donated. Each call waits
for its result. JAX runs with its weights as [in, out] and as [out, in], and the faster counts.

Contenders take turns of 50 ms, each after a pause in which the last one's threads stop spinning.
A ratio is of medians from this one run. JAX uses every core, so give it as many as `--threads`.
"""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from harness import header, row
from speed import inference, mlp, training
from torch import nn

from parallel_nets import Ensemble, optim

# name: (widths, n, B)
WORKLOADS = {
    "critic-256": ((23, 256, 256, 1), 10, 256),
    "critic-1": ((23, 256, 256, 1), 10, 1),
    "twin-256": ((23, 256, 256, 1), 2, 256),
    "mlp": ((8, 50, 50, 2), 50, 32),
    "actor": ((17, 64, 64, 6), 8, 64),
}
FORMS = ("Sequential", "hand-written")
RATE = 1e-5


class HandWritten(nn.Module):
    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self.first, self.second, self.head = layers[::2]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.relu(self.first(x))
        return self.head(nn.functional.relu(self.second(x)))


def in_jax(models: list[nn.Sequential], x: torch.Tensor, equation: str) -> list[Callable]:
    """The forward pass and the step. `equation` is a layer's product, and so its layout."""

    def stacked(layers: tuple[nn.Linear, ...]) -> tuple[jax.Array, jax.Array]:
        weight = np.stack([layer.weight.detach().numpy() for layer in layers])
        bias = np.stack([layer.bias.detach().numpy() for layer in layers])
        return jnp.array(weight.swapaxes(1, 2) if ",io" in equation else weight), jnp.array(bias)

    def member(layers: list, x: jax.Array) -> jax.Array:
        for k, (weight, bias) in enumerate(layers):
            x = jnp.einsum(equation, jax.nn.relu(x) if k else x, weight) + bias
        return x

    forward, adam = jax.vmap(member, in_axes=(0, None)), optax.adam(RATE)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(weights: list, state: object, x: jax.Array) -> tuple:
        loss, grads = jax.value_and_grad(lambda w: jnp.square(forward(w, x) - 1).mean())(weights)
        changes, state = adam.update(grads, state)
        return optax.apply_updates(weights, changes), state, loss

    fixed, weights = ([*map(stacked, zip(*(m[::2] for m in models), strict=True))] for _ in "ab")
    held, given, compiled = [weights, adam.init(weights)], jnp.array(x.numpy()), jax.jit(forward)

    def step() -> jax.Array:
        *held[:], loss = update(*held, given)
        return loss.block_until_ready()

    return [lambda: compiled(fixed, given).block_until_ready(), step]


def measure(widths: tuple[int, ...], n: int, batch: int, seconds: float) -> list[dict[str, float]]:
    """The forward and the training times, in microseconds."""
    models, x = [mlp(*widths) for _ in range(n)], torch.randn(batch, widths[0])
    calls = {layout: in_jax(models, x, layout) for layout in ("bi,io->bo", "bi,oi->bo")}
    ensembles = Ensemble(models), Ensemble(map(HandWritten, models))
    for ensemble, (forward, _) in itertools.product(ensembles, calls.values()):
        expected = torch.tensor(np.array(forward())).transpose(0, 1)
        torch.testing.assert_close(inference(ensemble, x)(), expected, atol=1e-4, rtol=1e-4)
    for form, ensemble in zip(FORMS, ensembles, strict=True):
        calls[form] = [inference(ensemble, x), training(ensemble, optim.Adam(ensemble, RATE), x)]
    phases, turn_s = [], 0.05 if seconds else 0
    for k in range(2):
        turns = {name: harness.burst(c[k], turn_s, pause_s=turn_s / 2) for name, c in calls.items()}
        times = {name: 1e6 * s for name, s in harness.race(turns, seconds=seconds).items()}
        ours = {form: times.pop(form) for form in FORMS}
        phases.append(ours | {"JAX": min(times.values())})
    return phases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=5.0, help="for each comparison")
    parser.add_argument("--threads", type=int, default=2)
    args = harness.parse(parser, WORKLOADS)
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, JAX {jax.__version__}, {args.threads} threads")
    columns = [f"{p}: {c}" for p in ("forward", "step") for c in ("us", "JAX", "speed-up")]
    header("Workload", "Form", *columns)
    ratios = []
    for name in args.names:
        phases = measure(*WORKLOADS[name], args.seconds)
        for form in FORMS:
            ratios.append([times["JAX"] / times[form] for times in phases])
            cells = [
                (f"{times[form]:.0f}", f"{times['JAX']:.0f}", f"{ratio:.2f}x")
                for times, ratio in zip(phases, ratios[-1], strict=True)
            ]
            row(name, form, *cells[0], *cells[1])
    for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        forward, step = (f"{summary(column):.2f}x" for column in zip(*ratios, strict=True))
        row(label, "", "", "", forward, "", "", step)


if __name__ == "__main__":
    main()
