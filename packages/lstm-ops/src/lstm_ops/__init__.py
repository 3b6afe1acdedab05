"""Fused recurrent kernels for PyTorch, behind the interfaces of its layers and of TensorFlow 1."""

from lstm_ops import _moved  # noqa: F401
from lstm_ops._accelerate import accelerate
from lstm_ops._backends.choice import backend
from lstm_ops._compare import compare
from lstm_ops._convert import keras_weights, load_keras_weights, load_torch, to_torch
from lstm_ops._frozen import freeze
from lstm_ops._gru import GRU
from lstm_ops._lstm import LSTM
from lstm_ops._rnn import RNN
from lstm_ops._tf.cell_base import LSTMStateTuple
from lstm_ops._tf.cells import (
    BasicLSTMCell,
    LSTMBlockCell,
    LSTMBlockFusedCell,
    LSTMCell,
    MultiRNNCell,
)
from lstm_ops._tf.drivers import bidirectional_dynamic_rnn, dynamic_rnn, static_rnn
from lstm_ops._tf.variables import load_tf_variables, tf_variables

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BasicLSTMCell",
    "LSTMBlockCell",
    "LSTMBlockFusedCell",
    "LSTMCell",
    "LSTMStateTuple",
    "MultiRNNCell",
    "accelerate",
    "backend",
    "bidirectional_dynamic_rnn",
    "compare",
    "dynamic_rnn",
    "freeze",
    "keras_weights",
    "load_keras_weights",
    "load_tf_variables",
    "load_torch",
    "static_rnn",
    "tf_variables",
    "to_torch",
]
