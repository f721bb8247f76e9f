"""A stack on a GPU. Without one, `make test-libraries` runs these on the simulated device."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench.training.engines.vmap import (
    counter_draws,
    fallback,
    forward,
    graphs,
    optimizer,
    recurrent,
    window,
)
from stagebench.training.interface import Job, Recipe, natively, run_jobs
from tests.training.plain import assert_losses, assert_states, loop, mlp, mse, short, table
from tests.training.test_vmap import MODELS, Sequence

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

DATA = table(20)  # with batches of 8, 8 and 4
EPOCHS, REPLAYS = 4, 6  # of 12 steps, four come before any capture, and each size has one for it


def on_gpu(make_model=mlp, data=DATA, loss=mse, **options):
    return short(
        make_model, data, loss, **{"epochs": EPOCHS, "seeds": [0, 1], **options}, engine="vmap", device="cuda"
    )


@pytest.fixture
def replays(monkeypatch):
    monkeypatch.setattr(fallback, "_faults", {})
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        yield replay


def match_the_loop(runs, make_model=mlp, data=DATA, loss=mse, **options):
    for run in runs:
        model, losses = loop(make_model, data, loss, seed=run.seed, epochs=EPOCHS, **options)
        assert_losses(run.losses, losses, 1e-3)
        assert_states(run.model.cpu(), model, 1e-3)


def normed():
    return mlp().insert(2, nn.BatchNorm1d(8))


def annealed(model, x, y, progress):
    return (1 + progress) * mse(model, x, y)


def by_constants(model, x, y, order=torch.tensor([1, 0])):  # noqa: B008
    scale = torch.tensor([1.0, 2.0], device=x.device) * torch.arange(1, 3).to(x) * x.new_tensor([0.5])
    return F.mse_loss(model(x[:, [3, 1, 2, 0]])[:, order] * scale, y)


def clamped(model):
    model[0].weight.clamp_(-0.3, 0.3)


CASES = {
    "schedule, progress and buffers": {
        "make_model": normed,
        "loss": annealed,
        "schedule": lambda step, steps: 1 / (1 + step),
    },
    "constants from the CPU": {"loss": by_constants},
    "gru": {
        "make_model": lambda: Sequence(nn.GRU(4, 3, batch_first=True, bidirectional=True)),
        "data": table(20, 6, 4),
    },
    "lstm": {
        "make_model": lambda: Sequence(nn.LSTM(4, 3, 2, bias=False, batch_first=True)),
        "data": table(20, 6, 4),
    },
    "a hook": {"after_step": clamped},
    "own optimiser": {"optimizer": lambda model: torch.optim.NAdam(model.parameters(), 0.01)},
}


@pytest.mark.parametrize("name", CASES)
def test_replayed_steps_match_the_loop(name, replays, capsys):
    match_the_loop(on_gpu(**CASES[name]), **CASES[name])
    assert not capsys.readouterr().err
    assert replays.call_count >= REPLAYS - 2  # a recorded update begins with plain steps


def test_a_graph_serves_later_windows_and_stages(replays, monkeypatch):
    def in_stages(run):
        while run.step < run.steps:
            run.train(4)

    monkeypatch.setattr(window, "_MOST_STEPS", 3)
    match_the_loop(on_gpu(procedure=in_stages))
    assert replays.call_count == REPLAYS


@pytest.mark.parametrize(
    "make", ["sgd", lambda model, lr: torch.optim.SGD(model.parameters(), lr, 0.5, nesterov=True)]
)
def test_a_run_that_diverges_in_a_replay_stops_there_alone(make, replays):
    def loss(model, x, y, progress):
        return mse(model, x, y) / ((progress < 0.85) | (model[2].bias.abs().sum() < 1.5))

    options = {"optimizer": make, "grid": {"lr": [0.001, 0.05]}, "seeds": [0]}
    data = DATA[0], DATA[1] + 5
    calm, wild = on_gpu(data=data, loss=loss, **options)
    assert wild.diverged and len(wild.losses) == 11 and replays.called
    for run, plain in zip(
        (calm, wild), short(mlp, data, loss, epochs=EPOCHS, engine="eager", **options), strict=True
    ):
        assert_losses(run.losses, plain.losses, 1e-3)
        assert_states(run.model.cpu(), plain.model, 1e-3)


def noisy(model, x, y):
    x = x[torch.randperm(len(x))] + torch.randn_like(x, device=x.device)
    return F.mse_loss(F.dropout(model(x), 0.5), y)


def test_a_replay_draws_anew_and_as_an_uncaptured_run_alone_does(replays, monkeypatch, capsys):
    options = {"data": table(8), "loss": noisy, "grid": {"lr": [0.0]}, "epochs": 9}
    runs = on_gpu(**options)
    assert replays.call_count == 4 and not capsys.readouterr().err
    assert len({loss for run in runs for loss in run.losses}) == 18
    monkeypatch.setattr(graphs, "_STEPS_BEFORE_CAPTURE", 100)
    assert_losses(on_gpu(**options, seeds=[1])[0].losses, runs[1].losses)


def on(x, *values):
    return torch.tensor(values, device=x.device)


DRAWS = {  # of 4,000 values each, with the mean and the standard deviation
    "rand": (lambda x: torch.rand(40, 100, dtype=torch.float64), 0.5, 12**-0.5),
    "randn": (lambda x: torch.randn(size=(4000,)), 0, 1),
    "randint": (lambda x: torch.randint(3, (4000,)), 1, (2 / 3) ** 0.5),
    "randint from": (lambda x: torch.randint(2, high=5, size=[4000]), 3, (2 / 3) ** 0.5),
    "randint_like": (lambda x: torch.randint_like(x, 2, 5), 3, (2 / 3) ** 0.5),
    "normal": (lambda x: torch.normal(2, 3, (4000,)), 2, 3),
    "normal of tensors": (lambda x: torch.distributions.Normal(2.0, 3.0).sample([4000]), 2, 3),
    "normal_": (lambda x: x.clone().normal_(std=2), 0, 2),
    "uniform_": (lambda x: x.clone().uniform_(-1, 3), 1, 4 * 12**-0.5),
    "exponential_": (lambda x: x.clone().exponential_(2), 0.5, 0.5),
    "bernoulli": (lambda x: torch.bernoulli(x / 5), 0.2, 0.4),
    "bernoulli_": (lambda x: x.clone().bernoulli_(p=0.2), 0.2, 0.4),
    "dropout": (lambda x: F.dropout(x, 0.2), 1, 0.5),
    "multinomial": (lambda x: on(x, 0, 4.0, 1, 0).expand(4000, 4).multinomial(1), 1.2, 0.4),
    "with replacement": (lambda x: torch.multinomial(on(x, 0, 4.0, 1, 0), 4000, True), 1.2, 0.4),
    "gamma": (lambda x: torch._standard_gamma(4 * x), 4, 2),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_pytorchs_shape_type_and_moments(name):
    draw, mean, deviation = DRAWS[name]
    expected = draw(torch.ones(4000))

    def moments(model, x):
        values = draw(x[0])
        assert (values.shape, values.dtype) == (expected.shape, expected.dtype)
        values = values.float().to(x.device)
        return (model.weight[0, 0] * values.mean() + model.bias[0] * values.std()).sum()

    def zeros():
        return nn.Linear(1, 1).apply(lambda layer: [nn.init.zeros_(each) for each in layer.parameters()])

    [run] = on_gpu(
        zeros, (torch.ones(1, 4000),), moments, seeds=[0], epochs=1, optimizer="sgd", grid={"lr": [1.0]}
    )
    assert -run.model.weight.item() == pytest.approx(mean, abs=4 * deviation / 4000**0.5)
    assert -run.model.bias.item() == pytest.approx(deviation, rel=0.08)


def one_line(capsys):
    [line] = capsys.readouterr().err.splitlines()
    return line.removeprefix("stagebench: training without ")


def test_a_step_that_waits_is_not_captured(replays, capsys):
    def loss(model, x, y):
        return mse(model, x, y).cpu().to(x.device)

    match_the_loop(on_gpu(loss=loss))
    assert one_line(capsys) == "a CUDA graph, which is slower: the step waits for the GPU, or uploads to it"
    assert not replays.called


def test_a_capture_that_breaks_leaves_the_gpu_usable(replays, monkeypatch, capsys):
    monkeypatch.setattr(graphs, "_waits_for_the_host", lambda step: step())
    match_the_loop(on_gpu(loss=lambda model, x, y: mse(model, x, y).cpu().to(x.device)))
    assert one_line(capsys).startswith("a CUDA graph") and not replays.called
    assert torch.rand(9, device="cuda").unique().numel() == 9


def test_a_replay_that_has_frozen_its_step_is_caught(replays, monkeypatch, capsys):
    def current(self, table):
        if not torch.cuda.is_current_stream_capturing():
            return table.index_select(0, self.cursor)[0]
        return table[1].clone()

    monkeypatch.setattr(window.Window, "current", current)
    match_the_loop(on_gpu())
    assert one_line(capsys) == "a CUDA graph, which is slower: its replay differs from the step"
    assert replays.call_count == 1


def test_a_driver_that_cannot_launch_the_kernel_gets_pytorchs_step(replays, monkeypatch, capsys):
    fails = mock.Mock(
        side_effect=RuntimeError("CUDA driver version is insufficient\nfor CUDA runtime version")
    )
    monkeypatch.setattr(optimizer, "fused_step", lambda *_: fails)
    monkeypatch.setattr(optimizer._native, "HAS_CUDA", True)
    match_the_loop(on_gpu())
    assert (
        one_line(capsys)
        == "the optimiser's CUDA kernel, which is slower: CUDA driver version is insufficient"
    )
    assert replays.call_count == REPLAYS


@pytest.mark.parametrize(
    ("module", "kernel", "case"),
    [(recurrent, "triton_scan", CASES["gru"]), (counter_draws, "triton_draw", {"loss": noisy})],
    ids=["scan", "draw"],
)
def test_a_wrong_triton_kernel_gives_way_to_its_reference(module, kernel, case, replays, monkeypatch, capsys):
    expected, right = on_gpu(**case, epochs=1), getattr(module, kernel)
    fallback._faults.clear()
    monkeypatch.setattr(module, kernel, lambda *arguments: right(*arguments) * 2)
    assert_losses([run.losses for run in on_gpu(**case, epochs=1)], [run.losses for run in expected])
    assert one_line(capsys).endswith("Triton kernel, which is slower: its result differs from PyTorch's")


@pytest.mark.parametrize("engine", ["eager", "vmap"])
def test_no_engine_has_tf32_and_the_caller_keeps_it(engine):
    def loss(model, x, y):
        assert not torch.backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "highest"
        return mse(model, x, y)

    torch.set_float32_matmul_precision("high")
    try:
        short(loss=loss, epochs=1, engine=engine, device="cuda")
        assert torch.backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_cached_blocks_count_as_free_memory(monkeypatch):
    """As after a first arm, which leaves the driver next to nothing."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100, 1 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1 << 30)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 1 << 20)
    assert len(on_gpu(epochs=1)) == 2


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.inner(x) + self.calls.add_(0.0 if self.training else 1.0)


