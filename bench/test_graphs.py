"""PyTorch Geometric's GCN through `train`, against its plain loop with a process on each core.

`--cora FILE` names an NPZ file of Cora. Without it, the graph is a random one of Cora's size and density.
"""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import GCNConv

from bench.peers.processes import Processes, usable_core_numbers
from stagebench import train
from stagebench.training.engines.native.engine import forget_plans

NODES, WORDS, EDGES, CLASSES, LABELLED = 2708, 1433, 5278, 7, 140
RATE, DECAY = 0.01, 5e-4


class Gcn(nn.Module):
    """Of the library's introduction, with dropout between the layers. Its example also drops the inputs."""

    def __init__(self, drops_inputs, cached, p=0.5):
        super().__init__()
        self.first, self.second = GCNConv(WORDS, 16, cached=cached), GCNConv(16, CLASSES, cached=cached)
        self.on_inputs, self.between = nn.Dropout(p) if drops_inputs else nn.Identity(), nn.Dropout(p)

    def forward(self, x, edges):
        return self.second(self.between(self.first(self.on_inputs(x), edges).relu()), edges)


def random_graph():
    generator = torch.Generator().manual_seed(0)
    x = (torch.rand(NODES, WORDS, generator=generator) < 0.0127).float()
    edges = torch.randint(NODES, (2, EDGES), generator=generator)
    return (
        x,
        torch.cat([edges, edges.flip(0)], 1),
        torch.arange(NODES) % CLASSES,
        torch.arange(NODES) < LABELLED,
    )


@pytest.fixture(scope="module")
def graph(pytestconfig):
    path, names = pytestconfig.getoption("--cora"), ("x", "edge_index", "y", "train_mask")
    x, edges, y, mask = [torch.tensor(np.load(path)[name]) for name in names] if path else random_graph()
    return F.normalize(x.float(), p=1), edges.long(), mask.nonzero()[:, 0], y[mask].long()


def loss(x, edges, model, nodes, labels):
    return F.cross_entropy(model(x, edges)[nodes], labels)


def plain_loop(task, seeds, steps):
    make_model, graph = task
    x, edges, *batch = (each.clone() for each in graph)

    def job():
        losses = []
        for seed in seeds:
            torch.manual_seed(seed)
            model = make_model()
            optimizer = torch.optim.Adam(model.parameters(), RATE, weight_decay=DECAY, fused=True)
            for _ in range(steps):
                optimizer.zero_grad()
                (value := loss(x, edges, model, *batch)).backward()
                optimizer.step()
                losses.append(value.item())
        return losses[:steps]

    return job


def native(task, seeds, steps):
    make_model, (x, edges, *data) = task
    forget_plans()
    options = {"grid": {"lr": [RATE], "wd": [DECAY]}, "batch_size": len(data[0]), "engine": "native"}
    return train(make_model, tuple(data), partial(loss, x, edges), seeds=seeds, epochs=steps, **options)[
        0
    ].losses


@pytest.mark.parametrize("drops_inputs", [False, True])
def test_a_gcn_on_cora(race, long, graph, drops_inputs, pytestconfig):
    """The plain loop caches the graph's normalisation, which is its best form, and gets fewer steps."""
    still = partial(Gcn, drops_inputs, cached=False, p=0.0), graph
    assert native(still, [0], 3) == pytest.approx(plain_loop(still, [0], 3)(), rel=1e-4)
    runs, steps = (8, {"native": 200, "loop": 20}) if race.timed else (2, {"native": 2, "loop": 2})
    processes = Processes([[core] for core in usable_core_numbers()])
    try:
        theirs, ours = ((partial(Gcn, drops_inputs, cached), graph) for cached in (True, False))
        rivals = {
            "native": partial(native, ours, range(runs), steps["native"]),
            "loop": processes.job("loop", plain_loop, theirs, runs, steps["loop"]),
        }
        seconds = {name: each / steps[name] for name, each in race(rivals, rounds=2).items()}
    finally:
        processes.close()
    where = "Cora" if pytestconfig.getoption("--cora") else "a graph like Cora"
    name = f"GCN on {where}{', with dropout on its inputs' * drops_inputs}"
    race.record(f"{name}: lead over the plain loop per core", seconds["loop"] / seconds["native"], target=3)
