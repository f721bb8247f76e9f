import pytest
import torch

from stagebench.tracks import synthetic

TRACKS = [getattr(synthetic, name) for name in synthetic.__all__]


@pytest.mark.parametrize("track", TRACKS, ids=lambda track: track.name)
def test_a_seed_fixes_the_data(track):
    data, again, other = track.data(0), track.data(0), track.data(1)
    assert [len(split[0]) for split in (data.train, data.validation, data.test)] == [1200, 400, 400]
    assert all(map(torch.equal, data.train + data.test, again.train + again.test))
    assert not torch.equal(data.train[0], other.train[0])


@pytest.mark.parametrize(
    ("track", "inputs", "targets"),
    [
        (synthetic.sequence, (32, 1), 1),
        (synthetic.correlated_multitask_regression, (16,), 6),
        (synthetic.dynamics, (16, 3), 2),
    ],
    ids=["sequence", "multitask", "dynamics"],
)
def test_regression_targets_are_standardised_columns(track, inputs, targets):
    x, y = track.data(0).train
    assert (x.shape, y.shape) == ((1200, *inputs), (1200, targets))
    assert torch.allclose(y.mean(0), torch.zeros(targets), atol=0.1)
    assert torch.allclose(y.std(0), torch.ones(targets), atol=0.1)


def test_tasks_correlate_most_within_their_group():
    data = synthetic.correlated_multitask_regression.data(0)
    partner = (data.train[1].T.corrcoef() - torch.eye(6)).argmax(1)
    assert [data.info["groups"][task] for task in partner] == data.info["groups"]


def test_only_training_rows_lose_their_labels():
    data = synthetic.uncertainty_missingness_classification.data(0)
    assert torch.equal(data.train[1] == synthetic.UNLABELLED, data.train[2] == 1)
    assert data.test[2].mean() > 0.3
    assert set(data.test[1].tolist()) == {0, 1, 2}


@pytest.mark.parametrize(
    ("track", "setting"),
    [
        (synthetic.sequence, "n_train"),
        (synthetic.dynamics, "window"),
        (synthetic.correlated_multitask_regression, "groups"),
    ],
    ids=["n_train", "window", "groups"],
)
def test_an_impossible_setting_is_named(track, setting):
    with pytest.raises(ValueError, match=setting):
        track.data(0, **{setting: 0})
