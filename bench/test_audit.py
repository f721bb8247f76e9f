"""A short job on large weights, where the audit weighs most: `compiled` must lose nothing to eager."""

from functools import partial

import pytest
import torch
from torch import nn

from bench.models import mse
from stagebench import train
from stagebench.models import MlpTiny

ROWS = 640
GENERATOR = torch.Generator().manual_seed(0)
CASES = {
    "embedding of 50,000 by 32": (
        lambda: nn.Sequential(nn.Embedding(50_000, 32), nn.Flatten(), nn.Linear(8 * 32, 6)),
        torch.randint(50_000, (ROWS, 8), generator=GENERATOR),
    ),
    "MLP of 1,024": (partial(MlpTiny, width=1024), torch.randn(ROWS, 16, generator=GENERATOR)),
}
TARGETS = torch.randn(ROWS, 6, generator=GENERATOR)


@pytest.mark.parametrize("name", CASES)
def test_forty_steps_on_one_core(race, name):
    make_model, x = CASES[name]
    job = partial(train, make_model, (x, TARGETS), mse, epochs=4 if race.timed else 1, threads=1)
    seconds = race({engine: partial(job, engine=engine) for engine in ("compiled", "eager")}, rounds=3)
    ratio = seconds["compiled"] / seconds["eager"]
    race.record(f"{name}, 40 steps: compiled's time over eager's", ratio, at_most=1.1)
