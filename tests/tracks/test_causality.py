"""A language model that reads ahead is refused, and no other is."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Arm, InputError, Study, text_track


class Attention(nn.Module):
    def __init__(self, letters, causal, dropout=0.0, start=None):
        super().__init__()
        self.causal, self.dropout = causal, dropout
        self.embed, self.qkv = nn.Embedding(letters, 16), nn.Linear(16, 48)
        self.out, self.head = nn.Linear(16, 16), nn.Linear(16, letters)
        if start is not None:
            for layer in (self.out, self.head):
                layer.weight.data *= start

    def forward(self, x):
        h = self.embed(x)
        mixed = F.scaled_dot_product_attention(
            *self.qkv(h).chunk(3, -1), is_causal=self.causal, dropout_p=self.dropout
        )
        return self.head(h + self.out(mixed))


@pytest.fixture(scope="module")
def track(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "noise.txt"
    path.write_text("".join(np.random.default_rng(0).choice(list("abcdefgh"), 20_000)))
    return text_track(path, context=32)


@pytest.mark.parametrize("start", [None, 0.0, 1e-6])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_an_untrained_model_shows_whether_it_is_causal(track, dropout, start):
    torch.manual_seed(0)
    causal, leaking = (Attention(8, causal, dropout, start).eval() for causal in (True, False))
    weights = [weight.clone() for weight in causal.parameters()]
    for rows in (slice(None), [7]):
        test = [column[rows] for column in track.data.test]
        torch.manual_seed(1)
        loss, state = track.loss(causal, *test), torch.get_rng_state()
        torch.manual_seed(1)
        assert track.metric(causal, *test) == loss and torch.equal(state, torch.get_rng_state())
        with pytest.raises(InputError, match="looks ahead"):
            track.metric(leaking, *test)
    assert all(map(torch.equal, weights, causal.parameters()))


@pytest.mark.parametrize("start", [None, 0.0])
def test_a_study_is_refused_before_it_trains(track, start):
    baseline = Arm("causal", lambda: Attention(8, True, 0.2, start))
    idea = Arm("ahead", lambda: Attention(8, False, 0.2, start))
    with pytest.raises(InputError, match=r"arm 'ahead'(.|\n)*looks ahead"):
        Study("leak", track, baseline, idea, epochs=10_000).run(out=None, quiet=True)


def test_noise_that_cannot_be_repeated_is_refused(track):
    model, own = Attention(8, False), np.random.default_rng(0)
    with pytest.raises(InputError, match="predicts otherwise each time"):
        track.metric(lambda x: model(x) + torch.from_numpy(own.random((*x.shape, 8))), *track.data.test)


def test_a_recurrent_model_with_tied_weights_passes_unless_it_is_bidirectional(track):
    class Recurrent(nn.Module):
        def __init__(self, both):
            super().__init__()
            self.embed, self.head = nn.Embedding(8, 6), nn.Linear(6, 8)
            self.gru = nn.GRU(6, 3 if both else 6, batch_first=True, bidirectional=both)
            self.head.weight = self.embed.weight

        def forward(self, x):
            return self.head(self.gru(self.embed(x))[0])

    model = Recurrent(False)
    assert track.metric(model, *track.data.test) == track.loss(model, *track.data.test)
    with pytest.raises(InputError, match="looks ahead"):
        track.metric(Recurrent(True), *track.data.test)


def test_the_test_text_is_twenty_contiguous_stretches(track):
    groups = track.data.test_groups
    assert groups.unique_consecutive().tolist() == list(range(20)) and np.ptp(groups.bincount().numpy()) <= 1


def test_a_metric_of_the_studys_own_does_not_switch_the_check_off(track):
    arms = (Arm(f"causal={causal}", lambda c=causal: Attention(8, c, 0.0, None)) for causal in (True, False))
    study = Study("leak", track, *arms, metric=track.loss, higher_is_better=False, epochs=10_000)
    with pytest.raises(InputError, match=r"causal=False(.|\n)*looks ahead"):
        study.run(out=None, quiet=True)
