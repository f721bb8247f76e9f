"""Optimisers and hooks in ordinary PyTorch, through `train`, against the built-in Adam and the peak."""

import copy
import runpy
from functools import partial
from pathlib import Path

import pytest
import pytorch_optimizer
import torch

from bench.models import BATCHES_PER_EPOCH, LEARNING_RATE, REFERENCE
from bench.throughput import race_the_peak, run_count, steps_to_last
from stagebench import train
from stagebench.training.engines.native.engine import forget_plans
from tests.training.plain import assert_losses
from tests.training.test_updates import Lion

EXAMPLES = Path(__file__).parents[1] / "examples"
Sam = runpy.run_path(str(EXAMPLES / "sam.py"))["Sam"]
Muon = runpy.run_path(str(EXAMPLES / "muon.py"))["Muon"]


def average(run):
    if run.evaluated is run.model:
        run.evaluated = copy.deepcopy(run.model)
    for mean, weight in zip(run.evaluated.parameters(), run.model.parameters(), strict=True):
        mean.lerp_(weight, 0.01)


def muon_and_adam(model, lr):
    matrices = [weight for weight in model.layers.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if not any(weight is each for each in matrices)]
    return [Muon(matrices, lr), torch.optim.Adam(others, lr)]


CHEAP = {
    "Lion": {"optimizer": lambda model, lr: Lion(model.parameters(), lr)},
    "RMSprop": {"optimizer": torch.optim.RMSprop},
    "NAdam": {"optimizer": torch.optim.NAdam},
    "a weight average": {"after_step": average},
}
# Each with its gradients a step. Muon's own products count as no FLOPs.
COSTLY = {
    "SAM": ({"optimizer": lambda model, lr: Sam(model.parameters(), lr, 0.05)}, 2),
    "Muon": ({"optimizer": muon_and_adam}, 1),
}
# They read a tensor's value or call linear algebra. Each with its target.
READING = {
    "Adafactor": ({"optimizer": torch.optim.Adafactor}, 4),
    "Prodigy": ({"optimizer": lambda model, lr: pytorch_optimizer.Prodigy(model.parameters(), lr=1.0)}, 4),
    "SOAP": ({"optimizer": lambda model, lr: pytorch_optimizer.SOAP(model.parameters(), lr=lr)}, 6),
}


def job(workload, runs, steps, engine="native", **options):
    forget_plans()
    data, epochs = workload.data(min(steps, BATCHES_PER_EPOCH)), max(steps // BATCHES_PER_EPOCH, 1)
    options |= {"seeds": range(runs), "grid": {"lr": [LEARNING_RATE]}, "epochs": epochs, "engine": engine}
    return train(workload.make_model, data, workload.loss, **options)


def assert_as_in_a_plain_loop(workload, options, capsys):
    native, plain = (job(workload, 1, 6, engine, **options)[0] for engine in ("native", "eager"))
    assert_losses(native.losses, plain.losses, 2e-3)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("model", "at_most"), [("MLP", 2), ("transformer", 1.15)])
def test_against_the_built_in_adam(race, model, at_most, capsys):
    workload = REFERENCE[model]
    for options in CHEAP.values():
        assert_as_in_a_plain_loop(workload, options, capsys)
    timed = partial(job, workload, run_count(race), steps_to_last(race, workload))
    rivals = {name: partial(timed, **options) for name, options in {"Adam": {}, **CHEAP}.items()}
    seconds = race(rivals, rounds=2, warm_up=False)
    for name in CHEAP:
        race.record(
            f"{model} with {name}: time over Adam's", seconds[name] / seconds["Adam"], at_most=at_most
        )


def test_optimisers_that_read_values_or_factorise(race, capsys):
    workload = REFERENCE["MLP"]
    for options, _ in READING.values():
        assert_as_in_a_plain_loop(workload, options, capsys)
    timed = partial(job, workload, run_count(race), steps_to_last(race, workload))
    rivals = {"Adam": timed} | {name: partial(timed, **options) for name, (options, _) in READING.items()}
    seconds = race(rivals, rounds=2, warm_up=False)
    assert not capsys.readouterr().err
    for name, (_, at_most) in READING.items():
        race.record(f"MLP with {name}: time over Adam's", seconds[name] / seconds["Adam"], at_most=at_most)


@pytest.mark.parametrize("name", COSTLY)
def test_against_the_peak(race, name, capsys):
    workload, (options, gradients) = REFERENCE["transformer"], COSTLY[name]
    assert_as_in_a_plain_loop(workload, options, capsys)
    runs, steps = run_count(race), steps_to_last(race, workload)
    peak = race_the_peak(race, {"native": partial(job, workload, runs, steps, **options)}, rounds=2)
    share = gradients * workload.flops * runs * steps / min(race.samples["native"]) / peak
    race.record(f"transformer with {name}: share of peak", share, target=0.5)
