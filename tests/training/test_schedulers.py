"""Schedulers that the optimiser function returns give the plain loop's result."""

import math
import random
import types
from functools import partial

import numpy as np
import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as stock

from stagebench.training.interface import Job, Recipe, rehearse
from stagebench_kernels.errors import InputError
from tests.training.plain import (
    assert_losses,
    assert_states,
    counting_python_steps,
    loop,
    mlp,
    mse,
    short,
    table,
)
from tests.training.test_updates import Lion

EPOCHS, PER_EPOCH = 6, 3
STEPS = EPOCHS * PER_EPOCH


def warm_cosine(step, steps):
    """With `float`, as such functions usually are."""
    return float(step) / 4 if step < 4 else 0.5 * (1 + math.cos(math.pi * float(step - 4) / (steps - 4)))


class Noam(stock.LRScheduler):
    def get_lr(self):
        step = float(self.last_epoch + 1)
        return [base * min(step**-0.5, step / 8) for base in self.base_lrs]


def by_table(factors):
    return lambda step: factors[int(step)]


def sequential(made, steps):
    parts = [stock.LinearLR(made, 0.1, total_iters=4), stock.CosineAnnealingLR(made, steps - 4)]
    return stock.SequentialLR(made, parts, [4])


SCHEDULERS = {
    "one cycle": lambda made, steps: stock.OneCycleLR(made, 0.03, total_steps=steps),
    "cyclic": lambda made, steps: stock.CyclicLR(made, 0.001, 0.02, step_size_up=4),
    "sequential": sequential,
    "warm restarts": lambda made, steps: stock.CosineAnnealingWarmRestarts(made, 3, 2, eta_min=1e-3),
    "milestones": lambda made, steps: stock.MultiStepLR(made, [2, 4], 0.3),
    "lambda": lambda made, steps: stock.LambdaLR(made, partial(warm_cosine, steps=steps)),
    "array": lambda made, steps: stock.LambdaLR(made, np.linspace(1, 0, steps + 1).__getitem__),
    "steps": lambda made, steps: stock.StepLR(made, 4, 0.5),
    "constant": lambda made, steps: stock.ConstantLR(made, 0.5, 4),
    "linear": lambda made, steps: stock.LinearLR(made, 0.1, total_iters=9),
    "exponential": lambda made, steps: stock.ExponentialLR(made, 0.9),
    "polynomial": lambda made, steps: stock.PolynomialLR(made, steps - 3, 2),
    "cosine": lambda made, steps: stock.CosineAnnealingLR(made, steps),
    "cosine to a floor": lambda made, steps: stock.CosineAnnealingLR(made, steps, eta_min=1e-3),
    "multiplicative": lambda made, steps: stock.MultiplicativeLR(made, lambda step: 1 - 1 / (step + 9)),
    "chained": lambda made, steps: stock.ChainedScheduler([stock.ConstantLR(made), stock.StepLR(made, 5)]),
    "averaging": lambda made, steps: optim.swa_utils.SWALR(made, 0.003, anneal_epochs=6),
    "list": lambda made, steps: stock.LambdaLR(made, by_table([1 / (1 + n % 5) for n in range(steps + 1)])),
    "own class": lambda made, steps: Noam(made),
}


def two_groups(kind, model, lr):
    return kind([{"params": model[0].parameters(), "lr": 2 * lr}, {"params": model[2].parameters()}], lr)


def plainly(make, seed=0, every=1, lr=0.01, epochs=EPOCHS, after_step=None, **options):
    made, taken = [], []

    def optimizer(model):
        made.extend(make(model, lr, STEPS))
        return made[0]

    def step(model):
        taken.append(None)
        if len(taken) % every == 0:
            made[1].step()
        if after_step:
            after_step(model)

    return loop(data=table(20), seed=seed, epochs=epochs, optimizer=optimizer, after_step=step, **options)


def check(make, engine="native", every=1, rates=(0.01,), seeds=(0,), **options):
    """Returns the steps that Python took for each run."""
    with counting_python_steps() as count:
        grid = {"lr": rates}
        runs = short(
            data=table(20), optimizer=make, epochs=EPOCHS, engine=engine, grid=grid, seeds=seeds, **options
        )
    options.pop("procedure", None)
    for run in runs:
        model, losses = plainly(make, run.seed, every, **run.config, **options)
        assert run.engine == engine
        assert_losses(run.losses, losses)
        assert_states(run.model, model)
    return count.call_count / len(runs)


