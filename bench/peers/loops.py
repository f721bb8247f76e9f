"""PyTorch peers. A peer takes a workload, seeds and a step count, and returns the job to time.

The job returns the first run's losses. Its models are built beforehand, which only favours the peer.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from bench.models import BATCHES_PER_EPOCH, LEARNING_RATE, Workload
from stagebench import train
from stagebench.training.engines.native.engine import forget_plans

Job = Callable[[], list[float]]


def eager(
    workload: Workload, seeds: Sequence[int], steps: int, compiled: bool = False, channels_last: bool = False
) -> Job:
    batches = list(zip(*(column.split(workload.batch_size) for column in workload.data()), strict=True))
    layout = torch.channels_last if channels_last else torch.preserve_format
    batches = [(x.to(memory_format=layout), y) for x, y in batches]
    loss = torch.compile(workload.loss, dynamic=False) if compiled else workload.loss
    runs = []
    for seed in seeds:
        torch.manual_seed(seed)
        model = workload.make_model().to(memory_format=layout)
        runs.append((model, torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)))

    def job() -> list[float]:
        losses = []
        for model, optimizer in runs:
            for step in range(steps):
                optimizer.zero_grad()
                value = loss(model, *batches[step % len(batches)])
                value.backward()
                optimizer.step()
                losses.append(value.detach())
        return torch.stack(losses[:steps]).tolist()

    return job


torch_compile = partial(eager, compiled=True)


def engine(
    name: str,
    workload: Workload,
    seeds: Sequence[int],
    steps: int,
    shuffle: bool = False,
    precision: str = "fp32",
) -> Job:
    """One of our engines through `train`, set-up included. Beyond one epoch, `steps` must be whole epochs."""
    data, epochs = workload.data(min(steps, BATCHES_PER_EPOCH)), max(steps // BATCHES_PER_EPOCH, 1)
    options = {"seeds": seeds, "grid": {"lr": [LEARNING_RATE]}, "batch_size": workload.batch_size}

    def job() -> list[float]:
        forget_plans()  # planning and checking are part of a job's set-up
        threads = torch.get_num_threads()
        runs = train(
            workload.make_model,
            data,
            workload.loss,
            epochs=epochs,
            shuffle=shuffle,
            engine=name,
            threads=threads,
            precision=precision,
            **options,
        )
        assert all(len(run.losses) == steps and not run.diverged for run in runs)
        return runs[0].losses

    return job


vmap = partial(engine, "vmap")
native = partial(engine, "native", shuffle=True)


def whole_epochs(steps: float) -> int:
    """The nearest step count at or above this one that `engine` can take."""
    count = max(int(-(-steps // 1)), 1)
    return count if count <= BATCHES_PER_EPOCH else -(-count // BATCHES_PER_EPOCH) * BATCHES_PER_EPOCH


def steps_of_a_loop(native_steps: int) -> int:
    """A loop's time has no set-up, so a fraction of a second shows its speed."""
    return whole_epochs(min(max(native_steps / 20, 2), 4 * BATCHES_PER_EPOCH))
