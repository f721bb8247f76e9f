"""Optimisers and hooks in ordinary PyTorch are recorded, and then give the plain loop's result."""

import contextlib
import copy
import gc
import logging
import math
import random
import time
from functools import partial
from math import sqrt

import numpy as np
import pytest
import torch
from torch import nn, optim

from stagebench import InputError
from stagebench.training.engines.native import update as native_update
from stagebench.training.engines.vmap import update as vmap_update
from tests.training.plain import (
    assert_losses,
    assert_states,
    counting_python_steps,
    line_of,
    loop,
    mlp,
    mse,
    short,
    table,
)

EPOCHS = 10  # of three steps, the last on a short batch
fast = pytest.mark.parametrize("engine", ["vmap", "native"])


def check(capsys, engine="native", tolerance=1e-4, grid=(), seeds=(0,), most_plain=8, **options):
    """Trains, holds each run against the loop, and returns the runs and what was announced."""
    options = {"data": table(20), "epochs": EPOCHS, **options}
    with counting_python_steps() as count:
        runs = short(grid=dict(grid), seeds=seeds, engine=engine, **options)
    said = capsys.readouterr().err
    assert said or count.call_count <= most_plain * len(runs)
    for run in runs:
        model, losses = loop(seed=run.seed, **{"optimizer": DEFAULT, **options}, **run.config)
        assert run.engine == engine
        assert_losses(run.losses, losses, tolerance)
        assert_states(run.model, model, tolerance)
    return said


def of(kind, **settings):
    return lambda model: kind(model.parameters(), **{"lr": 0.01, **settings})


DEFAULT = of(optim.Adam, lr=1e-3)


def cosine(step, steps):
    return (1 + math.cos(math.pi * step / steps)) / 2


STOCK = {
    "Adadelta": of(optim.Adadelta, lr=1.0, weight_decay=0.1),
    "Adagrad": of(optim.Adagrad, lr_decay=0.1),
    "Adam": of(optim.Adam, amsgrad=True),
    "AdamW": of(optim.AdamW, amsgrad=True, foreach=True),
    "Adamax": of(optim.Adamax),
    "ASGD": of(optim.ASGD, t0=5),
    "NAdam": of(optim.NAdam),
    "RAdam": of(optim.RAdam),
    "RMSprop": of(optim.RMSprop, centered=True, momentum=0.5),
    "Rprop": of(optim.Rprop),
    "SGD": of(optim.SGD, momentum=0.9, nesterov=True),
}


@fast
@pytest.mark.parametrize("name", STOCK)
def test_pytorchs_classes(name, engine, capsys):
    assert not check(capsys, engine, optimizer=STOCK[name])


@fast
def test_pytorchs_muon_which_rounds_to_bfloat16(engine, capsys):
    def both(model):
        weights, biases = ([model[i].get_parameter(name) for i in (0, 2)] for name in ("weight", "bias"))
        return [optim.Muon(weights, 0.01), optim.Adam(biases, 0.01)]

    assert not check(capsys, engine, 1e-2, optimizer=both)


