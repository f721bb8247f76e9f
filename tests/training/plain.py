"""The loop that a user would write, which every engine must match, and small things to train with it."""

import inspect
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import train
from stagebench.training.optimizers.step import PlainStep

ENGINES = ("eager", "vmap", "native")


def table(rows=24, *shape, outputs=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, *(shape or (4,)), generator=generator)
    return x, torch.randn(rows, outputs, generator=generator)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def adam(model, rate=0.01):
    return torch.optim.Adam(model.parameters(), rate)


def short(make_model=mlp, data=None, loss=mse, **options):
    """`train` with the defaults of `loop`."""
    defaults = {"epochs": 2, "batch_size": 8, "shuffle": False, "grid": {"lr": [0.01]}}
    return train(make_model, table() if data is None else data, loss, **{**defaults, **options})


def loop(
    make_model=mlp,
    data=None,
    loss=mse,
    *,
    seed=0,
    epochs=2,
    batch_size=8,
    optimizer=adam,
    clip=None,
    schedule=None,
    after_step=None,
):
    """Returns the trained model and its losses."""
    data = table() if data is None else data
    batches = epochs * list(zip(*(column.split(batch_size) for column in data), strict=True))
    takes_progress = "progress" in inspect.signature(loss).parameters
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = make_model()
        made = optimizer(model)
        optimizers = made if isinstance(made, list) else [made]
        groups = [(group, group["lr"]) for each in optimizers for group in each.param_groups]
        losses = []
        for step, batch in enumerate(batches):
            for group, lr in groups if schedule else ():
                group["lr"] = lr * schedule(step, len(batches))
            model.zero_grad()
            named = {"progress": torch.tensor(step / (len(batches) - 1))} if takes_progress else {}
            value = loss(model, *(column.clone() for column in batch), **named)
            value.backward()
            if clip is not None:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            for each in optimizers:
                each.step()
            if after_step is not None:
                with torch.no_grad():
                    after_step(model)
            losses.append(value.item())
    return model.eval(), losses


@contextmanager
def counting_python_steps():
    """A context whose `call_count` is the number of steps that Python took, those of audits included."""
    # The mock gets no arguments, or it would keep the runs alive.
    count, step = mock.Mock(return_value=None), PlainStep.__call__
    with mock.patch.object(PlainStep, "__call__", lambda *given: count() or step(*given)):
        yield count


def assert_losses(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance / 100)


def assert_states(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance)


def line_of(path, text):
    """As a message names the one line of that file that ends in the comment `# text`."""
    with open(path) as file:
        [number] = [n for n, line in enumerate(file, 1) if line.rstrip().endswith(f"# {text}")]
    return f"{path.rpartition('/')[2]}:{number}"
