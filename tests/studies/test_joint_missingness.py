import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from stagebench.studies import joint_missingness
from stagebench.studies.joint_missingness import JointModel, joint_loss, logistic_slope
from stagebench.tracks.synthetic import UNLABELLED
from stagebench.tracks.synthetic import uncertainty_missingness_classification as track
from tests.studies.running import configured, signature_of


@pytest.mark.parametrize("slope", [2.0, -2.0])
def test_a_planted_slope_is_recovered(slope):
    study = configured(
        "joint_missingness", slope=slope, lr=0.003, wd=0, n_train=8000, epochs=4, batch_size=256
    )
    observed, confirmed = signature_of(study, seeds=3)
    assert observed["idea_b"] == pytest.approx(slope, abs=0.4)
    assert confirmed == (slope > 0)


def test_signature_is_false_without_a_slope_though_the_learned_b_is_positive():
    observed, confirmed = signature_of(configured("joint_missingness", slope=0, lr=0.01, wd=0), seeds=3)
    assert observed["idea_b"] > 0
    assert not confirmed


@pytest.mark.parametrize("loss", [track.loss, joint_loss], ids=["baseline", "idea"])
def test_a_batch_without_labels_and_saturated_scores_are_no_error(loss):
    data = track.data(0)
    model = JointModel(data)
    value = loss(model, 1e4 * data.train[0][:4], torch.full([4], UNLABELLED), torch.ones(4))
    value.backward()
    assert value.isfinite() and model.head.weight.grad.isfinite().all()


def test_a_starts_at_the_logit_of_the_missing_rate():
    data = track.data(0)
    torch.testing.assert_close(JointModel(data).a.sigmoid(), data.train[2].mean())


def test_logistic_slope_and_its_z_score():
    rng = np.random.default_rng(0)
    entropies = rng.random(400)
    missing = (rng.random(400) < entropies).astype(float)
    expected = LogisticRegression(C=np.inf, tol=1e-8).fit(entropies[:, None], missing).coef_[0, 0]
    assert logistic_slope(entropies, missing)[0] == pytest.approx(expected, rel=1e-3)
    null_scores = [logistic_slope(entropies, rng.permutation(missing))[1] for _ in range(300)]
    assert np.std(null_scores) == pytest.approx(1, abs=0.15)
    assert abs(logistic_slope(np.zeros(400), missing)[1]) < 0.01


def test_math_check_passes_and_notices_a_wrong_loss(monkeypatch):
    assert joint_missingness.math_check()["passed"]
    monkeypatch.setattr(joint_missingness, "entropy", lambda log_probabilities: -log_probabilities.mean(-1))
    assert not joint_missingness.math_check()["passed"]