class Lion(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                    weight -= group["lr"] * (0.9 * mean + 0.1 * weight.grad).sign()
                    mean.lerp_(weight.grad, 0.01)


class ByHand:
    """Adam as a first draft: no base class, new tensors at each step, and Python's own arithmetic."""

    def __init__(self, parameters, lr):
        self.weights, self.t = list(parameters), 0
        self.param_groups = [{"params": self.weights, "lr": lr}]
        self.first = [torch.zeros_like(each) for each in self.weights]
        self.second = {each: torch.zeros_like(each) for each in self.weights}

    def step(self):
        self.t += 1
        rate = self.param_groups[0]["lr"] * sqrt(1 - 0.99**self.t) / (1 - np.power(0.9, self.t))
        self.first = [0.9 * m + 0.1 * w.grad for m, w in zip(self.first, self.weights, strict=True)]
        for weight, first in zip(self.weights, self.first, strict=True):
            self.second[weight] = 0.99 * self.second[weight] + 0.01 * weight.grad**2
            weight.data = weight.data - min(rate, 0.004) * first / (self.second[weight].sqrt() + 1e-8)


class Lookahead(optim.RMSprop):
    t = 0

    @torch.no_grad()
    def step(self):
        super().step()
        self.t += 1
        for weight in self.param_groups[0]["params"]:
            slow = self.state[weight].setdefault("slow", weight.clone())
            if self.t % 4 == 0:
                weight.copy_(slow.lerp_(weight, 0.5))


class NamingItsDevice(optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad.mul_(torch.full((), 0.5, device=torch.device("cpu")))
        super().step()


@fast
@pytest.mark.parametrize("kind", [Lion, ByHand, Lookahead, NamingItsDevice])
def test_hand_written_ones_with_a_schedule_and_clipping(kind, engine, capsys):
    options = {"grid": {"clip": [0.3, 0.6]}, "schedule": cosine, "seeds": [0, 1]}
    assert not check(capsys, engine, optimizer=of(kind), **options)


@fast
def test_groups_and_parameters_without_a_gradient(engine, capsys):
    def make_model():
        model = mlp().insert(1, nn.BatchNorm1d(8))
        model[0].bias.requires_grad_(False)
        model.unused = nn.Parameter(torch.ones(3))
        return model

    def groups(model):
        rest = [*model[1:].parameters(), model.unused]
        return optim.NAdam(
            [{"params": model[0].parameters(), "weight_decay": 0.5}, {"params": rest, "lr": 0.02}]
        )

    assert not check(capsys, engine, make_model=make_model, optimizer=groups, seeds=[0, 1])


@fast
@pytest.mark.parametrize(
    "scheduler",
    [
        partial(optim.lr_scheduler.StepLR, step_size=7, gamma=0.5),
        partial(optim.lr_scheduler.CosineAnnealingLR, T_max=30),
        partial(optim.lr_scheduler.OneCycleLR, max_lr=0.03, total_steps=31),
        partial(optim.lr_scheduler.LambdaLR, lr_lambda=lambda t: min(1, (t + 1) / 10)),
    ],
    ids=lambda each: each.func.__name__,
)
def test_a_scheduler_that_the_hook_steps(scheduler, engine, capsys):
    def optimizer(model):
        model.scheduler = scheduler(made := optim.Adam(model.parameters(), 0.01))
        return made

    assert not check(capsys, engine, optimizer=optimizer, after_step=lambda model: model.scheduler.step())


@fast
def test_a_hook_that_branches_on_the_step(engine, capsys):
    def hook(model, step, steps):
        if step % 5 == 4 and step < steps / 2:
            model[0].weight.mul_(1 - 1 / (step + 2))
        model[2].weight[0, :3] = 0.01 * step

    with counting_python_steps() as count:
        [run] = short(after_step=hook, epochs=EPOCHS, engine=engine)
    steps = iter(range(30))
    assert_states(run.model, loop(after_step=lambda model: hook(model, next(steps), 30), epochs=EPOCHS)[0])
    assert count.call_count < 8 and not capsys.readouterr().err


def average(run):
    if run.evaluated is run.model:
        run.evaluated, run.notes["count"] = copy.deepcopy(run.model), 0
    run.notes["count"] += 1
    for mean, now in zip(run.evaluated.state_dict().values(), run.model.state_dict().values(), strict=True):
        mean.copy_(mean + (now - mean) / run.notes["count"] if mean.is_floating_point() else now)


def swa(run):
    if run.step == 1:
        run.evaluated = optim.swa_utils.AveragedModel(run.model)
    run.evaluated.update_parameters(run.model)


@fast
@pytest.mark.parametrize("hook", [average, swa])
def test_an_average_of_the_weights(hook, engine, capsys):
    options = {"make_model": lambda: mlp().insert(1, nn.BatchNorm1d(8)), "after_step": hook, "epochs": EPOCHS}
    options |= {"optimizer": "sgd", "seeds": [0, 1]}
    with counting_python_steps() as count:
        runs = short(**options, engine=engine)
    assert not capsys.readouterr().err and count.call_count < 16
    for run, plain in zip(runs, short(**options, engine="eager"), strict=True):
        assert_states(run.evaluated, plain.evaluated)
        assert run.notes == plain.notes


class Sam(optim.Adam):
    @torch.no_grad()
    def step(self, closure):
        weights = self.param_groups[0]["params"]
        closure()
        scale = 0.3 / nn.utils.get_total_norm([each.grad for each in weights])
        start = [each.clone() for each in weights]
        for each in weights:
            each.add_(scale * each.grad)
        closure()
        torch._foreach_copy_(weights, start)
        super().step()


@fast
def test_sam_moves_the_running_statistics_twice(engine, capsys):
    options = {"make_model": lambda: mlp().insert(2, nn.BatchNorm1d(8)), "data": table(20), "epochs": EPOCHS}
    options |= {"optimizer": of(Sam), "grid": {"clip": 0.5}, "seeds": [0, 1]}
    with counting_python_steps() as count:
        runs = short(**options, engine=engine)
    assert not capsys.readouterr().err and count.call_count < 16
    for run, plain in zip(runs, short(**options, engine="eager"), strict=True):
        assert_states(run.model, plain.model)
        assert run.model[2].num_batches_tracked == 60 and run.cost.training_flops == plain.cost.training_flops


@fast
@pytest.mark.parametrize("kind", [optim.NAdam, ByHand, Lookahead])
def test_stages_meet_the_progress_that_recorded_steps_made(kind, engine, capsys):
    def procedure(run):
        run.train(7)
        fork = run.fork()
        fork.train(6, lr_factor=2.0)
        run.notes["fork"] = fork.losses
        run.train(5)
        if kind is not ByHand:
            run.set(lr=0.02)
            run.train(6)
            run.replace(copy.deepcopy(run.model))
        run.train()

    options = {"optimizer": lambda model, lr: kind(model.parameters(), lr), "procedure": procedure}
    run, plain = (short(**options, epochs=EPOCHS, engine=each)[0] for each in (engine, "eager"))
    assert_losses(run.notes["fork"] + run.losses, plain.notes["fork"] + plain.losses)
    assert_states(run.model, plain.model)
    assert not capsys.readouterr().err


@fast
def test_a_procedure_may_save_load_and_edit_the_optimiser(engine):
    def optimizer(model, lr):
        model.optimizer = optim.NAdam(model.parameters(), lr)
        return model.optimizer

    def procedure(run):
        run.train(6)
        weights, state = copy.deepcopy((run.model.state_dict(), run.model.optimizer.state_dict()))
        run.train(6)
        run.model.load_state_dict(weights)
        run.model.optimizer.load_state_dict(state)
        run.train(6)
        run.model.optimizer.param_groups[0]["betas"] = (0.5, 0.9)
        run.train(6)
        run.model.optimizer.state[run.model[0].bias]["step"] += 100
        run.train(6)

    run, plain = (short(optimizer=optimizer, procedure=procedure, engine=e)[0] for e in (engine, "eager"))
    assert_losses(run.losses[12:18], run.losses[6:12], 1e-5)
    assert_losses(run.losses, plain.losses)
    torch.testing.assert_close(*(each.model.optimizer.state_dict()["state"] for each in (run, plain)))


@fast
def test_a_run_that_diverges_stops_where_the_loop_does(engine, capsys):
    options = {"make_model": lambda: nn.Linear(4, 2), "grid": {"lr": [0.01, 20.0]}, "epochs": 20}
    options |= {"optimizer": partial(lambda model, lr: optim.SGD(model.parameters(), lr, 0.5, nesterov=True))}
    options |= {"after_step": average}
    runs = short(**options, engine=engine)
    assert [run.diverged for run in runs] == [False, True] and not capsys.readouterr().err
    for run, plain in zip(runs, short(**options, engine="eager"), strict=True):
        assert (run.engine, run.notes) == (engine, plain.notes)
        assert_losses(run.losses, plain.losses, 1e-3)
        assert_states(run.evaluated, plain.evaluated, 1e-3)


def reads_a_norm(model):
    if int(model[0].weight.norm()) > 0:  # reads
        model[0].weight.mul_(0.9)


def takes_a_value(model, step):
    model[0].bias.mul_(float(str(step)) / 30)  # takes


def draws(model):
    model[0].weight.add_(0.01 * random.random())


def swaps(model):
    model[0].bias.data, model.spare = getattr(model, "spare", torch.zeros(8)), model[0].bias.data


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (
            reads_a_norm,
            f"reads a tensor's value, by `__int__` (tests/training/{line_of(__file__, 'reads')})",
        ),
        (takes_a_value, f"a number that changes by step (tests/training/{line_of(__file__, 'takes')})"),
        (draws, "it draws random numbers"),
        (swaps, ""),
    ],
)
def test_what_cannot_be_recorded_runs_in_python_and_one_line_says_why(hook, cause, capsys):
    runs = short(after_step=hook, seeds=[0, 1], epochs=EPOCHS)
    said = capsys.readouterr().err.splitlines()
    assert not cause or (len(said) == 1 and cause in said[0] and "Python runs between the steps" in said[0])
    for run, plain in zip(
        runs, short(after_step=hook, seeds=[0, 1], epochs=EPOCHS, engine="eager"), strict=True
    ):
        assert_states(run.model, plain.model)


