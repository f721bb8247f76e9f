"""bf16 against our fp32, and one large run against a plain loop, on all cores and with set-up included."""

from functools import partial

import numpy as np
import pytest
import torch

from bench.models import BATCHES_PER_EPOCH, CHARACTERS, CONVOLUTIONAL, REFERENCE, WIDE_MLP
from bench.peers.loops import eager, native
from bench.published import in_plain_loop, on_native, warm_up
from bench.published_recipes import nanogpt
from stagebench.training.engines.native.engine import forget_plans
from stagebench.training.recipe import PRECISIONS
from stagebench_kernels.precision import bf16_is_faster


@pytest.mark.skipif(not bf16_is_faster(), reason="this CPU has no fast bf16 products")
@pytest.mark.parametrize("name", ["transformer", "ResNet"])
def test_bf16(race, name):
    workload, steps = (REFERENCE | CONVOLUTIONAL)[name], 8 * BATCHES_PER_EPOCH if race.timed else 1
    seeds = range(torch.get_num_threads())
    warm_up()
    seconds = race({each: native(workload, seeds, steps, precision=each) for each in PRECISIONS}, 3, False)
    race.record(f"{name} in bf16: against our fp32", seconds["fp32"] / seconds["bf16"], target=1.35)


@pytest.mark.parametrize(("epochs", "rounds", "target"), [(1, 3, None), (8, 1, 1.2)])
def test_one_wide_run(race, epochs, rounds, target):
    steps = epochs * BATCHES_PER_EPOCH if race.timed else 1
    warm_up()
    seconds = race(
        {"native": native(WIDE_MLP, [0], steps), "eager": eager(WIDE_MLP, [0], steps)}, rounds, False
    )
    name = f"one run of an MLP of 1,024, batch 512, {epochs * BATCHES_PER_EPOCH} steps: against eager"
    race.record(name, seconds["eager"] / seconds["native"], target=target)


def test_one_run_of_nanogpt(race, tmp_path):
    """A tenth of the recipe's steps, on random letters."""
    np.random.default_rng(0).integers(CHARACTERS, size=100_000, dtype=np.uint8).tofile(
        tmp_path / "shakespeare.txt"
    )
    recipe = nanogpt(tmp_path, steps=200 if race.timed else 2)
    warm_up()
    forget_plans()
    ours = partial(on_native, recipe, [0], torch.get_num_threads())
    seconds = race({"native": ours, "eager": partial(in_plain_loop, recipe, 0)}, 1, False)
    race.record(
        "one run of nanoGPT's CPU recipe, 200 steps: against eager",
        seconds["eager"] / seconds["native"],
        target=1.8,
    )
