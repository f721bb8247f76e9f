from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import InputError, graph_track, train

NODES = np.arange(30)
GRAPH = {
    "x": np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32),
    "y": NODES % 3,
    "edge_index": np.stack([NODES, (NODES + 3) % 30]),
    "train_mask": NODES < 15,
    "val_mask": (NODES >= 15) & (NODES < 20),
    "test_mask": NODES >= 24,
}


class Predecessor(nn.Linear):
    def forward(self, x, edge_index):
        return super().forward(x[edge_index[0]] + x[edge_index[1]])


def tensors(track):
    data = track.data
    return [*data.train, *data.validation, *data.test, data.info["x"], data.info["edge_index"]]


def without(*names):
    return {name: values for name, values in GRAPH.items() if name not in names}


def test_an_epoch_is_one_step_of_the_usual_loop_on_the_native_engine():
    track = graph_track(GRAPH, metric="accuracy")
    assert (track.data.inputs, track.data.outputs) == (4, 3)
    [run] = train(
        lambda: Predecessor(4, 3), track.data.train, track.loss, epochs=5, batch_size=4, engine="native"
    )
    graph = SimpleNamespace(**{name: torch.from_numpy(values) for name, values in GRAPH.items()})
    torch.manual_seed(0)
    model = Predecessor(4, 3)
    optimizer = torch.optim.Adam(model.parameters())
    for loss in run.losses:
        expected = F.cross_entropy(
            model(graph.x, graph.edge_index)[graph.train_mask], graph.y[graph.train_mask]
        )
        assert loss == pytest.approx(expected.item(), rel=1e-5)
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
    right = (model(graph.x, graph.edge_index).argmax(1) == graph.y)[graph.test_mask]
    assert len(run.losses) == 5 and track.metric(model, *track.data.test) == right.sum().item() / 6


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"x": scipy.sparse.csr_array(GRAPH["x"])},
        {"x": torch.from_numpy(GRAPH["x"]).to_sparse()},
        {"y": np.array(["a", "b", "c"])[GRAPH["y"]]},
        {"y": np.where(NODES == 22, np.nan, GRAPH["y"] + 1)[:, None]},
        {"y": np.where(NODES == 22, -1, GRAPH["y"])},
        {"edge_index": GRAPH["edge_index"].T.astype(np.uint8)},
        {"train_mask": np.stack([NODES < 15, NODES > 15], 1).astype(int)},
        {"val_mask": None, "valid_mask": GRAPH["val_mask"]},
    ],
)
def test_other_forms_of_a_graph_give_the_files_track(tmp_path, change):
    np.savez(tmp_path / "ring.npz", **GRAPH, titles=np.array([None], object))
    expected = graph_track(tmp_path / "ring.npz")
    assert expected.name == "ring" and expected.data.validation[0].tolist() == [15, 16, 17, 18, 19]
    assert all(map(torch.equal, tensors(graph_track(SimpleNamespace(**GRAPH | change))), tensors(expected)))


def test_a_missing_split_is_cut_from_the_training_nodes():
    data = graph_track(without("val_mask")).data
    assert sorted([*data.train[0][0].tolist(), *data.validation[0].tolist()]) == list(range(15))
    assert data.test[0].tolist() == list(range(24, 30))
    data = graph_track(
        without("train_mask", "val_mask", "test_mask") | {"y": np.r_[NODES[:25] % 3, [-1] * 5]}
    ).data
    nodes = [split[0].flatten() for split in (data.train, data.validation, data.test)]
    assert list(map(len, nodes)) == [15, 5, 5] and sorted(torch.cat(nodes).tolist()) == list(range(25))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (without("edge_index"), "has no edge_index; it has x, y, train_mask"),
        ({}, "holds no NumPy arrays"),
        (GRAPH | {"edge_index": np.zeros((2, 0))}, "edge_index has no edge"),
        (GRAPH | {"edge_weight": np.ones(29)}, "edge_weight must have numbers for each of the 30 edges"),
        (GRAPH | {"edge_index": GRAPH["edge_index"] + 1}, "edge 26 .* from 27 to 30.* 0 to 29.*subtract 1"),
        (GRAPH | {"edge_index": GRAPH["edge_index"] - 1}, "edge 0 .* from -1 to 2"),
        (GRAPH | {"edge_index": np.eye(30)}, r"\[2, edges\], not \[30, 30\]"),
        (GRAPH | {"test_mask": NODES >= 14}, "node 14 is in test_mask and in the training split"),
        (GRAPH | {"test_mask": NODES[24:]}, "True or False for each of the 30"),
        (without("test_mask") | {"idx_test": NODES[24:]}, "idx_test would not be used.* as test_mask"),
        (GRAPH | {"test_mask": NODES < 0}, "test_mask has no node"),
        (GRAPH | {"y": np.where(NODES == 25, -1, GRAPH["y"])}, "node 25 is in test_mask, but has no label"),
        (GRAPH | {"y": np.where(NODES == 25, 8, GRAPH["y"])}, "node 25 is of the class 8"),
        (GRAPH | {"y": NODES[:3]}, "one label for each of the 30"),
        (GRAPH | {"x": np.where(NODES == 7, np.nan, 1.0)}, r"x\[7\] is nan"),
        (GRAPH | {"x": GRAPH["x"].astype(object)}, "cannot read"),
    ],
)
def test_bad_graphs_are_named(tmp_path, graph, message):
    np.savez(tmp_path / "ring.npz", **graph)
    with pytest.raises(InputError, match=f"(?=.*ring.npz).*{message}"):
        graph_track(tmp_path / "ring.npz")


def test_what_a_model_is_not_given_gets_a_note(capsys):
    data = graph_track(GRAPH | {"edge_weight": NODES, "test_idx": NODES[24:]}).data
    assert data.info["edge_weight"].tolist() == NODES.tolist()
    assert "edge_weight in data.info" in capsys.readouterr().err


@pytest.mark.parametrize("metric", ["loss", "accuracy"])
def test_any_of_the_test_nodes_can_be_scored(metric):
    track, model = graph_track(GRAPH, metric=metric), Predecessor(4, 3)
    score, test = track.metric or track.loss, track.data.test
    with torch.no_grad():
        parts = [float(score(model, *(column[rows] for column in test))) for rows in ([4], [0, 1, 2, 3, 5])]
        assert (parts[0] + 5 * parts[1]) / 6 == pytest.approx(float(score(model, *test)))


def test_nodes_of_one_group_share_their_split():
    data = graph_track(without("train_mask", "val_mask", "test_mask"), groups=NODES // 3).data
    groups = [set((split[0] // 3).flatten().tolist()) for split in (data.train, data.validation, data.test)]
    assert list(map(len, groups)) == [6, 2, 2] and len(set.union(*groups)) == 10
    assert data.test_groups.bincount().tolist() == [3, 3]


def test_sparse_features_that_cannot_be_made_dense_are_refused():
    with pytest.raises(InputError, match=r"would need about 240.0 TB"):
        graph_track(GRAPH | {"x": scipy.sparse.coo_array((30, 10**12))})


def test_a_model_may_not_spoil_the_features():
    track = graph_track(GRAPH)
    with pytest.raises(InputError, match="in place"):
        track.loss(lambda x, edge_index: F.dropout(x, inplace=True), *track.data.train)
    assert (GRAPH["x"] != 0).all()