COUNT = 0


def counts(run):
    global COUNT
    COUNT += 1


def prints(run):
    if run.step % 10 == 0:
        print(run.step, run.losses[-1] > 0)


def prints_through_a_partial(run, say=partial(print, flush=True)):  # noqa: B008
    say("step")


def logs(run):
    logging.getLogger("hook").warning("step")


def counts_whatever_happens(run):
    with contextlib.suppress(BaseException):
        time.time()
    counts(run)


def counts_after_a_bare_except(run):
    try:  # noqa: SIM105
        time.time()
    except:  # noqa: E722
        pass
    counts(run)


def collects(run):
    run.notes.setdefault("sizes", []).append(run.model[0].weight.numel() + run.step)


def tallies(run):
    run.notes.setdefault("tally", np.zeros(1))[0] += 1


@fast
@pytest.mark.parametrize(
    "hook",
    [
        counts,
        prints,
        prints_through_a_partial,
        logs,
        counts_whatever_happens,
        counts_after_a_bare_except,
        collects,
        tallies,
    ],
)
def test_a_side_effect_happens_once_a_step(hook, engine, capsys, caplog):
    def effects(engine):
        before = COUNT
        caplog.clear()
        notes = [str(run.notes) for run in short(after_step=hook, seeds=[0, 1], epochs=EPOCHS, engine=engine)]
        return COUNT - before, sorted(capsys.readouterr().out.splitlines()), len(caplog.records), notes

    assert effects(engine) == effects("eager")


