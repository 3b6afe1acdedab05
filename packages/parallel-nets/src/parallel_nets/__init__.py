"""Runs n networks in one batched pass, and trains each as it would train alone."""

from parallel_nets import _moved, optim  # noqa: F401
from parallel_nets._alf.encoding import EncodingNetwork, ParallelEncodingNetwork
from parallel_nets._alf.images import (
    ImageDecodingNetwork,
    ImageEncodingNetwork,
    ParallelImageDecodingNetwork,
    ParallelImageEncodingNetwork,
)
from parallel_nets._alf.initializers import variance_scaling_init
from parallel_nets._alf.layers import (
    FC,
    Conv2D,
    ConvTranspose2D,
    ParallelConv2D,
    ParallelConvTranspose2D,
    ParallelFC,
)
from parallel_nets._alf.lstm import LSTMEncodingNetwork, ParallelLSTMEncodingNetwork
from parallel_nets._alf.math_ops import NestConcat, NestMultiply, NestSum, add_n, identity
from parallel_nets._alf.network import NaiveParallelNetwork, Network
from parallel_nets._alf.values import (
    CriticNetwork,
    ParallelCriticNetwork,
    ParallelQNetwork,
    ParallelValueNetwork,
    QNetwork,
    ValueNetwork,
)
from parallel_nets._base.arguments import PerMember
from parallel_nets._compare import compare
from parallel_nets._ensemble import Ensemble
from parallel_nets._paths.layer_rules import register_rule
from spec_core import BoundedTensorSpec, TensorSpec

__all__ = [
    "FC",
    "BoundedTensorSpec",
    "Conv2D",
    "ConvTranspose2D",
    "CriticNetwork",
    "EncodingNetwork",
    "Ensemble",
    "ImageDecodingNetwork",
    "ImageEncodingNetwork",
    "LSTMEncodingNetwork",
    "NaiveParallelNetwork",
    "NestConcat",
    "NestMultiply",
    "NestSum",
    "Network",
    "ParallelConv2D",
    "ParallelConvTranspose2D",
    "ParallelCriticNetwork",
    "ParallelEncodingNetwork",
    "ParallelFC",
    "ParallelImageDecodingNetwork",
    "ParallelImageEncodingNetwork",
    "ParallelLSTMEncodingNetwork",
    "ParallelQNetwork",
    "ParallelValueNetwork",
    "PerMember",
    "QNetwork",
    "TensorSpec",
    "ValueNetwork",
    "add_n",
    "compare",
    "identity",
    "optim",
    "register_rule",
    "variance_scaling_init",
]
