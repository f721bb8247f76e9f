"""Gain-sparse against dense attention in a graph transformer that classifies nodes.

Both arms pass messages along the graph's own edges, before and after a layer of attention across the whole
graph. There a node attends to all others, or to its neighbours in a random gain graph.

python -m stagebench.run examples/own_data/sparse_nodes.py --compiled --set path=cora.npz
"""

from attention_layer import Layer, gain_pattern
from torch import nn

from stagebench import Arm, Study, graph_track


def pass_messages(h, edge_index):
    """As in a GCN: the sum over a node and its neighbours, scaled by the root of the degree at both ends."""
    tail, head = edge_index
    scale = h.new_ones(len(h), 1).index_add(0, head, h.new_ones(len(head), 1)).rsqrt()
    h = h * scale
    return h.index_add(0, head, h[tail]) * scale


class GraphTransformer(nn.Module):
    def __init__(self, data, pattern=None, width=16):
        super().__init__()
        self.embed = nn.Linear(data.inputs, width)
        self.attend = Layer(width, 1, pattern)
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(width, data.outputs))

    def forward(self, x, edge_index):
        h = pass_messages(self.embed(x), edge_index).relu()
        return pass_messages(self.head(self.attend(h[None])[0]), edge_index)


def study(path="cora.npz"):
    track = graph_track(path, metric="accuracy")
    nodes = len(track.data.info["x"])
    return Study(
        "sparse_nodes",
        track,
        baseline=Arm("dense", lambda data: GraphTransformer(data)),
        idea=Arm("gain-sparse", lambda data, seed: GraphTransformer(data, gain_pattern(nodes, seed))),
        grid={"lr": [0.01, 0.03, 0.1]},
        epochs=20,
    )