def test_the_garbage_collectors_callbacks_are_no_part_of_a_step(capsys):
    times, thresholds = [], gc.get_threshold()
    gc.callbacks.append(lambda *_: times.append(time.time()))
    gc.set_threshold(20, 10**6, 10**6)
    try:
        assert not check(capsys, optimizer=of(Lion)) and times
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)


@pytest.fixture
def plant(monkeypatch):
    """Makes both engines write `fault(source)` where a recorded update writes `source`."""

    def plant(fault):
        for player in (native_update._Player, vmap_update._Player):

            def write(self, target, source, right=player.write):
                call = self.recorder.call if hasattr(self, "recorder") else lambda f, *args: f(*args)
                right(self, target, fault(call, source))

            monkeypatch.setattr(player, "write", write)

    native_update.lowered.cache_clear()
    yield plant
    native_update.lowered.cache_clear()


@fast
def test_the_audit_catches_a_fault_before_any_step_takes_it(plant, engine, capsys):
    plant(lambda call, source: call(torch.mul, source, 1.001))
    assert "differs from PyTorch's" in check(capsys, engine, optimizer=of(optim.RMSprop))


def test_the_audit_catches_a_fault_that_only_trained_weights_reach(plant, capsys):
    plant(lambda call, source: call(torch.clamp_max, source, 1.0))
    options = {"optimizer": of(Lion, lr=0.05), "data": (table()[0], table()[1] + 20), "epochs": EPOCHS}
    options["loss"] = lambda model, x, y: (model(x) - y).abs().mean() / 10
    [run] = short(**options, grid={})
    assert_states(run.model, loop(**options)[0])
    assert run.engine == "eager" and "update of" in capsys.readouterr().err


