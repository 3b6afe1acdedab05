"""PyG's graph networks."""

import pytest
import torch
from comparing import assert_same_gradients, stacked, unbatched
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GAT, GCN, GIN, GraphSAGE, global_mean_pool

from parallel_nets import Ensemble

IGNORE = ("inspector",)  # in which the first layer of a class to be built keeps its source


def graph():
    return Data(x=torch.randn(9, 4), edge_index=torch.randint(9, (2, 20)))


@pytest.mark.parametrize("kind", [GCN, GraphSAGE, GAT, GIN])
def test_a_graph_network_equals_the_loop(kind):
    models, data = [kind(4, 8, num_layers=2, out_channels=3) for _ in range(3)], graph()
    ensemble = Ensemble(models, ignore=IGNORE)
    actual = ensemble(data.x, data.edge_index)
    expected = stacked([model(data.x, data.edge_index) for model in models])
    torch.testing.assert_close(actual, expected)
    assert_same_gradients(ensemble, models, actual, expected)
    assert not unbatched(ensemble)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = GCN(4, 8, num_layers=2), nn.Linear(8, 2)

    def forward(self, graphs):
        return self.head(global_mean_pool(self.body(graphs.x, graphs.edge_index), graphs.batch))


def test_a_model_may_take_a_batch_of_graphs():
    models, graphs = [Classifier() for _ in range(3)], Batch.from_data_list([graph(), graph()])
    ensemble = Ensemble(models, ignore=IGNORE)
    torch.testing.assert_close(ensemble(graphs), stacked([model(graphs) for model in models]))
    assert not unbatched(ensemble)
