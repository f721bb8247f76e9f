"""Stacked training on a GPU, against JAX without its set-up and compile time."""

import os
import time
from importlib.util import find_spec

import pytest
import torch

from bench.models import BATCHES_PER_EPOCH, LEARNING_RATE, MODERN, REFERENCE
from bench.peers.in_jax import jax_vmap
from stagebench import train
from stagebench.training.engines.vmap.steps import Steps

MODELS = REFERENCE | MODERN
EPOCHS = {"MLP": 300, "GRU": 100, **dict.fromkeys(MODERN, 60)}

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def timed_training(monkeypatch):
    """Gives the first run's losses, and the seconds of the whole call and of its stacks' steps."""
    stepping, take = [], Steps.take

    def timed_take(*arguments):
        start = time.perf_counter()
        losses = take(*arguments)
        stepping.append(time.perf_counter() - start)
        return losses

    def timed(name, runs, epochs, **options):
        workload = MODELS[name]
        options |= {"grid": {"lr": [LEARNING_RATE]}, "batch_size": workload.batch_size, "shuffle": False}
        stepping.clear()
        data, start = workload.data(), time.perf_counter()
        first, *_ = train(
            workload.make_model,
            data,
            workload.loss,
            seeds=range(runs),
            epochs=epochs,
            device="cuda",
            **options,
        )
        return first.losses, time.perf_counter() - start, sum(stepping)

    monkeypatch.setattr(Steps, "take", timed_take)
    return timed


@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
@pytest.mark.parametrize("runs", [24, 256])
@pytest.mark.parametrize("name", EPOCHS)
def test_against_jax(race, timed_training, name, runs):
    """JAX keeps its default, TF32 products. Ours are fp32."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    if race.timed and jax.default_backend() != "gpu":
        pytest.skip("JAX does not see the GPU")
    runs, epochs = (runs, EPOCHS[name]) if race.timed else (2, 1)
    peer, rounds = jax_vmap(MODELS[name], range(runs), epochs * BATCHES_PER_EPOCH), []
    timed_training(name, 2, epochs)  # compiles the kernels

    def one_round():
        losses, *ours = timed_training(name, runs, epochs)
        torch.cuda.empty_cache()
        start, expected = time.perf_counter(), peer()
        rounds.append((*ours, time.perf_counter() - start))
        assert losses[:BATCHES_PER_EPOCH] == pytest.approx(expected[:BATCHES_PER_EPOCH], rel=1e-2)

    race.repeat(one_round, rounds=3 if name == "MLP" else 1)  # the others take seconds each
    whole, stepping, in_jax = map(min, zip(*rounds, strict=True))
    race.record(f"{name}, {runs} runs: against JAX", in_jax / whole, target=1)
    race.record(f"{name}, {runs} runs: against JAX, the steps alone", in_jax / stepping, target=1)
    race.note(f"{name}, {runs} runs: µs a step", stepping / (epochs * BATCHES_PER_EPOCH) * 1e6)
    race.note(f"{name}, {runs} runs: seconds of set-up", whole - stepping)


def test_bf16_and_the_eager_loop(race, timed_training):
    name, seconds = "modern transformer of 64", {}
    runs, epochs = (24, EPOCHS[name]) if race.timed else (2, 1)

    def one_round():
        for precision in ("fp32", "bf16"):
            timed_training(name, 2, epochs, precision=precision)
            seconds[precision] = timed_training(name, runs, epochs, precision=precision)[1:]
        timed_training(name, 1, 1, engine="eager")
        seconds["eager"] = runs * timed_training(name, 1, epochs, engine="eager")[1]  # one run after another

    race.repeat(one_round, rounds=1)
    race.record(
        f"{name}, {runs} runs: bf16 against fp32, the steps alone", seconds["fp32"][1] / seconds["bf16"][1]
    )
    race.record(
        f"{name}, {runs} runs: against the eager loop", seconds["eager"] / seconds["fp32"][0], target=10
    )