def metrics_of(make_model, metric, stacked, data=DATA):
    """Each seed is measured on rows of its own."""

    def observe(run):
        with natively(run, "validation") if stacked else contextlib.nullcontext():
            return metric(run.evaluated, *(column[run.seed :][:5].cuda() for column in data)).item()

    recipe = Recipe(make_model, data, mse, epochs=2, batch_size=10, observe=observe, observe_every=1)
    runs = dict(
        run_jobs(recipe, [Job({"lr": 0.01}, seed) for seed in range(3)], engine="vmap", device="cuda")
    )
    return [runs[seed].observations for seed in range(3)]


@pytest.mark.parametrize("name", ["gru", "patterns with a bias"])
def test_a_stack_is_evaluated_at_once(name, capsys):
    make_model, data = MODELS.get(name) or CASES[name]["make_model"], table(20, 6, 4)
    with (
        mock.patch.object(forward, "_evaluate", side_effect=forward._evaluate) as evaluate,
        mock.patch.object(
            forward.Planned, "result", autospec=True, side_effect=forward.Planned.result
        ) as taken,
    ):
        assert_losses(metrics_of(make_model, mse, True, data), metrics_of(make_model, mse, False, data))
    # The first pass is PyTorch's, and in the second the runs join one by one.
    assert [len(call.args[1]) for call in evaluate.call_args_list][-2:] == [3, 3]
    assert taken.call_count >= 6 and not capsys.readouterr().err


def shrunken(model, x, y):
    model[0].weight.data.mul_(0.5)
    return mse(model, x, y)


@pytest.mark.parametrize(
    ("make_model", "metric"),
    [(mlp, shrunken), (Counting, lambda *arguments: mse(*arguments) + mse(*arguments))],
)
def test_a_metric_that_changes_the_model_gets_pytorchs_answers(make_model, metric):
    assert_losses(metrics_of(make_model, metric, True), metrics_of(make_model, metric, False))
