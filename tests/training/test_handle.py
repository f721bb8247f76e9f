"""Staged training through a run's handle."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench.training.engines.native.engine import Native
from stagebench_kernels.errors import InputError
from tests.training.plain import assert_losses, assert_states, loop, mlp, mse, short, table


def noisy():
    return nn.Sequential(nn.Dropout(0.3), mlp())


def test_stages_add_up_to_the_whole_run(engine):
    def in_stages(run):
        run.train(2)
        run.train(epochs=1)
        run.train()

    options = {"seeds": [0, 1], "shuffle": True, "engine": engine}
    for staged, whole in zip(
        short(noisy, procedure=in_stages, **options), short(noisy, **options), strict=True
    ):
        assert_losses(staged.losses, whole.losses, 1e-6)


def test_an_unchanged_stage_is_not_recorded_again(monkeypatch):
    steps, admit = [], Native.admit
    monkeypatch.setattr(Native, "admit", lambda *given: steps.append(given[1].step) or admit(*given))

    def procedure(run):
        for stage in range(6):
            if stage == 4:
                run.model[1] = nn.ReLU()
            run.train(1)

    short(procedure=procedure)
    assert steps == [0, 4]


def test_lr_factors_are_given_per_step(engine):
    factors = [0.1, 2, 0, 1, 3, 0.5]
    [run] = short(procedure=lambda run: run.train(lr_factor=factors), engine=engine)
    assert_states(run.model, loop(schedule=lambda step, steps: factors[step])[0])


@pytest.mark.parametrize("optimizer", ["adam", torch.optim.RMSprop])
def test_a_fork_has_the_same_future_and_leaves_no_trace_but_its_cost(engine, optimizer):
    def probe(run):
        run.train(2)
        twin, wild = run.fork(), run.fork()
        twin.train()
        wild.train(lr_factor=1e32)
        run.notes.update(twin=twin.losses, wild=wild.diverged)
        run.train()

    [run] = short(noisy, procedure=probe, optimizer=optimizer, engine=engine)
    [plain] = short(noisy, optimizer=optimizer, engine=engine)
    assert run.notes == {"twin": run.losses, "wild": True}
    assert_losses(run.losses, plain.losses, 1e-6)
    assert run.cost.training_flops == (6 + 4 + 2) * run.cost.flops_per_step


def test_a_replacement_inherits_the_optimisers_state(engine):
    def swap(run):
        run.train(3)
        run.replace(nn.Sequential(copy.deepcopy(run.model)), source=lambda name: name.removeprefix("0."))
        run.train()

    assert_states(short(procedure=swap, engine=engine)[0].model[0], loop()[0])


def test_a_part_of_a_parameter_can_be_inherited(engine):
    def first_output(model, x, y):
        return F.mse_loss(model(x)[:, :1], y[:, :1])

    def narrow(run):
        run.train(3)
        part = nn.Linear(4, 1)
        part.load_state_dict({name: value[:1] for name, value in run.model.state_dict().items()})
        run.replace(part, source=lambda name: (name, slice(0, 1)))
        run.train()

    [run] = short(lambda: nn.Linear(4, 2), loss=first_output, procedure=narrow, engine=engine)
    assert_losses(run.losses, loop(lambda: nn.Linear(4, 2), loss=first_output)[1])
    assert run.cost.parameters == 5


def test_settings_change_between_stages(engine):
    def stages(run):
        run.train(3)
        run.set(lr=0.002)
        run.train(2)
        run.set(loss=lambda model, x, y: 7 + 0 * mse(model, x, y))
        run.train()

    [run] = short(procedure=stages, engine=engine)
    assert_losses(run.losses, [*loop(schedule=lambda step, steps: 1 if step < 3 else 0.2)[1][:5], 7])


def test_each_seed_distils_its_own_teacher_and_pays_for_it(engine):
    def distil(model, x, y, teacher=None):
        return F.mse_loss(model(x), y if teacher is None else teacher(x).detach())

    def procedure(run):
        teacher = run.spawn(epochs=1)
        teacher.train()
        run.notes["teacher"] = teacher.model
        run.set(teacher=teacher.model)
        run.train()

    x, _ = table()
    for run in short(loss=distil, procedure=procedure, seeds=[0, 1], engine=engine):
        assert_losses(run.losses, loop(data=(x, run.notes["teacher"](x).detach()), seed=run.seed)[1])
        forward = 2 * 8 * (4 * 8 + 8 * 2)
        assert run.cost.training_flops >= (3 * 3 + 6 * (3 + 1)) * forward


def test_divergence_ends_the_procedure(engine):
    def procedure(run):
        run.train(lr_factor=1e32)
        run.notes["went on"] = True

    [run] = short(procedure=procedure, engine=engine)
    assert (run.diverged, run.notes) == (True, {})


def test_a_run_reports_the_slowest_engine_of_its_stages():
    def procedure(run):
        run.train(2)
        with run.model[0].weight.register_hook(lambda gradient: gradient):
            run.train(2)
        run.train()

    [run] = short(procedure=procedure)
    assert run.engine == "eager"
    assert_losses(run.losses, loop()[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"procedure": lambda run: run.train(2, epochs=1)}, "steps or epochs, not both"),
        ({"procedure": lambda run: run.train(3, lr_factor=[1, 2])}, "one number or 3"),
        ({"procedure": lambda run: run.set(depth=2)}, "nothing takes the grid key 'depth'"),
        ({"procedure": lambda run: run.replace(mlp(), lambda name: "0.bias")}, "cannot inherit from 0.bias"),
        ({"after_step": lambda run: run.fork()}, "run.fork belongs in a procedure"),
    ],
)
def test_misuse_names_the_users_line(options, message):
    with pytest.raises(InputError, match=rf"test_handle.py:\d+: .*{message}"):
        short(**options)
