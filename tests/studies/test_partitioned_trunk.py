from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

from stagebench import train
from stagebench.models import MlpTiny
from stagebench.studies import partitioned_trunk
from stagebench.studies.partitioned_trunk import (
    Partitioned,
    adjusted_rand_index,
    cut_spanning_tree,
    hdbscan,
    split_and_finish,
)
from stagebench.tracks.synthetic import correlated_multitask_regression as track
from tests.studies.running import configured, signature_of

DATA = track.data(0, n_train=128)


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def run_with(procedure):
    (run,) = train(
        MlpTiny, DATA.train, loss=track.loss, seeds=[0], grid={"lr": [0.01]}, epochs=4, procedure=procedure
    )
    return run


@pytest.mark.parametrize(("clustering", "groups"), [("mst", 3), ("mst", 2), ("hdbscan", 3)])
def test_planted_groups_are_found(clustering, groups):
    study = configured("partitioned_trunk", lr=0.003, epochs=5, clustering=clustering, groups=groups)
    observed, confirmed = signature_of(study, seeds=3)
    matches = sorted(map(adjusted_rand_score, observed["true_groups"], observed["clusters"]))
    assert matches[1:] == [1, 1] and matches[0] > 0.5  # the cosines are noisy, so a seed may split a group
    assert confirmed


@pytest.mark.parametrize("groups", [1, 6], ids=["all tasks alike", "all tasks unrelated"])
def test_signature_is_false_without_groups(groups):
    assert not signature_of(configured("partitioned_trunk", lr=0.003, epochs=5, groups=groups), seeds=3)[1]


def test_a_wrong_partition_is_not_confirmed_though_it_lowers_the_conflicts():
    wrong = {
        "conflict_rate": 0,
        "clusters": [0, 1, 2] * 2,
        "true_groups": [0, 0, 1, 1, 2, 2],
        "probe_steps": 1,
    }
    assert not partitioned_trunk.judge([{"conflict_rate": 0.4}], [wrong])[1]


@pytest.mark.parametrize(
    ("clustering", "points", "expected"),
    [
        ("mst", [0, 0, 0.5, 0.52, 1, 1.01], [0, 0, 1, 1, 2, 2]),
        ("mst", [0, 0.1, 0.25, 0.45, 0.7, 1], [0] * 6),  # no gap between the lengths exceeds 0.1
        ("hdbscan", [0, 0.01, 0.02, 0.3, 0.31, 1.5], [0, 0, 0, 1, 1, 1]),
        ("hdbscan", [0] * 6, [0] * 6),
    ],
)
def test_clusterings_on_a_line(clustering, points, expected):
    distances = np.abs(np.subtract.outer(points, points)).astype(float)
    found = cut_spanning_tree(distances, 0.1) if clustering == "mst" else hdbscan(distances)
    assert np.array_equal(np.equal.outer(found, found), np.equal.outer(expected, expected))


@given(*[st.lists(st.integers(0, 3), min_size=6, max_size=6)] * 2)
def test_adjusted_rand_index_agrees_with_scikit_learn(found, true):
    assume(len(set(true)) > 1)
    assert adjusted_rand_index(found, true) == pytest.approx(adjusted_rand_score(true, found))


def test_task_cosines_are_those_of_each_tasks_own_backward_pass():
    torch.manual_seed(0)
    model, (x, y) = MlpTiny(), DATA.test

    def gradient(task):
        loss = (model(x) - y)[:, task].square().mean()
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.features.parameters()])])

    expected = float(torch.cosine_similarity(gradient(0), gradient(5), dim=0))
    assert partitioned_trunk.task_cosines(model, x, y)[0, 5] == pytest.approx(expected, abs=1e-5)


def test_splitting_changes_no_prediction():
    shared = MlpTiny()
    torch.testing.assert_close(
        Partitioned(shared, np.array([2, 0, 1, 0, 2, 2]))(DATA.test[0]), shared(DATA.test[0])
    )


def test_one_cluster_goes_on_exactly_as_the_baseline_so_adams_state_is_carried():
    def one_cluster(run):
        partitioned_trunk.probe(run, 4)
        split_and_finish(run, np.zeros(6, dtype=int))

    assert run_with(one_cluster).losses == pytest.approx(run_with(None).losses, rel=1e-5)


def test_controls_match_the_ideas_sizes():
    clusters = [0, 0, 0, 1, 1, 2]
    source = SimpleNamespace(
        model=Partitioned(MlpTiny(), np.array(clusters)), notes={"clusters": clusters, "probe_steps": 4}
    )
    shuffled = run_with(lambda run: partitioned_trunk.study().controls[0].procedure(run, source))
    assert shuffled.notes["clusters"] != clusters == sorted(shuffled.notes["clusters"])
    assert len(shuffled.losses) == 8
    assert count(partitioned_trunk.widened(DATA, source)) == pytest.approx(count(source.model), rel=0.01)
