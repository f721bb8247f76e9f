import pytest
import torch
from torch import nn

from stagebench import (
    Cyclic,
    GainGraph,
    InputError,
    diabetes_track,
    digits_track,
    sparse_attention,
    text_track,
)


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
