"""What the runner sees of a run in progress."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import train
from stagebench.training.interface import Job, Recipe, run_jobs
from stagebench_kernels.errors import InputError
from tests.training.plain import assert_losses, loop, mlp, mse, short, table


def observed(observe, engine="native", make_model=mlp, seeds=(0,), **options):
    settings = {"epochs": 3, "batch_size": 8, "shuffle": False, **options}
    recipe = Recipe(make_model, table(), mse, observe=observe, **settings)
    runs = dict(run_jobs(recipe, [Job({"lr": 0.01}, seed) for seed in seeds], engine=engine))
    return [runs[index] for index in range(len(seeds))]


@pytest.mark.parametrize(
    ("every", "steps"), [(None, [3, 6, 9]), (1, list(range(1, 10))), (4, [4, 8, 9]), (100, [9])]
)
def test_a_run_is_observed_at_each_interval_and_at_its_end(engine, every, steps):
    [run] = observed(lambda run: run.step, engine, observe_every=every)
    assert run.observations == steps
    assert_losses(run.losses, loop(epochs=3)[1])


def test_a_bad_interval_or_precision_is_refused():
    with pytest.raises(InputError, match="observe_every must be a whole number"):
        observed(print, observe_every=0)
    with pytest.raises(InputError, match="unknown precision 'fp16': use fp32 or bf16"):
        short(precision="fp16")


def test_a_function_may_choose_when_a_run_is_observed(engine):
    [run] = observed(lambda run: run.step, engine, observe_every=lambda run: 2 * run.step + 1)
    assert run.observations == [1, 3, 7, 9]


def test_a_budget_in_steps_may_end_within_an_epoch(engine):
    seen = []
    [run] = train(
        mlp,
        table(),
        mse,
        steps=7,
        batch_size=8,
        shuffle=False,
        grid={"lr": [0.01]},
        engine=engine,
        procedure=lambda run: (seen.append((run.steps, run.epochs, run.spawn(epochs=1).steps)), run.train()),
    )
    assert seen == [(7, 3, 3)]
    assert_losses(run.losses, loop(epochs=3)[1][:7])
    with pytest.raises(InputError, match="epochs or steps, not both"):
        train(mlp, table(), mse, epochs=1, steps=1)


class Adapted(nn.Linear):
    """As in LoRA: evaluation merges the adapter into the weight, and training takes it out again."""

    def __init__(self):
        super().__init__(table()[0].shape[1], 2)
        self.adapter, self.merged = nn.Parameter(torch.randn_like(self.weight)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.move(-self.adapter.data if mode else self.adapter.data)
            self.merged = not mode
        return super().train(mode)

    def move(self, change):
        self.weight.data += change

    def forward(self, x):
        return F.linear(x, self.weight if self.merged else self.weight + self.adapter, self.bias)


class Rebound(Adapted):
    def move(self, change):
        self.weight.data = self.weight.data + change


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(table()[0].shape[1], 2)
        self.cache = None

    def train(self, mode=True):
        self.cache = None if mode else self.weight.detach().tanh()
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight.tanh() if self.cache is None else self.cache, self.bias)


class FrozenNorm(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(table()[0].shape[1], 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    def train(self, mode=True):
        super().train(mode)[1].eval()
        return self


@pytest.mark.parametrize("make_model", [Adapted, Rebound, Cached, FrozenNorm])
def test_a_module_s_own_train_and_eval_are_called_as_in_a_plain_loop(engine, make_model):
    def validate(run):
        return float(mse(run.evaluated, *table()))

    for run in observed(validate, engine, make_model, seeds=(0, 1), epochs=4):
        torch.manual_seed(run.seed)
        model, losses, scores = make_model(), [], []
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(4):
            model.train()
            for batch in zip(*(column.split(8) for column in table()), strict=True):
                optimizer.zero_grad()
                (loss := mse(model, *batch)).backward()
                optimizer.step()
                losses.append(loss.item())
            scores.append(mse(model.eval(), *table()).item())
        assert run.engine == engine
        assert_losses(run.losses, losses)
        assert_losses([*run.observations, mse(run.model, *table()).item()], [*scores, scores[-1]])


def test_what_was_put_into_evaluation_mode_stays_there():
    [run] = observed(
        lambda run: None,
        make_model=lambda: nn.Sequential(Cached(), nn.Dropout().eval()),
        after_step=lambda run: run.notes.setdefault("modes", []).append([m.training for m in run.model]),
        engine="eager",
    )
    assert run.notes["modes"] == [[True, False]] * 9
