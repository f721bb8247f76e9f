"""The benchmarks' models in JAX: every step of every run in one compiled call, by scan."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from bench.models import BATCHES_PER_EPOCH, LEARNING_RATE, Workload
from bench.peers.loops import Job


def scanned(over_runs: str, workload: Workload, seeds: Sequence[int], steps: int) -> Job:
    import jax
    import jax.numpy as jnp

    from bench.peers import jax_models

    def initial(seed: int) -> dict[str, Any]:
        torch.manual_seed(seed)
        return {name: tensor.numpy(force=True) for name, tensor in workload.make_model().named_parameters()}

    forward: Callable[..., Any] = jax_models.forward_of(workload.make_model())
    loss_of = jax_models.LOSSES[workload.loss]
    x, y = (jnp.asarray(c.numpy()).reshape(BATCHES_PER_EPOCH, -1, *c.shape[1:]) for c in workload.data())

    def step(state: Any, count: Any) -> Any:
        weights, first, second = state
        batch = (count - 1) % BATCHES_PER_EPOCH
        loss, gradient = jax.value_and_grad(lambda w: loss_of(forward(w, x[batch]), y[batch]))(weights)
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradient)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradient)
        size, unbias = LEARNING_RATE / (1 - 0.9**count), 1 / (1 - 0.999**count)
        weights = jax.tree.map(
            lambda w, m, v: w - size * m / (jnp.sqrt(v * unbias) + 1e-8), weights, first, second
        )
        return (weights, first, second), loss

    def one_run(weights: Any) -> Any:
        zeros = jax.tree.map(jnp.zeros_like, weights)
        (trained, _, _), losses = jax.lax.scan(step, (weights, zeros, zeros), jnp.arange(1, steps + 1))
        return trained, losses

    all_runs = jax.jit(jax.vmap(one_run) if over_runs == "vmap" else partial(jax.lax.map, one_run))
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *map(initial, seeds))
    compiled = all_runs.lower(stacked).compile()
    return lambda: jax.device_get(jax.block_until_ready(compiled(stacked))[1])[0].tolist()


jax_vmap, jax_map = partial(scanned, "vmap"), partial(scanned, "map")
