"""Models of many kinds, each with the shapes of its inputs."""

import collections
import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

Pair = collections.namedtuple("Pair", "mean spread")


def mlp(*middle):
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.ReLU(inplace=True), nn.Linear(8, 2))


class Custom(nn.Module):
    """A module whose forward is `body(self, *args)`."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.body(self, *args)


def around(body):
    return lambda: Custom(body, a=nn.Linear(5, 5), b=nn.Linear(5, 5))


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(7, 8), nn.Linear(8, 1)
        self.log_scale = nn.Parameter(torch.randn(()))

    def forward(self, obs, action, gain=1.0):
        h = F.relu(self.hidden(torch.cat([obs, action], dim=-1)))
        q = self.head(h).squeeze(-1) * self.log_scale.exp() * gain
        return {"q": q, "more": [Pair(q.mean(), h.std(1)), None], "obs": obs}


class Block(nn.Module):
    def __init__(self, a, b, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b)
        self.conv2, self.bn2 = nn.Conv2d(b, b, 3, 1, 1, bias=False), nn.BatchNorm2d(b)
        self.relu = nn.ReLU(inplace=True)
        self.skip = nn.Conv2d(a, b, 1, stride) if a != b else nn.Identity()

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.skip(x)
        return self.relu(y)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.MaxPool2d(2))
        self.blocks = nn.Sequential(Block(4, 4, 1), Block(4, 10, 2), nn.AdaptiveAvgPool2d(2))
        self.fc = nn.Linear(40, 3)

    def forward(self, x):
        x = self.blocks(self.stem(x))
        return self.fc(x.view(x.size(0), -1))


class TiedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(6, 8, padding_idx=0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(8, 6, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool).triu(1), persistent=False)

    def forward(self, ids):
        return self.head(self.encoder(self.embed(ids), self.mask))


class Linked(nn.Module):
    """It reaches its layers through a plain list and a bound method, and has a plain tensor."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(5, 5), nn.Linear(5, 5)
        self.again = self.a
        self.order, self.run = [self.b, self.a], self.through
        self.features = torch.randn(5, dtype=torch.float64)

    def through(self, x):
        return functools.reduce(lambda y, layer: layer(y).tanh(), self.order, x)

    def forward(self, x):
        return self.again(self.run(x * self.features))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.up(x) if x.sum() > 0 else self.down(x)


