"""A stack on a GPU. Without one, `make test-libraries` runs these on the simulated device."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Pattern, sparse_attention
from stagebench.models import Gpt
from stagebench.training.engines.vmap import generated, steps, window
from stagebench_kernels.errors import InputError
from stagebench_kernels.stacked import fallback, graphs, optimizer
from stagebench_kernels.stacked.batching import counter_draws, recurrent
from tests.training.plain import assert_losses, assert_states, loop, mlp, mse, short, table
from tests.training.test_vmap import Sequence

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

pytest.importorskip("triton")  # macOS has none
from stagebench_kernels.attention import triton_backend  # noqa: E402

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


def with_columns_cleared(model, x, y):
    x = x.clone()
    x[:, [0, 2]] = 0.0
    x[torch.tensor([1])] = torch.tensor(0.5)
    return mse(model, x, y)


def gru():
    return Sequence(nn.GRU(4, 3, batch_first=True))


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
    "a number assigned by index": {"loss": with_columns_cleared},
    "a gru with a hook": {
        "make_model": gru,
        "data": table(20, 6, 4),
        "after_step": lambda model: [each.clamp_(-0.4, 0.4) for each in model.parameters()] and None,
    },
    "a gru with its own optimiser": {
        "make_model": gru,
        "data": table(20, 6, 4),
        "optimizer": lambda model: torch.optim.NAdam(model.parameters(), 0.01),
    },
    "a hook": {"after_step": clamped},
    "own optimiser": {"optimizer": lambda model: torch.optim.NAdam(model.parameters(), 0.01)},
}


@pytest.mark.parametrize("name", CASES)
def test_replayed_steps_match_the_loop(name, replays, capsys):
    match_the_loop(on_gpu(**CASES[name]), **CASES[name])
    assert not capsys.readouterr().err
    assert replays.call_count >= REPLAYS - 2  # a recorded update begins with plain steps


class Projected(nn.Module):
    """With a buffer and a frozen layer that differ by seed."""

    def __init__(self):
        super().__init__()
        self.register_buffer("projection", torch.randn(4, 4))
        self.frozen, self.inner = nn.Linear(4, 4).requires_grad_(False), mlp()

    def forward(self, x):
        return self.inner(self.frozen(x @ self.projection.T.softmax(0)))


def next_token(model, x):
    return F.cross_entropy(model(x[:, :-1]).flatten(0, 1), x[:, 1:].flatten())


GENERATED = {
    "tensors of each run's own, and progress": {"make_model": Projected, "loss": annealed},
    "a transformer": {
        "make_model": lambda: Gpt(11, 16, layers=1),
        "data": (torch.randint(11, (16, 9), generator=torch.Generator().manual_seed(0)),),
        "loss": next_token,
    },
    **{name: CASES[name] for name in ("constants from the CPU", "a hook", "own optimiser")},
}


@pytest.fixture
def generating(monkeypatch):
    monkeypatch.setattr(generated, "FEWEST_STEPS", 1)
    real = generated.Generated.__call__
    with mock.patch.object(generated.Generated, "__call__", autospec=True, side_effect=real) as call:
        yield call


@pytest.mark.parametrize("name", GENERATED)
def test_generated_kernels_match_the_loop(name, generating, replays, capsys):
    match_the_loop(on_gpu(**GENERATED[name], seeds=range(3)), **GENERATED[name])
    assert not capsys.readouterr().err
    assert replays.called and 3 in [len(call.args[1].weights) for call in generating.call_args_list]


def test_generated_kernels_follow_a_constant_that_a_procedure_changes(generating):
    scale = torch.ones(1 << 17, device="cuda")

    def procedure(run):
        scale.fill_(1.0)
        run.train(6)
        scale.fill_(3.0)
        run.train(6)

    options = {"loss": lambda *arguments: mse(*arguments) * scale[:5].mean(), "procedure": procedure}
    [plain] = short(**options, data=DATA, epochs=EPOCHS, engine="eager", device="cuda")
    assert_losses(on_gpu(**options, seeds=[0])[0].losses, plain.losses, 1e-3)


def test_a_step_without_generated_kernels_says_why(generating, capsys):
    match_the_loop(on_gpu(normed), normed)
    assert (
        one_line(capsys)
        == "generated kernels, which is slower: there are none for a step that writes to a buffer"
    )


def test_wrong_generated_kernels_give_way_to_vmap(generating, capsys):
    right = generating.side_effect
    generating.side_effect = lambda *given: (right(*given)[0], [each * 1.1 for each in right(*given)[1]])
    match_the_loop(on_gpu())
    assert one_line(capsys) == "generated kernels, which is slower: their result differs from PyTorch's"


def test_bf16_takes_generated_kernels_whatever_the_budget(capsys):
    def wide():
        return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))

    [rounded], [exact] = (on_gpu(wide, precision=each, seeds=[0]) for each in ("bf16", "fp32"))
    assert not capsys.readouterr().err
    [plain] = short(wide, DATA, epochs=EPOCHS, engine="eager", precision="bf16")
    assert abs(rounded.losses[0] - plain.losses[0]) < abs(rounded.losses[0] - exact.losses[0]) / 10
    assert_losses(rounded.losses, plain.losses, 2e-3)


FACTOR = 1.0


class Scaled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient * FACTOR


def test_a_custom_backward_follows_a_global_that_a_procedure_changes():
    def procedure(run):
        for factor, count in ((1.0, 9), (-1.0, 3)):
            globals()["FACTOR"] = factor
            run.train(count)

    options = {"loss": lambda model, x, y: F.mse_loss(Scaled.apply(model(x)), y), "procedure": procedure}
    [plain] = short(**options, data=DATA, epochs=EPOCHS, engine="eager", optimizer="sgd")
    assert_losses(on_gpu(**options, seeds=[0], optimizer="sgd")[0].losses, plain.losses, 1e-3)


def test_a_stack_outlives_another_and_the_capture_of_a_third(replays):
    def in_stages(run, width):
        for stage in range(2 if width == 5 else 4):
            if (width, stage) == (5, 1):  # its stack and graphs end, and new ones are captured
                run.model[0].bias.requires_grad_(False)
            run.train(9)
            gc.collect()

    def make_model(width):
        return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))

    options = {"grid": {"lr": [0.01], "width": [6, 5]}, "procedure": in_stages, "seeds": [0, 1], "epochs": 12}
    plain = short(make_model, DATA, engine="eager", **options)
    for run, expected in zip(on_gpu(make_model, **options), plain, strict=True):
        assert_losses(run.losses, expected.losses, 1e-3)
    assert replays.called


class Banded(nn.Module):
    def __init__(self):
        super().__init__()
        self.pattern, self.inner = Pattern.band(6, 1), nn.Linear(4, 2)

    def forward(self, x):
        return sparse_attention(*[self.inner(x)] * 3, self.pattern).mean(1)


def test_a_stack_keeps_the_layouts_that_an_earlier_result_had_built(monkeypatch):
    built, real = [], triton_backend._prepared
    monkeypatch.setattr(
        triton_backend,
        "_prepared",
        lambda call: built.append(weakref.ref(real(call)[0].query_starts)) or real(call),
    )
    earlier = on_gpu(Banded, table(20, 6, 4), epochs=1)

    def procedure(run):
        run.train(9)
        earlier.clear()
        gc.collect()
        assert all(each() is not None for each in built)
        run.train(3)

    match_the_loop(on_gpu(Banded, table(20, 6, 4), procedure=procedure), Banded, table(20, 6, 4))


@pytest.mark.parametrize("case", ["schedule, progress and buffers", "own optimiser"])
def test_a_stack_that_runs_out_of_memory_is_split(case, monkeypatch, capsys):
    sizes, real = [], steps.Steps._step

    def step(self, *kind):
        sizes.append(len(self.stack.weights))
        real(self, *kind)
        if sizes[-1] > 2 and sizes.count(sizes[-1]) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(steps.Steps, "_step", step)
    match_the_loop(on_gpu(**CASES[case], seeds=range(5)), **CASES[case])
    assert {5, 3, 2, 1} == set(sizes) and not capsys.readouterr().err


def test_one_run_that_runs_out_of_memory_is_told_so(monkeypatch):
    monkeypatch.setattr(
        steps.Steps, "_step", mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))
    )
    with pytest.raises(InputError, match="too little memory for the step of one run"):
        on_gpu()


def test_a_stack_of_long_encoders_is_sized_by_what_vmap_keeps(monkeypatch):
    """Its attention weights take 8 MB a run, which PyTorch's own attention never stores."""
    sizes, real = [], steps.Steps.take
    monkeypatch.setattr(steps.Steps, "take", lambda *given: sizes.append(len(given[1])) or real(*given))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (110 << 20, 1 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)

    def loss(model, x, y):
        return F.mse_loss(F.scaled_dot_product_attention(*[model(x)[:, None]] * 3)[:, 0, 0, :2], y)

    assert len(on_gpu(lambda: nn.Linear(4, 8), table(8, 512, 4), loss, seeds=range(6), epochs=1)) == 6
    assert max(sizes) == 2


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
    torch.cuda.empty_cache()  # which frees nothing while the allocator believes in a capture
    before = torch.cuda.memory_reserved()
    torch.empty(1 << 26, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


def test_a_replay_that_has_frozen_its_step_is_caught(replays, monkeypatch, capsys):
    def current(self, table):
        if not torch.cuda.is_current_stream_capturing():
            return table.index_select(0, self.cursor)[0]
        return table[1].clone()

    monkeypatch.setattr(window.Window, "current", current)
    match_the_loop(on_gpu(loss=annealed), loss=annealed)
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


def test_tf32_for_all_backends_is_off_in_training_and_still_rules_afterwards():
    settings = torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul

    def loss(model, x, y):
        assert [each.fp32_precision for each in settings] == ["ieee"] * 3
        return mse(model, x, y)

    torch.backends.cuda.matmul.fp32_precision, torch.backends.fp32_precision = "none", "tf32"
    try:
        on_gpu(loss=loss, epochs=1)
        assert [each.fp32_precision for each in settings] == ["tf32"] * 3
        torch.backends.fp32_precision = "ieee"
        assert [each.fp32_precision for each in settings] == ["ieee"] * 3
    finally:
        torch.backends.fp32_precision, torch.backends.cudnn.allow_tf32 = "none", True


def test_cached_blocks_count_as_free_memory(monkeypatch):
    """As after a first arm, which leaves the driver next to nothing."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100, 1 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1 << 30)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 1 << 20)
    assert len(on_gpu(epochs=1)) == 2
