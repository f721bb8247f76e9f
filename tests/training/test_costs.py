"""What a run reports of its parameters, FLOPs and activations."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Pattern
from stagebench.models import MlpTiny, RnnSmall, TransformerTiny
from stagebench.training import interface
from stagebench.training.engines.native.execution import profile
from stagebench.training.interface import rehearse
from stagebench.training.recipe import Job, Recipe
from tests.training.plain import counting_python_steps, mlp, mse, short, table


def transformer_products(pairs):
    layer = 8 * (4 * 16 * 16 + 2 * 16 * 32) + 2 * pairs * 16
    return 8 * 3 * 16 + 2 * layer + 8 * 16 * 2


BAND = Pattern.from_mask(torch.ones(8, 8).triu(-1).tril(1).bool())
SMALL = {"inputs": 3, "outputs": 2, "length": 8, "width": 16, "feedforward": 32}
MULTIPLY_ADDS = {  # for one sample of the given shape
    "mlp": (lambda: MlpTiny(3, 2, 16), (3,), 3 * 16 + 16 * 16 + 16 * 2),
    "gru": (lambda: RnnSmall(3, 2, 16), (8, 3), 8 * 3 * (3 + 16) * 16 + 16 * 2),
    "dense": (lambda: TransformerTiny(**SMALL), (8, 3), transformer_products(64)),
    "sparse": (lambda: TransformerTiny(**SMALL, pattern=BAND), (8, 3), transformer_products(22)),
}


@pytest.mark.parametrize("name", MULTIPLY_ADDS)
def test_flops_are_three_times_the_forward_products(engine, name):
    make_model, shape, per_sample = MULTIPLY_ADDS[name]
    [run] = short(make_model, table(11, *shape), epochs=1, engine=engine)
    assert run.cost.flops_per_step == 3 * 2 * 8 * per_sample
    assert run.cost.training_flops == 3 * 2 * 11 * per_sample
    assert run.cost.parameters == sum(parameter.numel() for parameter in make_model().parameters())
    assert run.cost.wall_s > 0


@pytest.mark.parametrize(
    ("product", "multiply_adds"),
    [
        (lambda w, x: x @ w.T, 8 * 4 * 2),
        (lambda w, x: torch.einsum("bi,oi->bo", x, w), 8 * 4 * 2),
        (lambda w, x: torch.einsum("...i,oi,oj", x, w, w), 2 * 8 * 4 * 2),
        (lambda w, x: torch.einsum("bi,i->bi", x, w[0]), 0),
        (lambda w, x: torch.tensordot(x, w, ([1], [1])), 8 * 4 * 2),
        (lambda w, x: F.conv1d(x[:, None], w[:, None, :3]), 8 * 2 * 2 * 3),
        (lambda w, x: F.scaled_dot_product_attention(x[None], w[None], w[None]), 2 * 8 * 2 * 4),
    ],
)
def test_products_written_in_other_ways(product, multiply_adds):
    [run] = short(lambda: nn.Linear(4, 2), loss=lambda m, x, y: product(m.weight, x).sum(), engine="eager")
    assert run.cost.flops_per_step == 3 * 2 * multiply_adds


def test_activation_bytes_are_what_autograd_keeps(engine):
    inputs, hidden, prediction, target = 4, 8, 2, 2
    assert short(engine=engine)[0].cost.activation_bytes == 4 * 8 * (inputs + hidden + prediction + target)


def test_a_rehearsal_names_the_engine_and_skips_most_steps():
    steps = []
    recipe = Recipe(mlp, table(), mse, epochs=1000, after_step=lambda model: steps.append(0))
    found = rehearse(recipe, Job({}, 0))
    assert found.engine == "native" and found.seconds > 0
    assert 0 < len(steps) < 100


def test_a_rehearsal_does_not_project_the_recording_of_an_update(monkeypatch):
    with counting_python_steps() as count:
        monkeypatch.setattr(interface, "time", types.SimpleNamespace(perf_counter=lambda: count.call_count))
        found = rehearse(Recipe(mlp, table(), mse, epochs=100, optimizer=torch.optim.RMSprop), Job({}, 0))
    assert count.call_count and found.seconds == 0


def test_a_profile_has_one_row_for_each_operator():
    rows = []
    recipe = Recipe(mlp, table(), mse, epochs=1, batch_size=8)
    rehearse(recipe, Job({}, 0), watch=lambda lane, steps: rows.extend(profile(lane.state, 2)))
    flops = {each.name: each.flops for each in rows}
    assert len(flops) == len(rows)
    assert flops["gemm"] == 2 * 8 * (2 * 4 * 8 + 3 * 8 * 2)  # nobody needs the gradient of the input
