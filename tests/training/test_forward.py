"""A metric's calls of the model are answered by forward-only plans, and give PyTorch's values."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Arm, Study, track_from_arrays
from stagebench.training.engines.native import forward
from stagebench.training.interface import natively
from tests.training.plain import mlp, table
from tests.training.test_observing import observed

X, Y = table(13, seed=1)


@pytest.fixture
def answers(monkeypatch):
    """Grows by one for each call that a plan answers."""
    given, result = [], forward._Planned.result
    monkeypatch.setattr(forward._Planned, "result", lambda self: given.append(self) or result(self))
    return given


def check(metric, make_model=mlp, **options):
    def observe(run):
        torch.manual_seed(0)
        with natively(run, "split"):
            found = metric(run.evaluated, X.clone(), Y.clone())
        torch.manual_seed(0)
        return float(found), float(metric(run.evaluated, X.clone(), Y.clone()))

    for run in observed(observe, make_model=make_model, seeds=[0, 1], observe_every=1, **options):
        found, expected = zip(*run.observations, strict=True)
        assert found == pytest.approx(expected, rel=1e-5) and len(set(expected)) > 1
        assert "_compiled_call_impl" not in vars(run.model)


def error(model, x, y):
    return F.mse_loss(model(x), y)


def in_numpy(model, x, y):
    return (model(x).numpy().argmax(1) == y.numpy().argmax(1)).mean() + error(model, x, y).item()


def in_batches(model, x, y):
    return F.mse_loss(torch.cat([model(part) for part in x.split(5)]), y)


def normalised():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))


@pytest.mark.parametrize(
    ("metric", "make_model", "calls"),
    [(error, mlp, 1), (in_numpy, mlp, 2), (in_batches, mlp, 3), (error, normalised, 1)],
)
def test_every_call_after_the_first_pass_is_native(metric, make_model, calls, answers, capsys):
    check(metric, make_model)
    assert len(answers) == 2 * 8 * calls and not capsys.readouterr().err


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, scale=None):
        if self.training:
            return self.body(x)
        assert not x.isnan().any()
        return {"scores": self.body(x) * scale.sum(), "none": None, "more": (self.body[0](x),)}


def test_keywords_constants_conditions_and_several_outputs(answers):
    scale = torch.tensor([0.5, 1.0])

    def metric(model, x, y):
        out = model(x, scale=scale)
        return F.mse_loss(out["scores"], y) + out["more"][0][3, 7]

    check(metric, Several)
    assert len(answers) == 2 * 8


def test_a_weight_average_is_what_is_measured(answers):
    def average(run):
        if run.evaluated is run.model:
            run.evaluated = copy.deepcopy(run.model)
        for mean, weight in zip(run.evaluated.parameters(), run.model.parameters(), strict=True):
            mean.lerp_(weight, 0.3)

    check(error, after_step=average)
    assert len(answers) == 2 * 8


def with_halved_weights(model, x, y):
    model[0].weight.data.mul_(0.5)
    value = error(model, x, y)
    model[0].weight.data.mul_(2)
    return value


def of_a_changed_copy(model, x, y):
    other = copy.deepcopy(model)
    other[0].weight.zero_()
    return error(other, x, y) + error(model, x, y)


def with_dropout(model, x, y):
    model[2].train()
    value = error(model, x, y)
    model[2].eval()
    return value


def with_changed_inputs(model, x, y):
    return error(model, x, y) + error(model, x.mul_(2), y)


def with_a_gradient(model, x, y):
    with torch.enable_grad():
        return torch.autograd.grad(model(x.requires_grad_()).sum(), x)[0].norm()


def under_autocast(model, x, y):
    with torch.autocast("cpu"):
        return F.mse_loss(model(x).float(), y)


@pytest.mark.parametrize(
    "metric",
    [
        with_halved_weights,
        of_a_changed_copy,
        with_dropout,
        with_changed_inputs,
        with_a_gradient,
        under_autocast,
    ],
)
def test_a_metric_that_changes_the_call_gets_pytorchs_answer(metric):
    check(metric, normalised)


@pytest.mark.parametrize(
    ("in_evaluation", "cause"),
    [
        (lambda x: x + torch.randn_like(x), "it draws random numbers"),
        (lambda x: torch.linalg.qr(x)[0], "qr`: no native operator"),
        (lambda x: x.double(), "other than float32 tensors"),
    ],
)
def test_one_line_says_why_pytorch_does_it(in_evaluation, cause, answers, capsys):
    def make_model():
        model = mlp()
        model.register_forward_hook(lambda module, _, out: out if module.training else in_evaluation(out))
        return model

    check(error, make_model)
    [line] = capsys.readouterr().err.splitlines()
    assert "PyTorch computes the metric" in line and cause in line and not answers


def test_inputs_that_are_refilled_through_numpy(answers, capsys):
    def metric(model, x, y):
        rows, total = x.numpy(), error(model, x, y)
        for column in range(4):
            rows[:, column] = rows[::-1, column].copy()
            total += error(model, torch.from_numpy(rows), y)
        return total

    check(metric)
    assert len(answers) == 2 * 8 * 5 and not capsys.readouterr().err


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.register_buffer("kept", torch.ones(4, dtype=torch.bool))

    def forward(self, x):
        return self.body(torch.where(self.kept, x, 0.0))


def test_a_mask_that_the_metric_changes(capsys):
    def metric(model, x, y):
        whole, model.kept[0] = error(model, x, y), False
        ablated, model.kept[0] = error(model, x, y), True
        return ablated - whole + 1

    check(metric, Masked)
    assert not capsys.readouterr().err


def test_a_model_that_writes_to_its_input(capsys):
    check(lambda model, x, y: error(model, x, y) + x.sum(), lambda: mlp().insert(0, nn.ReLU(inplace=True)))
    assert "the model writes to its input" in capsys.readouterr().err


@pytest.mark.parametrize("sound_calls", [0, 3])
def test_the_audit_finds_a_wrong_plan(sound_calls, monkeypatch, capsys):
    calls, evaluate = [], forward.evaluate

    def faulty(*arguments, **options):
        calls.append(None)
        return evaluate(*arguments, **options) * (1.01 if len(calls) > sound_calls else 1)

    def observe(run):
        with natively(run, "split"):
            found = error(run.model, X, Y)
        return math.isclose(found, error(run.model, X, Y), rel_tol=1e-5)

    monkeypatch.setattr(forward, "evaluate", faulty)
    [run] = observed(observe, observe_every=1, epochs=4)
    assert all(run.observations[8 if sound_calls else 0 :])
    assert "forward pass differs from PyTorch's" in capsys.readouterr().err


def test_a_study_scores_as_on_eager(answers):
    x, _ = table(90)
    track = track_from_arrays(x, (x[:, 0] > x[:, 1]).long(), task="classification", metric="accuracy")
    arms = Arm("Adam", mlp), Arm("SGD", optimizer="sgd")
    study = Study("scores", track, *arms, grid={"lr": [0.05]}, epochs=6, batch_size=16)
    fast, plain = (study.run(engine=engine, out=None, seeds=2, quiet=True) for engine in ("native", "eager"))
    assert len(answers) >= 4 * 5
    for arm in ("baseline", "idea"):
        assert fast.report["bench_report"][arm] == plain.report["bench_report"][arm]
