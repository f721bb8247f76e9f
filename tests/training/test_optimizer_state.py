"""An optimiser of the user's goes on where it was: in a fork, with other settings, and on another model."""

import copy

import pytest
import torch
from torch import nn

from stagebench import InputError
from tests.training.plain import assert_states, loop, short


class Bookish(torch.optim.Optimizer):
    """Keeps something in each place that public optimisers use."""

    def __init__(self, weights, lr, damping=0.5):
        super().__init__(weights, {"lr": lr, "k": 0})
        self.damping, self.calls = damping, 0
        self.means = [torch.zeros_like(weight) for weight in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        self.calls += 1
        group["k"] += 1
        group["seen"] = group.get("seen", 0) + 1
        self.state["total"] = self.state.get("total", 0) + 1
        scale = 4 / (self.calls + group["k"] + group["seen"] + self.state["total"])
        for weight, mean in zip(group["params"], self.means, strict=True):
            weight -= group["lr"] * scale * mean.lerp_(weight.grad, self.damping)


@pytest.mark.parametrize(
    "change",
    [lambda run: run.set(lr=0.1), lambda run: run.replace(copy.deepcopy(run.model))],
    ids=["set", "replace"],
)
def test_a_change_that_changes_nothing(engine, change):
    def procedure(run):
        for _ in range(3):
            run.train(2)
            change(run)

    [run] = short(optimizer=Bookish, grid={"lr": 0.1}, procedure=procedure, engine=engine)
    assert_states(run.model, loop(optimizer=lambda model: Bookish(model.parameters(), 0.1))[0], 1e-6)


def test_new_settings_meet_the_old_progress():
    made = []

    def retune(model):
        if made[0].calls == 3:
            made[0].damping, made[0].param_groups[0]["lr"] = 0.9, 0.2

    def procedure(run):
        run.train(3)
        run.set(lr=0.2, damping=0.9)
        run.train()

    expected, _ = loop(
        optimizer=lambda m: made.append(Bookish(m.parameters(), 0.1)) or made[0], after_step=retune
    )
    assert_states(short(optimizer=Bookish, grid={"lr": 0.1}, procedure=procedure)[0].model, expected, 1e-6)


def scheduled(model, lr):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    vars(model)["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return optimizer


def clipped(model, lr):
    def clip(*_):
        nn.utils.clip_grad_value_(model.parameters(), 0.01)

    optimizer = torch.optim.SGD(model.parameters(), lr)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def step_the_scheduler(model):
    if hasattr(model, "scheduler"):
        model.scheduler.step()


@pytest.mark.parametrize("optimizer", [Bookish, scheduled, clipped])
def test_a_fork_steps_its_own_optimiser(optimizer):
    def procedure(run):
        run.train(2)
        (fork := run.fork()).train()
        run.notes["fork"] = fork.model
        run.train()

    options = {"optimizer": optimizer, "grid": {"lr": 0.1}, "after_step": step_the_scheduler}
    [run], [plain] = short(procedure=procedure, **options), short(**options)
    assert_states(run.model, plain.model, 1e-6)
    assert_states(run.notes["fork"], plain.model, 1e-6)


def test_a_rate_that_a_scheduler_copies_must_be_named():
    with pytest.raises(InputError, match="must name it"):
        short(optimizer=lambda model: scheduled(model, 0.1), after_step=step_the_scheduler)


def test_a_patched_stock_optimiser_is_not_fused_away(monkeypatch):
    step = torch.optim.Adam([torch.ones(1)]).step.__func__
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: (step(self), step(self)))
    assert_states(short(optimizer=torch.optim.Adam)[0].model, loop()[0])
