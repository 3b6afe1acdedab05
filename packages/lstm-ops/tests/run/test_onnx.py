"""Exported models, run by ONNX Runtime."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from lstm_ops import GRU, LSTM, RNN, LSTMBlockCell, LSTMCell, MultiRNNCell, dynamic_rnn, freeze
from support import close, spread_weights

FREE = torch.export.Dim.DYNAMIC

# torch 2.11's exporter uses a name that torch has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:`isinstance.treespec, LeafSpec.` is deprecated")


class Model(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call
        self.eval()

    def forward(self, x, lengths):
        return self.call(self.layer, x, lengths)


def export(model):
    example = (torch.randn(4, 6, 3), torch.tensor([6, 1, 2, 3]))
    shapes = ({0: FREE, 1: FREE}, {0: FREE})
    return torch.onnx.export(model, example, dynamic_shapes=shapes, verbose=False).model_proto


def from_ones(lstm, x, lengths):
    state = x.new_ones(4, x.shape[0], 5)
    return lstm(x, (state, -state) if isinstance(lstm, LSTM) else state, lengths=lengths)


def stack():
    return MultiRNNCell(
        [LSTMBlockCell(5, 0.5, use_peephole=True, input_size=3), LSTMCell(2, input_size=5)]
    )


@pytest.mark.parametrize(
    ("make", "call", "nodes"),
    [
        (lambda: LSTM(3, 5, 2, True, True, 0.5, True, peephole=True), from_ones, 4),
        (lambda: freeze(LSTM(3, 5, bias=False)), lambda lstm, x, lengths: lstm(x), 1),
        (stack, dynamic_rnn, 2),
        (lambda: GRU(3, 5, 2, batch_first=True, bidirectional=True), from_ones, 4),
        (lambda: RNN(3, 5, 2, "relu", batch_first=True, bidirectional=True), from_ones, 4),
        (lambda: freeze(nn.RNN(3, 5, bias=False)), lambda rnn, x, lengths: rnn(x), 1),
    ],
)
@pytest.mark.slow
def test_the_standard_node_gives_our_results(make, call, nodes):
    model = Model(spread_weights(make()), call)
    proto = export(model)
    onnx.checker.check_model(proto, full_check=True)
    assert sum(node.op_type in ("LSTM", "GRU", "RNN") for node in proto.graph.node) == nodes
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    given = {"x": torch.randn(3, 9, 3), "lengths": torch.tensor([4, 0, 9])}
    results = session.run(None, {i.name: given[i.name].numpy() for i in session.get_inputs()})
    close(list(map(torch.from_numpy, results)), model(**given))


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        (
            {"proj_size": 2, "cell_clip": 1, "layer_norm": True, "zoneout": 0.1},
            lambda lstm, x, lengths: lstm(x),
            "cannot express a projection, cell_clip .*, layer_norm, zoneout",
        ),
        (
            {},
            lambda lstm, x, lengths: lstm(x, reset=x[..., 0] > 0, return_cells=True),
            "cannot express reset, return_cells",
        ),
    ],
)
def test_what_onnx_cannot_express_is_refused(options, call, message):
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        export(Model(LSTM(3, 5, **options), call))


def test_narrow_weights_are_refused():
    with pytest.raises(torch.onnx.OnnxExporterError, match="GRU node cannot express int8"):
        export(Model(freeze(GRU(3, 5), dtype=torch.int8), lambda gru, x, lengths: gru(x)))