def scheduled(name, kind=optim.AdamW, *interval):
    def make(model, lr, steps):
        return (made := two_groups(kind, model, lr)), SCHEDULERS[name](made, steps), *interval

    return make


@pytest.mark.parametrize("name", SCHEDULERS)
def test_no_python_runs_between_the_steps(name, capsys):
    assert check(scheduled(name), rates=[0.01, 0.003], seeds=[0, 1]) < 6
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "make",
    [
        lambda made: stock.MultiStepLR(made, range(5, 300, 9), 0.9),
        lambda made: stock.SequentialLR(
            made, [stock.LinearLR(made, 0.1, 1, 40) for _ in range(4)], [50, 120, 200]
        ),
    ],
    ids=["milestones", "sequential"],
)
@pytest.mark.parametrize("kind", [optim.AdamW, Lion])
def test_many_milestones_and_many_stages_need_no_python_between_the_steps(make, kind, capsys):
    def procedure(run):
        for _ in range(run.epochs):
            run.train(epochs=1)
            run.notes.setdefault("rates", []).append(run.model.scheduler.get_last_lr())

    def optimizer(model, lr):
        model.scheduler = make(made := kind(model.parameters(), lr))
        return made, model.scheduler

    options = {"optimizer": optimizer, "procedure": procedure, "epochs": 100}
    with counting_python_steps() as count:
        [run] = short(**options, engine="native")
    [plain] = short(**options, engine="eager")
    assert count.call_count < 30 and not capsys.readouterr().err
    assert_losses(run.notes["rates"], plain.notes["rates"], 1e-9)
    assert_losses(run.losses, plain.losses, 1e-2)


@pytest.mark.parametrize(
    ("name", "fused"), [("cosine", True), ("cosine to a floor", False), ("one cycle", False)]
)
@pytest.mark.parametrize("engine", ["native", "vmap"])
def test_adam_stays_one_kernel_while_all_its_rates_change_in_proportion(name, fused, engine):
    lanes = []
    recipe = Recipe(mlp, table(), mse, epochs=EPOCHS, batch_size=8, optimizer=scheduled(name))
    rehearse(
        recipe, Job({"lr": 0.01}, 0), engine=engine, watch=lambda lane, _: lanes.append(lane.state.builtin)
    )
    assert (lanes[-1] is not None) == fused


@pytest.mark.parametrize("name", ["one cycle", "lambda"])
@pytest.mark.parametrize("engine", ["eager", "vmap"])
def test_the_other_engines(name, engine):
    check(scheduled(name), engine, seeds=[0, 1])


@pytest.mark.parametrize("kind", [optim.Adam, Lion])
def test_stepped_after_each_epoch(kind, engine):
    check(scheduled("milestones", kind, "epoch"), engine, every=PER_EPOCH)


@pytest.mark.parametrize("name", ["lambda", "own class"])
def test_beside_a_hook_and_a_schedule(name, capsys):
    options = {"after_step": lambda model: model[0].weight.mul_(0.99)}
    assert check(scheduled(name, Lion), **options) < 8
    assert not capsys.readouterr().err
    [halved], [scaled] = (
        short(optimizer=scheduled("sequential"), grid={"lr": lr}, schedule=schedule)
        for lr, schedule in ((0.01, None), (0.02, lambda step, steps: 0.5))
    )
    assert_losses(scaled.losses, halved.losses)


def test_a_hook_that_can_see_the_scheduler_sees_its_current_rate(capsys):
    def make(model, lr, steps):
        made, model.scheduler = scheduled("warm restarts")(model, lr, steps)
        return made, model.scheduler

    check(make, after_step=lambda model: model[0].weight.mul_(1 - model.scheduler.get_last_lr()[0]))
    assert not capsys.readouterr().err


def test_rates_that_depend_on_the_weights(capsys):
    def make(model, lr, steps):
        made = optim.Adam(model.parameters(), lr)
        return made, stock.LambdaLR(made, lambda step: 9 * model[0].bias[0].abs().item())

    check(make)
    assert not capsys.readouterr().err


