from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from stagebench import (
    Cyclic,
    GainGraph,
    InputError,
    diabetes_track,
    digits_track,
    mnist1d_track,
    sparse_attention,
    text_track,
    track_from_arrays,
)
from stagebench_kernels import resources


def test_digit_patches_are_squares_of_the_same_images():
    table, tokens = digits_track().data, digits_track(patch=2).data
    assert table.outputs == 10
    assert sum(len(part[0]) for part in (table.train, table.validation, table.test)) == 1797
    assert torch.equal(tokens.test[0][:, 6], table.test[0].view(-1, 8, 8)[:, 2:4, 4:6].flatten(1))
    assert torch.equal(tokens.test[1], table.test[1])
    with pytest.raises(InputError, match="1, 2 or 4"):
        digits_track(patch=3)


def test_least_squares_beats_a_constant_on_diabetes():
    track = diabetes_track()
    weights = torch.linalg.lstsq(*track.data.train).solution
    assert track.loss(lambda x: x @ weights, *track.data.test) < 0.7 * track.constant(track.data)


@pytest.fixture
def story(tmp_path):
    path = tmp_path / "story.txt"
    path.write_text("der Bär läuft. " * 60 + "X" * 100, encoding="utf-8")
    return path


def test_text_is_cut_in_order_and_each_target_is_the_next_character(story):
    data = text_track(story, context=16).data
    x, y = ("".join(data.info["alphabet"][i] for i in part.flatten()) for part in data.train)
    text = story.read_text(encoding="utf-8")
    assert (x, y) == (text[:784], text[1:785])
    assert data.test[0].unique().tolist() == [data.info["alphabet"].index("X")]
    assert text_track(story, context=16, characters=900).data.outputs == data.outputs - 1
    with pytest.raises(InputError, match="needs at least 1,290"):
        text_track(story, context=128)


@pytest.mark.parametrize("causal", [True, False])
def test_a_gain_pattern_must_be_made_causal(story, causal):
    torch.manual_seed(0)
    track = text_track(story, context=16)
    pattern = GainGraph.random(16, Cyclic(4), edges=20, seed=0).pattern()
    embed, head = nn.Embedding(track.data.outputs, 8), nn.Linear(8, track.data.outputs)

    def model(x):
        h = embed(x)[:, None]
        return head(sparse_attention(h, h, h, pattern.to_causal() if causal else pattern)[:, 0])

    for split in (track.data.validation, track.data.test):
        if causal:
            assert track.metric(model, *split) == track.loss(model, *split)
        else:
            with pytest.raises(InputError, match="looks ahead"):
                track.metric(model, *split)


def test_digit_images_are_the_same_rows():
    images, table = digits_track(images=True).data, digits_track().data
    assert torch.equal(images.test[0], table.test[0].view(-1, 1, 8, 8))
    with pytest.raises(InputError, match="not both"):
        digits_track(patch=2, images=True)


def test_mnist1d_is_the_published_data_scaled_by_its_training_split():
    state = np.random.get_state()[1].copy()
    data = mnist1d_track().data
    assert (np.random.get_state()[1] == state).all()
    assert [split[0].shape for split in (data.train, data.validation, data.test)] == [
        (rows, 40) for rows in (4000, 1000, 1000)
    ]
    # From the authors' generator, whose scaling has also seen the test split.
    assert data.train[1][:10].tolist() == [2, 6, 4, 5, 6, 6, 6, 0, 3, 1]
    assert data.train[0][0, :4].tolist() == pytest.approx([-0.3320, -0.4719, -0.7787, -1.0097], abs=0.004)
    assert data.test[0][-1, -3:].tolist() == pytest.approx([0.6599, 0.8777, 1.1932], abs=0.004)
    assert [data.train[0].mean(), data.train[0].std()] == pytest.approx([0, 1], abs=1e-5)
    assert torch.cdist(data.validation[0], data.train[0]).min() > 0.1


def test_random_windows_differ_by_seed_and_stay_in_the_training_text(tmp_path):
    path = tmp_path / "letters.txt"
    path.write_text("".join(map(chr, range(0x4E00, 0x4E00 + 100))), encoding="utf-8")  # an id is a position
    track, plain = text_track(path, context=8, windows=1000), text_track(path, context=8).data
    x, y = track.data(0).train
    assert x.shape == (1000, 8) and (x.diff() == 1).all() and torch.equal(y, x + 1)
    assert x[:, 0].unique().tolist() == list(range(72))
    assert torch.equal(x, track.data(0).train[0]) and not torch.equal(x, track.data(1).train[0])
    assert torch.equal(track.data(1).test[0], plain.test[0])
    with pytest.raises(InputError, match="would need about"):
        text_track(path, context=8, windows=10**13)


def test_an_accent_that_is_stored_apart_joins_its_letter(tmp_path):
    (tmp_path / "menu.txt").write_text("cafe\u0301 café " * 20, encoding="utf-8")
    assert text_track(tmp_path / "menu.txt", context=4).data.info["alphabet"] == " acfé"


def test_text_and_arrays_that_do_not_fit_are_refused_with_the_estimate(tmp_path, monkeypatch):
    (tmp_path / "long.txt").write_text("abcd" * 25_000)
    monkeypatch.setattr(resources, "available_memory", lambda: 10**6)
    with pytest.raises(InputError, match=r"100,000 characters of .* about 3.2 MB"):
        text_track(tmp_path / "long.txt")
    assert text_track(tmp_path / "long.txt", characters=9999).data.info["alphabet"] == "abcd"
    with pytest.raises(InputError, match=r"\[100, 5000\] would need about 4.0 MB"):
        track_from_arrays(np.ones((100, 5000), np.uint8), np.arange(100) % 2)


@pytest.mark.parametrize("wrap", [SimpleNamespace, dict])
def test_a_model_may_return_its_scores_as_logits(story, wrap):
    track = text_track(story, context=16)
    model = nn.Embedding(track.data.outputs, track.data.outputs)
    for score in (track.loss, track.metric):
        assert score(lambda x: wrap(logits=model(x)), *track.data.test) == score(model, *track.data.test)
    with pytest.raises(InputError, match="returns a tuple"):
        track.loss(lambda x: (model(x), None), *track.data.test)


def test_a_large_split_is_scored_in_batches():
    track, rows = digits_track(), []
    x, y = (column.repeat_interleave(30, 0) for column in track.data.test)
    model = nn.Linear(64, 10).eval()
    model.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    whole = track.loss(model, x, y).item()
    with torch.no_grad():
        assert track.loss(model, x, y).item() == pytest.approx(whole)
    assert rows == [len(x), len(x) // 2, len(x) // 2]