def grows_early(model, step):
    if step < 25:
        model[0].bias.add_(0.1)


def grows_by_table(model, step, table=torch.full((3 * EPOCHS,), 0.1)):  # noqa: B008
    model[0].bias.add_(table[step])


def scheduled(model):
    optimizer = optim.SGD(model.parameters(), 0.01)
    return optimizer, optim.lr_scheduler.StepLR(optimizer, 7)


@pytest.mark.parametrize(
    "options",
    [
        {"after_step": grows_early},
        {"after_step": grows_by_table},
        {"after_step": lambda model: model[0].bias.add_(0.1), "optimizer": scheduled},
    ],
)
def test_the_last_audit_needs_no_step_past_the_budget(options, plant, capsys):
    plant(lambda call, source: call(torch.clamp_max, source, 1.5))
    [run] = short(**options, data=table(20), epochs=EPOCHS, grid={})
    assert run.engine == "eager" and "update of" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [optim.NAdam, Lookahead, ByHand])
def test_a_run_has_the_same_bits_alone_and_among_others(kind):
    options = {"optimizer": of(kind), "grid": {}, "epochs": EPOCHS, "engine": "native"}
    [alone] = short(seeds=[2], **options)
    assert short(seeds=range(3), **options)[2].losses == alone.losses


def test_a_hook_that_reads_the_seed_is_recorded_for_each_run():
    def shrink(run):
        run.model[0].weight.mul_(1 - run.seed / 10)

    fast, plain = (short(after_step=shrink, seeds=range(3), engine=each) for each in ("native", "eager"))
    for found, expected in zip(fast, plain, strict=True):
        assert_states(found.model, expected.model)


@fast
def test_a_procedure_keeps_the_tensor_that_the_update_later_replaces(engine):
    def hook(run):
        if run.step % 4 == 1:
            run.notes["slow"] = run.model[0].weight.clone()

    def procedure(run):
        for _ in range(4):
            run.train(7)
            run.notes.setdefault("kept", []).append(run.notes["slow"])

    run, plain = (short(after_step=hook, procedure=procedure, engine=each)[0] for each in (engine, "eager"))
    torch.testing.assert_close(run.notes["kept"], plain.notes["kept"])


def test_an_index_that_leaves_its_range_in_the_middle_of_a_hook_is_an_error():
    def loss(model, x, y):
        assert not x.isnan().any()
        return mse(model, x, y)

    with pytest.raises(InputError, match="IndexError"):
        short(loss=loss, after_step=grows_by_table, epochs=EPOCHS + 2)


@fast
def test_a_hook_that_reads_adams_state_sees_it_change(engine, capsys):
    def optimizer(model):
        model.optimizer = optim.Adam(model.parameters(), 0.01)
        return model.optimizer

    def hook(model):
        state = model.optimizer.state[model[0].bias]
        model[0].bias.add_(state["exp_avg"] / state["step"])

    assert not check(capsys, engine, optimizer=optimizer, after_step=hook, seeds=[0, 1])