def test_rates_that_depend_on_what_the_hook_changes():
    shared = {"factor": 1.0}

    def make(model, lr, steps):
        shared["factor"], made = 1.0, optim.Adam(model.parameters(), lr)
        return made, stock.LambdaLR(made, lambda step: shared["factor"])

    check(make, after_step=lambda model: shared.update(factor=0.8 * shared["factor"]))


@pytest.mark.parametrize("through_the_model", [False, True])
def test_rates_that_depend_on_an_attribute_that_the_hook_changes(through_the_model):
    shared = types.SimpleNamespace()

    def make(model, lr, steps):
        settings = model.settings = types.SimpleNamespace() if through_the_model else shared
        settings.factor, made = 1.0, optim.Adam(model.parameters(), lr)
        return made, stock.LambdaLR(made, lambda step: settings.factor)

    def hook(model):
        model.settings.factor *= 0.8

    check(make, after_step=hook)


def test_rates_that_read_the_optimiser():
    def make(model, lr, steps):
        made = optim.Adam(model.parameters(), lr)
        return made, stock.LambdaLR(made, lambda step: made.param_groups[0]["params"][1][0].abs().item())

    check(make)


@pytest.mark.parametrize("through_a_hook", [False, True])
def test_rates_that_depend_on_what_the_optimiser_changes(through_a_hook):
    def make(model, lr, steps):
        made = optim.Adam(model.parameters(), lr)
        growing = [] if through_a_hook else made.state
        if through_a_hook:
            made.register_step_post_hook(lambda *_: growing.append(None))
        return made, stock.LambdaLR(made, lambda step: 1 / (1 + len(growing)))

    check(make)


def test_a_scheduler_that_anneals_a_layer_too():
    def make_model():
        return torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.LeakyReLU())

    def make(model, lr):
        made, layer = optim.Adam(model.parameters(), lr), model[1]
        return made, stock.LambdaLR(made, lambda step: setattr(layer, "negative_slope", step % 2) or 1.0)

    [fast], [plain] = (short(make_model, optimizer=make, engine=each) for each in ("native", "eager"))
    assert_losses(fast.losses, plain.losses)


@pytest.mark.parametrize("log", [{}, np.zeros(7)], ids=["dict", "array"])
def test_a_scheduler_that_keeps_a_log(log):
    def make(model, lr):
        made = optim.Adam(model.parameters(), lr)
        return made, stock.LambdaLR(made, lambda step: log.__setitem__(step, step) or 1.0)

    short(optimizer=make)
    assert [log[step] for step in range(7)] == list(range(7))


def test_rates_that_are_drawn_differ_by_seed():
    def make(model, lr, steps):
        made = optim.SGD(model.parameters(), lr)
        return made, stock.LambdaLR(made, lambda step: random.random() if step else 1.0)

    fast, plain = (short(optimizer=make, seeds=[0, 1], engine=engine) for engine in ("native", "eager"))
    for found, expected in zip(fast, plain, strict=True):
        assert_states(found.model, expected.model)


class Decay:
    """Unlike PyTorch's schedulers, it leaves no mark on its optimiser."""

    def __init__(self, optimizer):
        self.optimizer, self.first, self.count = optimizer, optimizer.param_groups[0]["lr"], 1

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.first / self.count


def decaying(model, lr, steps):
    return (made := two_groups(optim.Adam, model, lr)), Decay(made)


def test_a_scheduler_that_is_a_plain_class(engine):
    check(decaying, engine)


class SizeMixin:
    @property
    def size(self):
        return self.optimizer.param_groups[0]["params"][1][0].abs().item()

    def get_lr(self):
        return [9 * base * self.size for base in self.base_lrs]


class ByWeights(SizeMixin, stock.LRScheduler):
    pass


class ByMoments(stock.LRScheduler):
    def get_lr(self):
        return [0.01 + sum(each["exp_avg"].norm().item() for each in self.optimizer.state.values()) / 9]


class InPlace:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        optimizer.param_groups[0]["lr"] = torch.tensor(0.05)

    def step(self):
        self.optimizer.param_groups[0]["lr"].mul_(0.7)