class Average(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        if self.in_place:
            self.mean.mul_(0.9).add_(0.1 * x.detach().mean(0))
        else:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def attend(self, x, memory):
    padding = torch.arange(memory.shape[1]).expand(len(x), -1) > 1
    plain, _ = self.attention(x, memory, memory, padding, need_weights=False)
    return plain, self.attention(x, memory, memory, padding)


def fill(self, x):
    out = torch.zeros(len(x), 5, dtype=x.dtype)
    out[:, :2] = self.a(x)[:, :2]
    return self.b(out)


def write_through_view(self, x):
    y = self.a(x)
    y.view(-1).mul_(2)
    return y


def swallow(self, x):
    try:
        return self.a(x) * self.b(x).detach().sum().item()
    except RuntimeError:
        return x


def add_to_shared(self, x):
    x = x * 1
    x += self.a.bias
    return x


def write_through_flatten(self, x):
    y = self.a(x)
    y.flatten().mul_(2)
    return y


def write_to_contiguous_copy(self, x):
    y = self.a(x)
    return y + y.t().contiguous().mul_(2).t()


def shrink_weight(self, x):
    self.a.weight.data.mul_(0.9)
    return self.a(x)


def shrink_weight_and_branch(self, x):
    y = shrink_weight(self, x)
    return y if y.sum() > 0 else -y


def replace_weight(self, x):
    self.a.weight.data = self.a.weight.data * 0.9
    return self.a(x)


def wrapped(module):
    return lambda: mlp(module())


IDS = "ids"
# name: (factory, the shape of each input without its batch axis)
BATCHED = {
    "mlp": (lambda: mlp(nn.Tanh(), nn.LayerNorm(8), nn.GELU("tanh"), nn.LeakyReLU(0.2)), [(5,)]),
    "mlp_on_sequences": (mlp, [(2, 5)]),
    "no_bias": (lambda: nn.Sequential(*[nn.Linear(5, 5, False) for _ in "ab"]), [(5,)]),
    "critic": (Critic, [(5,), (2,)]),
    "resnet": (ResNet, [(3, 8, 8)]),
    "transformer": (TiedLanguageModel, [IDS]),
    "linked": (Linked, [(5,)]),
    "cnn": (lambda: nn.Sequential(nn.Conv2d(2, 3, (3, 2), 2, (1, 0)), nn.Flatten()), [(2, 6, 7)]),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, padding="same", dilation=2, groups=2), [(4, 9)]),
    "conv2d_reflect": (lambda: nn.Conv2d(2, 9, 3, 1, 1, padding_mode="reflect"), [(2, 5, 5)]),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), [(2, 3, 3, 3)]),
    "conv_transpose": (lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, groups=2), [(4, 3, 3)]),
    "batch_norm": (wrapped(lambda: nn.BatchNorm1d(8)), [(5,)]),
    "batch_norm_first": (lambda: nn.BatchNorm1d(5), [(5, 2)]),
    "batch_norm_cumulative": (wrapped(lambda: nn.BatchNorm1d(8, momentum=None)), [(5,)]),
    "batch_norm_bare": (wrapped(lambda: nn.BatchNorm1d(8, 1e-5, 0.1, False, False)), [(5,)]),
    "instance_norm": (lambda: nn.InstanceNorm1d(4, 1e-5, 0.1, True, True), [(4, 6)]),
    "group_norm": (lambda: nn.GroupNorm(2, 4), [(4, 3, 2)]),
    "rms_norm": (lambda: nn.RMSNorm((2, 5)), [(2, 5)]),
    "prelu": (wrapped(lambda: nn.PReLU(8)), [(5,)]),
    "embedding": (lambda: nn.Embedding(6, 3, padding_idx=2, scale_grad_by_freq=True), [IDS]),
    "embedding_max_norm": (lambda: nn.Embedding(6, 3, max_norm=1.0, sparse=True), [IDS]),
    "lstm": (lambda: nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True), [(4, 5)]),
    "lstm_projected": (lambda: nn.LSTM(5, 6, proj_size=2), [(4, 5)]),
    "lstm_unbatched": (lambda: nn.LSTM(5, 6, bias=False), [(5,)]),
    "gru": (lambda: nn.GRU(5, 6, 2, bidirectional=True), [(4, 5)]),
    "rnn": (lambda: nn.RNN(5, 6, nonlinearity="relu"), [(4, 5)]),
    "gru_cell": (lambda: nn.GRUCell(5, 6), [(5,), (6,)]),
    "lstm_cell": (lambda: nn.LSTMCell(5, 6), [(5,)]),
    "rnn_cell": (lambda: nn.RNNCell(5, 6, bias=False), [(5,), (6,)]),
    "attention": (
        lambda: Custom(attend, attention=nn.MultiheadAttention(8, 2, batch_first=True)),
        [(4, 8), (3, 8)],
    ),
    "sdpa": (
        around(lambda m, x: F.scaled_dot_product_attention(m.a(x), x, m.b(x), is_causal=True)),
        [(4, 5)],
    ),
    "buffer_in_place": (wrapped(lambda: Average(True)), [(5,)]),
    "matmul": (
        around(lambda m, x: torch.einsum("bi,ij->bj", x @ m.a.weight.T, m.b.weight)),
        [(5,)],
    ),
}


def in_the_middle(body):
    return wrapped(lambda: Custom(body, a=nn.Linear(8, 8)))


# name: (factory, the first layer that is not fully batched)
LOOPED = {
    "branch": (wrapped(Gate), "1"),
    "branch_after_batch_norm": (lambda: mlp(nn.BatchNorm1d(8), Average(True), Gate()), "3"),
    "buffer_replaced": (wrapped(lambda: Average(False)), "1"),
    "custom_function": (in_the_middle(lambda m, x: Reverse.apply(m.a(x))), "1"),
    "checkpoint": (in_the_middle(lambda m, x: checkpoint(m.a, x, use_reentrant=False)), "1"),
    "unknown_function": (in_the_middle(lambda m, x: torch.cummax(m.a(x), 1)[0] * 1), "1"),
    "boolean_mask": (in_the_middle(lambda m, x: x * m.a(x)[x > 0].sum()), "1"),
    "spectral_norm": (lambda: mlp(nn.utils.spectral_norm(nn.Linear(8, 8))), ""),
    "weight_norm": (
        wrapped(lambda: parametrizations.weight_norm(nn.Linear(8, 8))),
        "1.parametrizations.weight.0",
    ),
    "fill": (around(fill), ""),
    "swallowed_error": (around(swallow), ""),
}
# These are batched or not according to the input, and must be right either way.
EITHER = {
    body.__name__: around(body)
    for body in (
        write_through_view,
        write_through_flatten,
        write_to_contiguous_copy,
        add_to_shared,
        shrink_weight,
        shrink_weight_and_branch,
        replace_weight,
    )
}
