"""Layer arithmetic for all members at once.

Every tensor has a leading member axis, of size n or, where the members share it, of size 1.
Weights always have size n. Results may have any strides: a layer leaves its output in the order
that it was computed in, and only the ensemble's final output is made contiguous.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Up to these sizes a convolution is cheaper as a product with its patches.
_PATCH_MAX_SIZE = 32
_PATCH_MAX_FILTERS = 8
_PATCHES_MAX_TOTAL = 2**17
# From this many multiply-adds per member, separate convolutions already fill the device.
_SEPARATE_CONV_MIN_WORK = {"cpu": 2**27}
_SEPARATE_CONV_MIN_WORK_ELSEWHERE = 2**32
Pair = tuple[int, int]  # height and width


def uses_onednn(x: Tensor) -> bool:
    """Whether torch gives convolutions and LSTMs on `x` to oneDNN."""
    mkldnn = torch.backends.mkldnn
    return x.is_cpu and x.dtype is torch.float32 and bool(mkldnn.is_available() and mkldnn.enabled)


def spread(x: Tensor, n: int) -> Tensor:
    return x if x.shape[0] == n else x.expand(n, *x.shape[1:])


def _up_to(size: int, limit: int) -> bool:
    """False for a size that a recorded program leaves open, which a comparison would pin down."""
    return not _is_open(size) and size <= limit


def _is_open(size: int) -> bool:
    return isinstance(size, Tensor) or (type(size) is not int and torch.compiler.is_exporting())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [n|1, ..., in], weight [n, out, in], bias [n, out] -> [n, ..., out]."""
    n, width, depth = weight.shape
    shape = x.shape
    if len(shape) < 2 or shape[-1] != depth:
        raise ValueError(f"the input must have {depth} features, got shape {list(shape[1:])}")
    if len(shape) != 3:
        flat = x.reshape(shape[0], math.prod(shape[1:-1]), depth)
        return linear(flat, weight, bias).reshape(n, *shape[1:-1], width)
    # Computing W x^T gives the weight's gradient in the weight's own order, which saves a
    # transposing copy, and it avoids bmm's slow path for one column.
    transposed = weight.requires_grad and torch.is_grad_enabled() and _up_to(shape[1], 2 * width)
    if shape[0] == 1:  # one wide product serves every member
        wide = weight.reshape(n * width, depth)
        if not transposed or x.is_sparse:
            rows = x[0] if x.is_sparse else x.squeeze(0)  # whose backward copies nothing
            y = F.linear(rows, wide, None if bias is None else bias.reshape(n * width))
            return y.view(shape[1], n, width).transpose(0, 1)
        columns = x.squeeze(0).t()
        y = wide @ columns if bias is None else torch.addmm(bias.reshape(-1, 1), wide, columns)
        return y.view(n, width, shape[1]).mT
    if transposed or width == 1:
        if bias is None:
            return torch.bmm(weight, x.mT).mT
        return torch.baddbmm(bias.unsqueeze(2), weight, x.mT).mT
    if bias is None:
        return torch.bmm(x, weight.mT)
    return torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


def to_channels(x: Tensor, n: int) -> Tensor:
    """[n|1, B, C, ...] -> [B, n * C, ...]."""
    return spread(x, n).transpose(0, 1).flatten(1, 2)


