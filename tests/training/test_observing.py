"""What the runner sees of a run in progress."""

import pytest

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
