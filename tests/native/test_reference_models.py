import pytest
import torch

from stagebench import Cyclic, GainGraph, train
from stagebench.models import MlpTiny, RnnSmall, TransformerTiny
from tests.native.harness import assert_matches_autograd, bound
from tests.training.plain import adam, loop, mse

PATTERN = GainGraph.random(32, Cyclic(4), edges=51, seed=0).pattern()
MODELS = {  # how to make it, a sample's shape, the batch size
    "mlp": (lambda: MlpTiny(16, 6), (16,), 64),
    "gru": (lambda: RnnSmall(3, 6), (16, 3), 64),
    "transformer": (lambda: TransformerTiny(1, 6), (32, 1), 16),
    "sparse transformer": (lambda: TransformerTiny(1, 6, pattern=PATTERN), (32, 1), 16),
    "odd mlp": (lambda: MlpTiny(5, 6, 37), (5,), 13),
    "odd gru": (lambda: RnnSmall(2, 6, 19), (7, 2), 11),
    "odd transformer": (lambda: TransformerTiny(3, 6, 11, 21, 3, 29), (11, 3), 7),
}


def data_of(sample, rows):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(rows, *sample, generator=generator), torch.randn(rows, 6, generator=generator)


@pytest.mark.parametrize("name", MODELS)
def test_gradients_match_double_precision_autograd(name, isa):
    make_model, sample, batch = MODELS[name]
    torch.manual_seed(0)
    assert_matches_autograd(make_model(), mse, data_of(sample, batch), in_double=True, tolerance=5e-6)


@pytest.mark.parametrize("name", MODELS)
def test_twenty_steps_match_a_plain_loop(name, isa):
    make_model, sample, batch = MODELS[name]
    data, budget = data_of(sample, 4 * batch + 3), {"epochs": 4, "batch_size": batch}
    (run,) = train(make_model, data, mse, grid={"lr": [1e-3]}, shuffle=False, engine="native", **budget)
    assert len(run.losses) == 20
    _, losses = loop(make_model, data, optimizer=lambda model: adam(model, 1e-3), **budget)
    assert run.losses == pytest.approx(losses, rel=2e-4)


@pytest.mark.parametrize("name", ["mlp", "gru", "sparse transformer"])
def test_results_are_bit_identical_on_one_and_two_threads(name, isa):
    make_model, sample, batch = MODELS[name]
    settings = {"seeds": range(3), "epochs": 2, "batch_size": batch, "engine": "native"}
    one, two = (train(make_model, data_of(sample, 2 * batch + 1), mse, threads=n, **settings) for n in (1, 2))
    assert len({tuple(run.losses) for run in one}) == 3
    for first, second in zip(one, two, strict=True):
        assert first.losses == second.losses
        assert all(map(torch.equal, first.model.parameters(), second.model.parameters()))


OPTIMIZERS = {
    "adam": lambda model: torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.1),
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.01, weight_decay=0.1),
    "momentum": lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.1),
}


@pytest.mark.parametrize("clip", [None, 0.05])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimisers_with_decay_a_schedule_and_clipping(name, clip, isa):
    make_model, sample, batch = MODELS["odd mlp"]
    data, make_optimizer = data_of(sample, 60), OPTIMIZERS[name]
    shared = {"epochs": 4, "batch_size": batch, "schedule": lambda step, steps: 1 - step / steps}
    model, losses = loop(make_model, data, mse, optimizer=make_optimizer, clip=clip, **shared)
    (run,) = train(
        make_model,
        data,
        mse,
        optimizer=make_optimizer,
        grid={"clip": [clip]} if clip else None,
        shuffle=False,
        engine="native",
        **shared,
    )
    assert run.losses == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(list(run.model.parameters()), list(model.parameters()), rtol=0, atol=2e-5)


def test_an_mlp_needs_no_pass_of_its_own_for_bias_or_relu():
    plan = bound(MlpTiny(), mse, data_of((16,), 64)).plan
    elementwise = [each for each in plan.graph.instructions if each.op == "elementwise"]
    assert all(torch.Size(view.shape).numel() <= 64 * 6 for each in elementwise for view in each.writes)
