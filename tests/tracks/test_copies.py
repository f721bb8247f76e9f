"""Copies of a row stay in one split, and rows that repeat by chance do not count."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stagebench import InputError, text_track, track_from_arrays, track_from_file, track_from_function
from stagebench.tracks.copies import find_copies


def splits(data):
    return data.train, data.validation, data.test


def assert_apart(data, rows):
    distinct = [{row.numpy().tobytes() for row in x} for x, _ in splits(data)]
    assert sum(map(len, distinct)) == len(set.union(*distinct))
    assert sum(len(x) for x, _ in splits(data)) == rows


def test_a_table_of_rounded_measurements_with_repeated_rows(tmp_path, capsys):
    rng = np.random.default_rng(0)
    wines = np.column_stack([rng.normal(8, 1, (400, 11)).round(1), rng.integers(3, 9, 400)])
    np.savetxt(path := tmp_path / "wine.csv", rng.permutation([*wines, *wines[:80]]), "%g", ",")
    data = track_from_file(path, "l", columns=list("abcdefghijkl"), task="regression").data
    assert_apart(data, 480)
    assert [len(x) for x, _ in splits(data)] == pytest.approx([288, 96, 96], abs=1)
    x, groups = data.test[0], data.test_groups
    assert torch.equal(groups[:, None] == groups, (x[:, None] == x).all(-1))
    assert "80 of 480 rows are copies" in capsys.readouterr().err


@given(st.integers(0, 99), st.integers(40, 90), st.sampled_from([(1,), (2,), (9,), (3, 40, 40)]))
def test_repeated_rows_of_any_shape_and_count(seed, count, shape):
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.repeat(np.arange(count), rng.integers(2, 4, count)))
    assert_apart(
        track_from_arrays(rng.normal(size=(count, *shape))[rows], rng.random(count)[rows]).data, len(rows)
    )


@pytest.mark.parametrize("kind", [np.float16, np.float64, np.int64, np.uint8, bool])
def test_copies_are_found_in_every_type_and_whatever_their_labels(kind):
    rng = np.random.default_rng(0)
    x = np.asfortranarray(np.tile(rng.integers(0, 2 if kind is bool else 9, (50, 64)), (3, 1)).astype(kind))
    assert find_copies(x, rng.integers(0, 2, 150)).tolist() == list(range(50)) * 3


def test_zero_has_one_sign():
    x = np.tile(np.random.default_rng(0).normal(size=(30, 4)), (2, 1))
    x[:30, 0], x[30:, 0] = 0.0, -0.0
    assert find_copies(x, np.arange(60) % 2).tolist() == list(range(30)) * 2


def test_an_oversampled_class_keeps_its_share_and_its_copies_together():
    x = np.random.default_rng(0).normal(size=(220, 5))
    rows = np.r_[np.arange(200), np.repeat(np.arange(200, 220), 10)]
    data = track_from_arrays(x[rows], rows >= 200).data
    assert_apart(data, 400)
    assert [y.bincount().tolist() for _, y in splits(data)] == [[120, 120], [40, 40], [40, 40]]


def by_chance():
    rng = np.random.default_rng(0)
    bits, levels, noise = rng.integers(0, 2, (1000, 4)), rng.integers(0, 10, (1000, 2)), rng.normal(size=1000)
    text = rng.choice(["the ", "a ", "cat "], 9000)
    tokens = np.frombuffer("".join(text).encode(), np.uint8)[:17_000].astype(int).reshape(-1, 17)
    yield "parity", bits.astype(float), bits.sum(1) % 2
    yield "one-hot", np.eye(10)[levels].reshape(1000, -1), noise
    yield "ages", rng.integers(18, 90, 1000).astype(float), noise
    yield "a lookup table", levels[:, :1], levels[:, 0] * 7 % 10
    yield "powers of a dose", (1.0 + levels[:, :1]) ** np.arange(1, 5), noise
    yield "empty rows", rng.normal(size=(1000, 20)) * (noise > 0.5)[:, None], bits[:, 0]
    yield "phrases", tokens[:, :-1], tokens[:, 1:]


@pytest.mark.parametrize(("x", "y"), [pytest.param(x, y, id=name) for name, x, y in by_chance()])
def test_rows_that_new_data_would_repeat_too_are_no_copies(x, y):
    assert len(np.unique(x, axis=0)) < len(x) and find_copies(x, y) is None


def test_a_generated_track_keeps_copies_together_in_silence(capsys):
    def doubled(seed):
        x = np.tile(np.random.default_rng(seed).normal(size=(50, 3)), (2, 1))
        return x, x.sum(1)

    assert_apart(track_from_function(doubled, task="regression").data(0), 100)
    assert not capsys.readouterr().err


def test_a_table_without_copies_keeps_the_split_that_saved_runs_have():
    data = track_from_arrays(np.arange(20.0), np.arange(20) % 2, standardize=False).data
    assert data.test[0].flatten().tolist() == [3, 0, 15, 12] and data.test_groups is None


PROSE = "".join(np.random.default_rng(0).choice(list("abcdefgh \n"), 20_000))


def read(tmp_path, text):
    (tmp_path / "text.txt").write_text(text)
    data = text_track(tmp_path / "text.txt", context=20).data
    return ["".join(data.info["alphabet"][i] for i in y.flatten()) for _, y in splits(data)]


def test_held_out_text_loses_the_passages_that_earlier_text_has(tmp_path, capsys):
    text = PROSE[:16_500] + PROSE[3003:3703] + PROSE[17_200:19_000] + PROSE[17_300:17_900] + PROSE[19_600:]
    train, validation, test = read(tmp_path, text)
    assert train == text[1 : len(train) + 1]
    assert PROSE[3303:3323] not in validation and PROSE[17_500:17_520] not in test
    assert validation.startswith(text[16_001:16_400]) and test.endswith(text[19_700:19_981])
    assert "test windows are left out, as copies" in capsys.readouterr().err


def test_a_text_that_was_saved_twice_is_refused_but_boilerplate_stays(tmp_path):
    with pytest.raises(InputError, match="from character 32,000 on, is a copy of earlier text"):
        read(tmp_path, 2 * PROSE)
    text = "".join(PROSE[:300] + PROSE[i : i + 700] for i in range(300, 14_300, 700))
    assert read(tmp_path, text)[2] == text[18_001:19_981]
