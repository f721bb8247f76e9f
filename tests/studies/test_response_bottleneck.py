from dataclasses import replace

import pytest
import torch

from stagebench import Splits, train
from stagebench.studies import response_bottleneck
from tests.studies.running import bench_report, configured, signature_of


def planted(response):
    """Windows of 6 whose target is `response` times the middle input, plus noise."""

    def data(seed):
        x = torch.randn(640, 6, 1)
        y = response * x[:, 3] + (1 - response**2) ** 0.5 * torch.randn(640, 1)
        return Splits(*zip(x.split([512, 64, 64]), y.split([512, 64, 64]), strict=True))

    return data


def study_on(response, **settings):
    study = configured("response_bottleneck", lr=0.003, **settings)
    return replace(study, track=replace(study.track, data=planted(response)))


def test_q_learns_a_planted_response():
    torch.manual_seed(0)
    data = planted(0.95)(0)
    (run,) = train(
        lambda: response_bottleneck.study().idea.model(data),
        data.train,
        loss=response_bottleneck.loss,
        seeds=[0],
        grid={"lr": [0.003], "alpha": [0.2]},
        epochs=20,
    )
    x = data.test[0].clone().requires_grad_()
    slopes = torch.autograd.grad(run.model.forecast_and_response(x)[1].mean(1).sum(), x)[0].mean((0, 2))
    assert slopes.tolist() == pytest.approx([0, 0, 0, 0.95, 0, 0], abs=0.15)


def test_signature_confirms_a_planted_response():
    observed, confirmed = signature_of(study_on(0.95))
    assert confirmed and observed["event_position"] == 3


@pytest.mark.parametrize(("response", "alpha"), [(0.0, 0.2), (0.95, 0.0)], ids=["noise", "q untrained"])
def test_signature_is_false_without_the_effect(response, alpha):
    assert not signature_of(study_on(response, alpha=alpha))[1]


@pytest.mark.parametrize("backbone", response_bottleneck.BACKBONES)
def test_both_arms_start_from_the_same_backbone(backbone):
    study, data = response_bottleneck.study(backbone), planted(0.5)(0)
    torch.manual_seed(3)
    baseline = study.baseline.model(data)
    torch.manual_seed(3)
    assert torch.equal(
        study.idea.model(data).backbone.features(data.test[0]), baseline.features(data.test[0])
    )


def test_the_forecast_sees_nothing_but_z():
    data = planted(0.5)(0)
    model = response_bottleneck.study().idea.model(data)
    model.squeeze.weight.detach().zero_()
    assert model(data.test[0]).std() < 1e-7


def test_the_idea_runs_on_the_recurrent_model():
    report = bench_report(study_on(0.95, backbone="rnn_small", epochs=12), seeds=1)
    assert report["model"] == "rnn_small"
    assert report["idea"]["mean"] < 0.5


def test_math_check():
    check = response_bottleneck.math_check()
    assert check["passed"]
    assert check["observed_G"] == pytest.approx([1, 2.56, 3.04], rel=0.01)