def from_channels(y: Tensor, n: int) -> Tensor:
    return torch.unflatten(y, 1, (n, y.shape[1] // n)).transpose(0, 1)


def _flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.flatten()


def pair(value: int | Sequence[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """x [n|1, B, C, *size], weight [n, out, C / groups, *kernel] -> [n, B, out, *size']."""
    options = (stride, padding, dilation)
    if x.ndim == weight.ndim - 1:
        return conv(x.unsqueeze(1), weight, bias, *options, groups).squeeze(1)
    n, filters, channels, *kernel = weight.shape
    if x.ndim != weight.ndim or x.shape[2] != channels * groups:
        raise ValueError(
            f"the input must be [B, {channels * groups}] and {len(kernel)} more axes, "
            f"got shape {list(x.shape[1:])}"
        )
    patch = channels * math.prod(kernel)
    if (
        len(kernel) == 2
        and patch <= _PATCH_MAX_SIZE
        and filters <= _PATCH_MAX_FILTERS
        and groups == 1
        and x.is_cpu
        and _up_to(x.numel() * math.prod(kernel), _PATCHES_MAX_TOTAL * math.prod(pair(stride)))
        and not isinstance(padding, str)
        and pair(dilation) == (1, 1)
        and not (x.requires_grad and torch.is_grad_enabled())  # unfold's backward is slow
    ):
        return _conv_by_patches(x, weight, bias, pair(stride), pair(padding))
    function: Callable[..., Tensor] = (F.conv1d, F.conv2d, F.conv3d)[len(kernel) - 1]
    if x.shape[0] == 1 and groups == 1:
        return from_channels(function(x.squeeze(0), weight.flatten(0, 1), _flat(bias), *options), n)
    step = stride ** len(kernel) if isinstance(stride, int) else math.prod(stride)
    work = x.shape[1] * math.prod(x.shape[3:]) // step * patch * filters
    enough = _SEPARATE_CONV_MIN_WORK.get(x.device.type, _SEPARATE_CONV_MIN_WORK_ELSEWHERE)
    if not _is_open(work) and work >= enough:
        rows = zip(spread(x, n), weight, [None] * n if bias is None else bias, strict=True)
        return torch.stack([function(*row, *options, groups) for row in rows])
    y = function(to_channels(x, n), weight.flatten(0, 1), _flat(bias), *options, n * groups)
    return from_channels(y, n)


def _conv_by_patches(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair
) -> Tensor:
    n, filters, channels, height, width = weight.shape
    if padding != (0, 0):
        x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    patches = x.unfold(3, height, stride[0]).unfold(4, width, stride[1])
    sources, batch, _, rows, columns = patches.shape[:5]
    size, count = channels * height * width, batch * rows * columns
    # With the batch innermost the copy moves long runs, and a later flatten is a view.
    patches = patches.permute(0, 2, 5, 6, 3, 4, 1).reshape(sources, size, count)
    matrix = weight.reshape(sources, n // sources * filters, size)
    if bias is None:
        y = torch.bmm(matrix, patches)
    else:
        y = torch.baddbmm(bias.reshape(sources, -1, 1), matrix, patches)
    return y.view(n, filters, rows, columns, batch).permute(0, 4, 1, 2, 3)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """x [n|1, B, C, *size], weight [n, C, out / groups, *kernel] -> [n, B, out, *size']."""
    options = (stride, padding, output_padding)
    if x.ndim == weight.ndim - 1:
        return conv_transpose(x.unsqueeze(1), weight, bias, *options, groups, dilation).squeeze(1)
    n = weight.shape[0]
    function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[weight.ndim - 4]
    y = function(
        to_channels(x, n), weight.flatten(0, 1), _flat(bias), *options, n * groups, dilation
    )
    return from_channels(y, n)


def channel_norm(function: Callable[..., Tensor], n: int, x: Tensor, *held: Any) -> Tensor:
    """`F.batch_norm` or `F.instance_norm`. It updates the mean and variance in `held` in place.

    `held` is the mean, variance, weight and bias, each [n, C] or None.
    """
    statistics = [None if s is None else s.view(-1) for s in held[:2]]
    y = function(to_channels(x, n), *statistics, *map(_flat, held[2:]))
    return from_channels(y, n)


def scale_and_shift(
    y: Tensor, weight: Tensor | None, bias: Tensor | None, after: int = 0
) -> Tensor:
    """A norm's affine part. `weight` and `bias` match the axes of `y` before its last `after`."""

    def aligned(tensor: Tensor) -> Tensor:
        before = y.ndim - tensor.ndim - after
        return tensor.reshape(tensor.shape[0], *[1] * before, *tensor.shape[1:], *[1] * after)

    if weight is None:
        return y if bias is None else (y + aligned(bias)).to(y.dtype)
    if bias is None:
        return (y * aligned(weight)).to(y.dtype)
    return torch.addcmul(aligned(bias), y, aligned(weight)).to(y.dtype)


def embedding(ids: Tensor, weight: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
    """ids [n|1, ...], weight [n, rows, dim] -> [n, ..., dim]."""
    n, rows, dim = weight.shape
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, got {ids.dtype}")
    offsets = torch.arange(0, n * rows, rows, device=ids.device).view(n, *[1] * (ids.ndim - 1))
    # An id out of range must fail, and not read a neighbouring member's row.
    flat = torch.where((ids >= 0) & (ids < rows), ids + offsets, n * rows)
    table = weight.view(n * rows, dim)
    y = F.embedding(flat, table, **options)
    if padding_idx is not None and y.requires_grad:
        y = torch.where((ids == padding_idx % rows).unsqueeze(-1), y.detach(), y)
    return y


def attention(
    n: int, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kw: Any
) -> Tensor:
    """Scaled dot-product attention with members folded into the batch, as fused kernels need."""
    rank = max(query.ndim, key.ndim, value.ndim, 4)
    squeeze = rank > max(query.ndim, key.ndim, value.ndim)

    def ranked(x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], *[1] * (rank - x.ndim), *x.shape[1:])

    operands = [ranked(x) for x in (query, key, value)]
    mask = None if attn_mask is None else ranked(attn_mask)
    if rank == 4:  # the member axis can serve as the batch
        query, key, value = (spread(x, n) for x in operands)
        y = F.scaled_dot_product_attention(query, key, value, mask, *args, **kw)
        return y.squeeze(1) if squeeze else y
    (batch,) = torch.broadcast_shapes(*(x.shape[1:2] for x in operands))

    def folded(x: Tensor) -> Tensor:
        return x.expand(n, batch, *x.shape[2:]).flatten(0, 1)

    if mask is not None:
        mask = mask[0] if mask.shape[:2] == (1, 1) else folded(mask)
    query, key, value = map(folded, operands)
    y = F.scaled_dot_product_attention(query, key, value, mask, *args, **kw)
    return torch.unflatten(y, 0, (n, batch))
