"""Stacked training on a GPU, set-up and capture included, against JAX without its compile time."""

import os
from importlib.util import find_spec

import pytest
import torch

from bench.models import BATCHES_PER_EPOCH, LEARNING_RATE, REFERENCE
from bench.peers.in_jax import jax_vmap
from bench.throughput import run_count
from stagebench import train

EPOCHS = {"MLP": 300, "GRU": 100}


@pytest.mark.skipif(not (torch.cuda.is_available() and find_spec("jax")), reason="needs a GPU and JAX")
@pytest.mark.parametrize("name", EPOCHS)
def test_against_jax_on_a_gpu(race, name):
    """JAX keeps its default, TF32 products. Ours are fp32."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    if race.timed and jax.default_backend() != "gpu":
        pytest.skip("JAX does not see the GPU")
    workload, seeds, epochs = REFERENCE[name], range(run_count(race)), EPOCHS[name] if race.timed else 1
    data, losses = workload.data(), {}
    options = {"seeds": seeds, "grid": {"lr": [LEARNING_RATE]}, "batch_size": workload.batch_size}

    def ours():
        runs = train(
            workload.make_model,
            data,
            workload.loss,
            epochs=epochs,
            shuffle=False,
            engine="vmap",
            device="cuda",
            **options,
        )
        return runs[0].losses

    jobs = {"ours": ours, "JAX": jax_vmap(workload, seeds, epochs * BATCHES_PER_EPOCH)}
    seconds = race({key: lambda key=key: losses.update({key: jobs[key]()}) for key in jobs}, rounds=3)
    assert losses["ours"][:BATCHES_PER_EPOCH] == pytest.approx(losses["JAX"][:BATCHES_PER_EPOCH], rel=1e-2)
    race.record(f"{name} on a GPU: against JAX's vmap with scan", seconds["JAX"] / seconds["ours"], target=1)
    steps = len(seeds) * epochs * BATCHES_PER_EPOCH
    race.note(f"{name} on a GPU: µs a step", seconds["ours"] / steps * 1e6)
