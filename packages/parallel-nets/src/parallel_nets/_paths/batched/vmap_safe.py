"""The torch functions whose vmap rules are trusted.

vmap not raising proves nothing: some of its rules give other gradients or dtypes than a loop does.
So it is given only the elementwise, shape and reduction functions named here. Any other function
has a rule in `function_rules` or is called once for each member.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ELEMENTWISE = """
abs absolute acos add addcdiv addcmul asin atan atan2 atanh bitwise_and bitwise_not bitwise_or ceil
celu clamp clamp_max clamp_min clip cos cosh digamma div divide elu eq erf exp expm1 floor
floor_divide fmod ge gelu gt hardshrink hardsigmoid hardswish hardtanh isfinite isinf isnan le
leaky_relu lerp lgamma log log10 log1p log2 logaddexp logical_and logical_not logical_or logsigmoid
lt masked_fill maximum minimum mish mul multiply nan_to_num ne neg pow reciprocal relu relu6
remainder round rsqrt rsub selu sigmoid sign silu sin sinh softplus softshrink softsign sqrt square
sub tan tanh tanhshrink threshold true_divide trunc where
"""
_SHAPE = """
broadcast_tensors broadcast_to cat chunk clone concat concatenate detach diag_embed diagonal expand
expand_as flip gather index_select movedim narrow pad permute pixel_shuffle pixel_unshuffle repeat
roll select split squeeze stack swapaxes t tile transpose tril triu unbind unflatten unsqueeze
"""
_REDUCTION = """
all amax amin any argmax argmin cumsum glu log_softmax logsumexp max mean min norm normalize
softmax softmin sort std sum topk var
"""
_POOLING = """
adaptive_max_pool2d avg_pool1d avg_pool2d max_pool1d max_pool2d
"""
_OTHER = """
bfloat16 bmm bool dim double einsum element_size empty_like float full_like half int is_complex
is_floating_point long matmul mm ndimension new_empty new_full new_ones new_zeros numel ones_like
rand_like randn_like size to type_as zeros_like
"""
_OPERATORS = """
abs add and eq floordiv ge getitem gt invert le len lt matmul mod mul ne neg or pow radd rdiv
rmatmul rmul rpow rsub rtruediv sub truediv xor
"""
_PROPERTIES = "T device dtype is_cpu is_cuda is_meta is_nested is_sparse layout mT ndim shape"
_WRITING = """
add_ clamp_max_ clamp_min_ copy_ div_ elu_ exp_ fill_ hardtanh_ leaky_relu_ masked_fill_ mul_ neg_
normal_ relu_ scatter_add_ scatter_reduce_ sigmoid_ sqrt_ sub_ tanh_ uniform_ zero_ __iadd__
__idiv__ __imul__ __isub__ __itruediv__ __setitem__
"""
_DRAWING = """
alpha_dropout bernoulli bernoulli_ binomial cauchy_ dropout dropout1d dropout2d dropout3d
exponential_ feature_alpha_dropout fractional_max_pool2d fractional_max_pool3d geometric_ gru
gumbel_softmax lstm multinomial normal normal_ poisson rand rand_like randint randint_like randn
randn_like randperm rnn_relu rnn_tanh rrelu scaled_dot_product_attention uniform_ _sample_dirichlet
_standard_gamma
"""


def _functions(names: str, scopes: Any = (torch, Tensor, F)) -> frozenset[Any]:
    found = (getattr(scope, name, None) for scope in scopes for name in names.split())
    return frozenset(filter(callable, found))


# vmap treats a member's 0-d argument to these as a vector, which changes the dtype or the shape.
WITHOUT_SCALARS = _functions("addcdiv addcmul clamp clip index_select where xlogy")
TRUSTED = (
    _functions(_ELEMENTWISE + _SHAPE + _REDUCTION + _POOLING + _OTHER)
    | _functions(" ".join(f"__{name}__" for name in _OPERATORS.split()), (Tensor,))
    | {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
) - WITHOUT_SCALARS
# Given no axes, or an empty list of them, some of these reduce otherwise under vmap.
TAKING_AXES = _functions(_REDUCTION + " flip roll squeeze") & TRUSTED
# Whether these return a view or a copy depends on strides, and ours differ from a lone member's.
VIEW_OR_COPY = _functions("contiguous flatten ravel reshape reshape_as")
IN_PLACE = _functions(_WRITING)
# What may draw from the global generator. Should another function draw, the model loops.
DRAWING = _functions(_DRAWING)
# vmap splits these into parts before autocast sees them, and then the result has the wrong dtype.
WITHOUT_AUTOCAST = _functions("addmm baddbmm interpolate prelu")
