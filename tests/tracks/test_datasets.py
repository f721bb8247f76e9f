import itertools
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from stagebench import InputError, track_from_dataset
from stagebench.tracks import datasets

X = torch.randint(256, (30, 1, 4, 4), generator=torch.Generator().manual_seed(0)) / 255
Y = torch.arange(30) % 3
PAIRS = TensorDataset(X, Y)


class Made(Dataset):
    def __init__(self, sample, length=30):
        self.sample, self.length = sample, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


class Stream(IterableDataset):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        buffer = torch.empty(1, 4, 4)
        return ((buffer.copy_(X[i % 30]), Y[i % 30]) for i in self.indices)


def tensors(track):
    return [*track.data.train, *track.data.validation, *track.data.test]


def test_given_splits_are_kept_and_a_missing_one_is_cut_from_training(capsys):
    data = track_from_dataset(Subset(PAIRS, range(25)), test=Subset(PAIRS, range(25, 30))).data
    assert torch.equal(data.test[0], X[25:]) and torch.equal(data.test[1], Y[25:])
    rows = [
        [next(i for i in range(30) if torch.equal(X[i], x)) for x in split[0]]
        for split in (data.train, data.validation)
    ]
    assert sorted(rows[0] + rows[1]) == list(range(25)) and torch.equal(data.validation[1], Y[rows[1]])
    assert not capsys.readouterr().err


def test_training_gives_up_the_samples_that_a_given_split_has_too(capsys):
    data = track_from_dataset(PAIRS, test=Subset(PAIRS, range(10))).data
    assert torch.equal(data.test[0], X[:10])
    assert sorted(torch.cat([data.train[0], data.validation[0]]).tolist()) == sorted(X[10:].tolist())
    assert "training samples are left out, as they recur in a later split" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"every validation sample recurs .* sample \d+ of the test dataset"):
        track_from_dataset(PAIRS, test=Subset(PAIRS, range(30)))


def test_groups_run_through_all_datasets():
    numbered = TensorDataset(torch.arange(30.0), Y)
    given = {"test": Subset(numbered, range(23, 30)), "groups": np.arange(30) // 2}
    data = track_from_dataset(Subset(numbered, range(23)), **given).data
    train, validation = (set((split[0] // 2).flatten().tolist()) for split in (data.train, data.validation))
    assert not train & validation and train | validation == set(range(11))
    assert data.test_groups.tolist() == [0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    "dataset",
    [
        Stream(range(30)),
        Made(lambda i: (X[i].double().numpy(), "abc"[i % 3])),
        Made(lambda i: {"label": i % 3, "image": Image.fromarray((255 * X[i, 0]).round().byte().numpy())}),
        [(X[i], [float(i % 3)]) for i in range(30)],
    ],
)
def test_other_kinds_of_sample_give_the_same_track(dataset):
    for found, expected in zip(
        tensors(track_from_dataset(dataset)), tensors(track_from_dataset(PAIRS)), strict=True
    ):
        torch.testing.assert_close(found, expected)


def test_regression_targets_and_token_ids_keep_their_values():
    values = track_from_dataset(TensorDataset(X[:, 0, 0, 0], 2 * X[:, 0, 0, 0]))
    assert values.metric_name == "MSE" and torch.equal(values.data.test[1], 2 * values.data.test[0])
    tokens = track_from_dataset(Made(lambda i: ([i, i + 1], [i + 1, i + 2]))).data
    assert tokens.outputs == 32 and torch.equal(tokens.test[1], tokens.test[0] + 1)


def test_integers_that_look_like_measurements_get_a_note(capsys):
    ages = TensorDataset(X, 18 + 2 * torch.arange(30))
    assert track_from_dataset(ages).data.outputs == 30
    assert 'pass task="regression"' in capsys.readouterr().err
    assert track_from_dataset(ages, task="regression").data.outputs == 1 and not capsys.readouterr().err


def test_random_transforms_are_refused_or_drawn_once_and_leave_the_generators_alone():
    noisy = Made(lambda i: (X[i] + torch.rand(()) + np.random.rand() + random.random(), i % 3))
    with pytest.raises(InputError, match=r"read only once.*draw_once=True"):
        track_from_dataset(noisy)
    assert len(track_from_dataset(PAIRS, test=noisy).data.test[0]) == 30
    first = tensors(track_from_dataset(noisy, draw_once=True))
    noisy[0]
    state = torch.get_rng_state()
    assert all(map(torch.equal, first, tensors(track_from_dataset(noisy, draw_once=True))))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([DataLoader(PAIRS)], r"pass its \.dataset"),
        ([PAIRS, PAIRS], "a dataset of its own"),
        ([PAIRS, []], "the validation dataset is empty"),
        ([TensorDataset(X)], "sample 0 of the training dataset is a tuple of 1"),
        (
            [PAIRS, None, Made(lambda i: (X[i] * (1 / (i - 7)), 0))],
            "sample 7 of the test dataset: ZeroDivision",
        ),
        (
            [PAIRS, None, Made(lambda i: (X[i] / (i - 7), 0))],
            "x of sample 7 of the test dataset is not finite",
        ),
        ([PAIRS, Made(lambda i: (X[i, :, : 4 - i // 9], 0))], r"\[1, 3, 4\] in sample 9 of the validation"),
        ([PAIRS, Made(lambda i: (X[i], i))], "sample 3 of the validation dataset is of the class 3"),
        ([Made(lambda i: (X[i], None))], "y of sample 0 .* is a NoneType"),
        ([Made(lambda i: (X[0], 0), 10**12)], r"1,000,000,000,000 samples\) would need about .* TB"),
        ([Stream(itertools.count())], "has not ended after 100 samples"),
    ],
)
def test_bad_datasets_are_named(given, message, monkeypatch):
    monkeypatch.setattr(datasets, "_MOST_WITHOUT_LENGTH", 100)
    with pytest.raises(InputError, match=message):
        track_from_dataset(*given)
