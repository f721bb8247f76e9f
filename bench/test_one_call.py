"""A six-layer MLP of 32 with one call that has no kernel, or one of PyTorch's utilities."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from bench.models import BATCHES_PER_EPOCH, Workload
from bench.peers import loops
from tests.training.plain import assert_losses

WIDTH = 32
RUNS, EPOCHS = 2, 200


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.1 * gradient


class Mlp(nn.Module):
    """`middle(layer, h)` stands for the call of its third layer."""

    def __init__(self, middle=lambda layer, h: layer(h), change=lambda layer: layer):
        super().__init__()
        self.before = nn.Sequential(nn.Linear(16, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
        self.middle, self.third = middle, change(nn.Linear(WIDTH, WIDTH))
        after = [part for outputs in (WIDTH, WIDTH, 6) for part in (nn.ReLU(), nn.Linear(WIDTH, outputs))]
        self.after = nn.Sequential(*after)

    def forward(self, x):
        return self.after(self.middle(self.third, self.before(x)))


def solved(layer, h):
    return torch.linalg.solve(torch.eye(WIDTH) + layer.weight / 4, h, left=False)


def convolved(layer, h):
    return F.conv3d(h.view(-1, 4, 2, 2, 2), layer.weight.view(WIDTH, 4, 2, 2, 2), layer.bias).flatten(1)


MODELS = {
    "an FFT": partial(Mlp, lambda layer, h: torch.fft.fft(layer(h)).real),
    "`linalg.solve`": partial(Mlp, solved),
    "`conv3d`": partial(Mlp, convolved),
    "a custom backward": partial(Mlp, lambda layer, h: Reversed.apply(layer(h))),
    "`checkpoint`": partial(Mlp, partial(checkpoint, use_reentrant=False)),
    "a pruned layer": partial(Mlp, change=lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "`spectral_norm`": partial(Mlp, change=parametrizations.spectral_norm),
}


@pytest.fixture
def one_core():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", MODELS)
def test_against_the_plain_loop(race, name, one_core):
    workload = Workload(MODELS[name], (16,), 6, WIDTH * (16 + 4 * WIDTH + 6))
    assert_losses(loops.engine("native", workload, [0], 6)(), loops.eager(workload, [0], 6)(), 1e-3)
    steps = EPOCHS * BATCHES_PER_EPOCH if race.timed else 1
    fewer = loops.steps_of_a_loop(steps)
    rivals = {
        "native": loops.native(workload, range(RUNS), steps),
        "loop": loops.eager(workload, range(RUNS), fewer),
    }
    seconds = race(rivals, rounds=3, warm_up=False)
    lead = seconds["loop"] / fewer / (seconds["native"] / steps)
    race.record(f"a six-layer MLP with {name}: against its plain loop, on one core", lead, target=4)
