"""PyTorch's audit catches faults planted in the fast engines, and the runs then give the loop's result."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import InputError
from stagebench.training.engines.native import engine as native
from stagebench.training.engines.native import execution
from stagebench.training.engines.vmap import update as vmap_update
from stagebench_kernels.closeness import is_close, norm
from stagebench_kernels.compiler.trace.lowering import RULES
from stagebench_kernels.stacked.batching import rules
from tests.training.plain import assert_losses, assert_states, loop, mlp, mse, short, table


@pytest.fixture
def plant(monkeypatch):
    """Replaces the rule for a PyTorch function by `fault(right rule, *arguments)`."""

    def plant(function, fault):
        rule = RULES[function]
        monkeypatch.setitem(
            RULES, function, rule._replace(lower=lambda *args, **kwargs: fault(rule.lower, *args, **kwargs))
        )

    yield plant
    native.forget_plans()


@pytest.fixture
def after_native_steps(monkeypatch):
    """Calls `fault(state, losses)` whenever the native engine has taken some steps."""
    train_steps = execution.train_steps

    def plant(fault):
        def faulty(state, *arguments):
            losses = train_steps(state, *arguments)
            with torch.no_grad():
                fault(state, losses)
            return losses

        monkeypatch.setattr(execution, "train_steps", faulty)

    return plant


def assert_caught(capsys, cause, **options):
    for run in short(**options, seeds=range(3)):
        model, losses = loop(**options, seed=run.seed)
        assert run.engine == "eager"
        assert_losses(run.losses, losses, 1e-5)
        assert_states(run.model, model, 1e-5)
    [line] = capsys.readouterr().err.splitlines()
    assert "training on eager" in line and cause in line


def test_a_fault_in_an_operators_gradient(plant, capsys):
    plant(torch.tanh, lambda tanh, x: tanh(x) + (x - x.detach()) * 0.02)
    assert_caught(capsys, "gradient of `0.weight` differs from PyTorch's")


def test_a_fault_that_only_trained_weights_reach(plant, capsys):
    plant(F.linear, lambda linear, *args: (y := linear(*args)).apply("minimum", 4.0) + y * 0.0)
    x, y = table()
    assert_caught(capsys, "loss differs", data=(x, y + 20), epochs=30)


def test_a_fault_in_the_short_batchs_plan(plant, capsys):
    plant(F.mse_loss, lambda loss, x, *args, **kwargs: loss(x, *args, **kwargs) * (x.shape[0] / 8))
    assert_caught(capsys, "on the short batch", data=table(20))


def test_a_fault_behind_dropout(plant, capsys):
    plant(torch.tanh, lambda tanh, x: tanh(x * 1.02))
    assert_caught(capsys, "differs from PyTorch's", make_model=lambda: mlp().insert(2, nn.Dropout(0.5)))


def test_a_fault_under_the_users_own_optimiser(plant, capsys):
    plant(torch.tanh, lambda tanh, x: tanh(x) + (x - x.detach()) * 0.02)
    assert_caught(
        capsys, "gradient of", optimizer=lambda model: torch.optim.RMSprop(model.parameters(), 0.01)
    )


@pytest.mark.parametrize("first", [0, 4], ids=["from the start", "late"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda state: state.model[2].weight.mul_(0.999), "update of `2.weight`"),
        (lambda state: state.optimizer.slots["2.bias"].second.mul_(1.1), "second moment of `2.bias`"),
        (lambda state: state.model[1].running_var.mul_(1.01), "buffer `1.running_var`"),
    ],
    ids=["weights", "moments", "buffers"],
)
def test_a_fault_in_the_update(after_native_steps, capsys, first, fault, cause):
    after_native_steps(lambda state, losses: state.optimizer.slots["2.bias"].count > first and fault(state))
    layers = lambda: nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 2))  # noqa: E731
    assert_caught(capsys, cause, make_model=layers)


@pytest.mark.parametrize("optimizer", ["adam", torch.optim.RMSprop])
@pytest.mark.parametrize("in_gradient", [False, True])
def test_a_divergence_that_pytorch_does_not_confirm(plant, capsys, optimizer, in_gradient):
    def nan_on_large_inputs(tanh, x):
        poison = (x.apply("abs") > 50.0).where(math.nan, 0.0)
        return tanh(x) + ((x > 1e9).where(x * poison, 0.0) if in_gradient else poison)

    plant(torch.tanh, nan_on_large_inputs)
    x, y = table(80)
    x[50] = 1000
    make = torch.optim.Adam if optimizer == "adam" else optimizer
    [run] = short(data=(x, y), optimizer=optimizer)
    assert (run.engine, run.diverged) == ("eager", False)
    assert_losses(run.losses, loop(data=(x, y), optimizer=lambda model: make(model.parameters(), 0.01))[1])
    assert "diverged on the native engine, and does not in PyTorch" in capsys.readouterr().err


@pytest.mark.parametrize("optimizer", ["sgd", torch.optim.ASGD])
def test_a_true_divergence_stays_on_its_engine(engine, optimizer, capsys):
    def make_model():
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 2))

    for run in short(
        make_model, grid={"lr": [1.5, 30]}, optimizer=optimizer, epochs=20, seeds=range(4), engine=engine
    ):
        assert run.diverged and run.engine == engine and np.isfinite(run.losses[:-1]).all()


@pytest.mark.parametrize("fault", [math.nan, 1.02], ids=["NaN", "a wrong gradient"])
def test_a_fault_in_one_of_vmaps_own_rules(monkeypatch, fault):
    def tanh(draws, x):
        return x.tanh() + torch.where(x > 1e9, x * fault, 0) + (x - x.detach()) * (0.02 if fault > 1 else 0)

    monkeypatch.setitem(rules._RULES, torch.tanh, tanh)
    with pytest.raises(InputError, match=r"the vmap engine's .* differs from PyTorch's"):
        short(lambda: mlp().insert(2, nn.Dropout(0.5)), engine="vmap")


def test_the_audit_changes_no_bit(monkeypatch, engine):
    options = {
        "make_model": lambda: mlp().insert(2, nn.Dropout(0.2)).insert(1, nn.BatchNorm1d(8)),
        "data": table(20),
    }
    [audited] = short(**options, engine=engine)
    for name in ("before_steps", "after_steps", "after_stage"):
        monkeypatch.setattr(f"stagebench.training.checks.audit.Audit.{name}", lambda *_: None)
    [bare] = short(**options, engine=engine)
    assert audited.losses == bare.losses
    assert_states(audited.model, bare.model, tolerance=0)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("lr", [0, 1e-7, 0.03, 0.3])
def test_no_false_alarm_on_a_run_that_has_learned_its_data_by_heart(optimizer, lr):
    x, y = table(12)

    def classify(model, x, y):
        return F.cross_entropy(model(x), y)

    def make_model():
        return nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))

    for data, loss in (((x, y.argmax(1)), classify), ((x, y), mse)):
        for seed in range(3):
            options = {"grid": {"lr": lr}, "optimizer": optimizer, "batch_size": 12, "epochs": 1500}
            assert short(make_model, data, loss, seeds=[seed], **options)[0].engine == "native"


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_the_comparison_holds_where_squares_leave_the_range_of_float32(size):
    expected = torch.tensor([size, -size, math.inf, math.nan])
    allowed = 1e-3 * norm(expected)
    assert is_close(expected * 1.0005, expected, allowed)
    assert not is_close(expected * 1.002, expected, allowed)
    assert not is_close(expected.where(~expected.isinf(), math.nan), expected, allowed)


def in_later_runs(draws, fault):
    """Zero in the first run of a stack, and so in a stack of one."""
    return fault * (draws.run > 0)


@pytest.mark.parametrize("late", [False, True], ids=["from the start", "on trained weights"])
def test_a_batching_rule_that_is_right_for_the_first_run_alone(monkeypatch, capsys, late):
    def linear(draws, x, weight, bias):
        y = F.linear(x, weight, bias)
        return y + in_later_runs(draws, (y - 4).relu() if late else 0.1)

    def loss(model, x, y):
        return mse(model, x, y) + 0 * model(x).double().mean().float()

    monkeypatch.setitem(rules._RULES, F.linear, linear)
    options = {"data": (table()[0], table()[1] + 20), "loss": loss, "epochs": 30 if late else 2}
    runs = short(**options, seeds=range(16))
    assert {run.engine for run in runs} == {
        "eager"
    } and "vmap engine's loss differs" in capsys.readouterr().err
    assert_losses(runs[-1].losses, loop(**options, seed=15)[1])


def test_a_stacked_update_that_is_right_for_the_first_run_alone(monkeypatch):
    def faulty(self, *arguments, apply=vmap_update.StackedUpdate.apply):
        apply(self, *arguments)
        self._places[0][1:] *= 0.99

    monkeypatch.setattr(vmap_update.StackedUpdate, "apply", faulty)
    with pytest.raises(InputError, match=r"vmap engine's update of `0\.weight` differs"):
        short(optimizer=torch.optim.RMSprop, seeds=range(3), engine="vmap")
