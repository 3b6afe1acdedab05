"""The model: n-gram rows from param-store, an LSTM from lstm-ops, and parallel-nets' heads."""

import math

import numpy as np
import torch
from torch import Tensor, nn

import lstm_ops
import param_store
from next_token._corpus import ORDERS, ngram_ids
from parallel_nets import EncodingNetwork, identity
from spec_core import TensorSpec

_ROW_WIDTH = 64
_UNITS = 128
_HEADS = 4
_DROPOUT = 0.1
_ROW_LEARNING_RATE = 0.1
# From zero, Adagrad takes a full step at the first sight of an n-gram, and memorises the rare ones.
_DAMPING = 3e-4
_TEMPERATURE = 0.8

State = tuple[Tensor, Tensor]


class Model(nn.Module):
    def __init__(self, store: param_store.Store, classes: int, seed: int) -> None:
        super().__init__()
        optimizer = param_store.optim.Adagrad(
            _ROW_LEARNING_RATE, initial_accumulator_value=_DAMPING
        )
        self.table = store.table("ngrams", dim=_ROW_WIDTH, optimizer=optimizer, seed=seed)
        self.embedding = param_store.EmbeddingBag(self.table, mode="sum")
        self.dropout = nn.Dropout(_DROPOUT)
        self.lstm = lstm_ops.LSTM(_ROW_WIDTH, _UNITS, batch_first=True)
        self.heads = EncodingNetwork(
            TensorSpec((_UNITS,)),
            last_layer_size=classes,
            last_activation=identity,
            last_kernel_initializer=_like_linear,
        ).make_parallel(_HEADS)

    def forward(self, ids: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """From ids [B, T, ORDERS], each head's log-probabilities [B * T, heads, classes]."""
        rows = self.embedding(ids.view(-1, ORDERS)).view(*ids.shape[:2], _ROW_WIDTH)
        hidden, new_state = self.lstm(self.dropout(rows), state)
        logits, _ = self.heads(hidden.reshape(-1, _UNITS))
        return logits.log_softmax(-1), new_state

    def losses(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Nats for each target under the mean of the heads' probabilities; 0 where it is -1."""
        targets = targets.view(-1, 1, 1)
        chosen = self(ids)[0].gather(2, targets.clamp(min=0).expand(-1, _HEADS, 1))
        nats: Tensor = math.log(_HEADS) - chosen.logsumexp(1, keepdim=True)
        return (nats * (targets >= 0)).view(-1)

    @torch.no_grad()
    def sample(self, alphabet: bytes, prompt: bytes, length: int, seed: int) -> bytes:
        """`length` bytes to follow `prompt`. Call it in `eval()`."""
        generator = torch.Generator().manual_seed(seed)
        text, read, state = prompt, 0, None
        for _ in range(length):
            ids = ngram_ids(np.frombuffer(text, np.uint8), read, len(text) - read)
            heads, state = self(torch.from_numpy(ids)[None], state)
            scores = heads[-1, :, : len(alphabet)].logsumexp(0) / _TEMPERATURE
            choice = int(torch.multinomial(scores.softmax(0), 1, generator=generator))
            text, read = text + alphabet[choice : choice + 1], len(text)
        return text[len(prompt) :]


def _like_linear(weight: Tensor) -> None:
    nn.init.uniform_(weight, -(_UNITS**-0.5), _UNITS**-0.5)