@pytest.mark.parametrize("kind", [ByWeights, ByMoments, InPlace])
def test_a_scheduler_class_whose_methods_use_tensors(kind):
    check(lambda model, lr, steps: (made := optim.Adam(model.parameters(), lr), kind(made)))


SETTINGS = {}


class ByGlobal(stock.LRScheduler):
    def get_lr(self):
        return [base * SETTINGS["factor"] for base in self.base_lrs]


def test_a_scheduler_class_that_reads_what_the_hook_changes():
    def make(model, lr, steps):
        SETTINGS["factor"] = 1.0
        return (made := optim.Adam(model.parameters(), lr)), ByGlobal(made)

    check(make, after_step=lambda model: SETTINGS.update(factor=0.8 * SETTINGS["factor"]))


class Braking(optim.SGD):
    calls = 0

    def step(self):
        super().step()
        self.calls += 1
        if self.calls == 7:
            self.param_groups[0]["lr"] /= 4


def test_a_scheduler_builds_on_a_rate_that_the_optimiser_changes():
    def make(model, lr, steps):
        return (made := Braking(model.parameters(), lr)), stock.ExponentialLR(made, 0.9)

    check(make, rates=[0.2])


@pytest.mark.parametrize("engine", ["eager", "native"])
def test_forks_new_settings_and_further_steps_go_on_with_the_schedule(engine):
    def procedure(run):
        run.train(5)
        (fork := run.fork()).train()
        run.notes["fork"] = fork.model
        run.set(lr=0.01)
        run.train(STEPS + PER_EPOCH - 5)

    make = scheduled("warm restarts")
    [run] = short(data=table(20), optimizer=make, epochs=EPOCHS, procedure=procedure, engine=engine)
    assert_states(run.notes["fork"], plainly(make)[0])
    assert_states(run.model, plainly(make, epochs=EPOCHS + 1)[0])


def on_a_plateau(model, lr):
    made = optim.Adam(model.parameters(), lr)
    model.scheduler = stock.ReduceLROnPlateau(made, patience=0, threshold=0.9)
    return made, model.scheduler


def test_a_plateau_scheduler_works_as_its_message_says():
    def procedure(run):
        for _ in range(run.epochs):
            run.train(epochs=1)
            run.model.scheduler.step(run.losses[-1])

    with pytest.raises(InputError, match=r"ReduceLROnPlateau.step needs `metrics`.*`procedure`"):
        short(optimizer=on_a_plateau)
    options = {"optimizer": lambda model, lr: on_a_plateau(model, lr)[0], "procedure": procedure, "epochs": 4}
    [fast], [plain] = short(**options), short(**options, engine="eager")
    assert fast.engine == "native" and fast.model.scheduler.get_last_lr() == pytest.approx([1e-5])
    assert_states(fast.model, plain.model)


def other_scheduler():
    return stock.StepLR(optim.SGD([torch.ones(1)]), 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (scheduled("lambda", optim.Adam, "batch"), "'step' or 'epoch', not 'batch'"),
        (lambda model, lr: other_scheduler(), "may add their schedulers, not StepLR"),
        (lambda model, lr: (optim.SGD(model.parameters(), lr), other_scheduler()), "not returned with it"),
        (lambda model, steps: scheduled("lambda")(model, 0.1, steps), "must name it"),
        (lambda model: (made := optim.SGD(model.parameters()), Decay(made)), "must name it"),
        (lambda model, lr: scheduled("one cycle")(model, lr, 4), "Tried to step 5 times"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(InputError, match=message):
        short(optimizer=make)


def test_the_budget_goes_only_to_a_name_without_a_default():
    seen = []

    def make(model, lr, epochs, steps=5):
        seen.append((epochs, steps))
        return optim.SGD(model.parameters(), lr)

    short(optimizer=make)
    assert seen == [(2, 5)]


@pytest.mark.parametrize("make", [optim.Adadelta, lambda model: optim.Adadelta(model.parameters())])
@pytest.mark.parametrize(("rates", "lines"), [([0.001, 0.003, 0.01], 1), ([0.01, 0.3], 0)])
def test_a_grid_far_from_the_optimisers_own_rate_gets_one_line(make, rates, lines, capsys):
    short(optimizer=make, grid={"lr": rates}, engine="eager")
    assert capsys.readouterr().err.count("replaces the rate 1 that Adadelta has of its own") == lines
