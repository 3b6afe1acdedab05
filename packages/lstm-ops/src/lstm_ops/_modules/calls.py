"""How our modules, trainable or frozen, are called."""

from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ops._backends import choice
from lstm_ops._backends.cuda import cudnn_stack
from lstm_ops._base import checks, reparametrised
from lstm_ops._base.cell import KINDS
from lstm_ops._base.problem import Settings, Weights, in_torch_order
from lstm_ops._modules.opacus import RefusesOpacus
from lstm_ops._run import direct
from lstm_ops._run.stack import Stack


class LayerStack(RefusesOpacus, Settings):
    _kind = "LSTM"  # among `KINDS`
    _frozen = False  # then the weights are buffers
    # For each layer and direction, the attribute behind each field of `Weights`, or None.
    _names: list[list[str | None]]

    def flatten_parameters(self) -> None:
        """On CUDA, moves the weights into the one buffer that cuDNN reads, as torch's layers do.

        Construction and `to` do it already. Weights that lie elsewhere are copied in each call.
        """
        if any(own is not None and own.is_cuda for own in self._parameters.values()):
            weights = in_torch_order(*self._weights())
            if plan := choice.plan_stack(KINDS[self._kind], self, weights, weights[0].dtype):
                cudnn_stack.flatten(plan, weights)

    def extra_repr(self) -> str:
        usual: dict[str, Any] = {"num_layers": 1, "bias": True, "cell_clip": None}
        usual |= {"zoneout": (0,) * len(KINDS[self._kind].states)}
        given = {name: getattr(self, name) for name in list(Settings.__annotations__)[2:]}
        changed = [f"{k}={value}" for k, value in given.items() if value != usual.get(k, 0)]
        changed += ["nonlinearity='relu'"] * (self._kind == "RNN_RELU")
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])

    def _weights(self) -> list[Weights]:
        own = self._held()
        return [
            Weights._make([n and (own[n] if n in own else getattr(self, n)) for n in names])
            for names in self._names
        ]

    def _held(self) -> dict[str, Any]:
        return self._buffers if self._frozen else reparametrised.plain_parameters(self)

    def _like(self, weights: list[Weights]) -> Tensor:
        return weights[0].w_ih

    def _run(self, input: Any, hx: Any, lengths: Any, reset: Any, return_cells: bool) -> Any:
        training = self.training
        if not (
            lengths is not None or reset is not None or return_cells or self.bidirectional
            or self.cell_clip is not None or any(self.zoneout)
            or (training and (self.dropout or self.recurrent_dropout))
        ) and (results := direct.run(
            self._kind, self.input_size, self.hidden_size, self.batch_first, False,
            self._buffers if self._frozen else self._held(), self._names, input, hx,
        )):  # fmt: skip
            return results
        weights = self._weights()
        stack = Stack(KINDS[self._kind], self, training, weights, self._like(weights), self._frozen)
        return stack.run(input, hx, lengths, reset, return_cells)


class CalledAsLSTM(LayerStack):
    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        lengths: checks.Lengths | None = None,
        reset: Tensor | PackedSequence | None = None,
        return_cells: bool = False,
    ) -> Any:
        """Returns `output, (h_n, c_n)` as `nn.LSTM` does.

        `lengths` gives each row's steps: its output is zero from there on, and its final state is
        the one that it had reached. `reset`, shaped like `input` without the last axis, zeroes a
        row's state before the marked steps. `return_cells` adds a third result, the last layer's
        cell state at every step, laid out like `output`.
        """
        return LayerStack._run(self, input, hx, lengths, reset, return_cells)


class CalledAsGRU(LayerStack):
    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: checks.Lengths | None = None,
        reset: Tensor | PackedSequence | None = None,
    ) -> Any:
        """Returns `output, h_n` as torch's layer does. `lengths` and `reset` are as `LSTM`'s."""
        return LayerStack._run(self, input, hx, lengths, reset, False)
