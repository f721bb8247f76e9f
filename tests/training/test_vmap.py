"""What the vmap engine can stack, and how it forms its stacks. With a GPU, it runs there too."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Pattern
from stagebench.models import TransformerTiny
from stagebench.training.engines.vmap.engine import Vmap
from stagebench_kernels import resources
from stagebench_kernels.errors import InputError
from tests.training.plain import assert_losses, loop, mlp, mse, short, table


class Sequence(nn.Module):
    """Applies `call(layer, x)` to [batch, 6, 4]."""

    def __init__(self, layer, call=lambda layer, x: layer(x)[0]):
        super().__init__()
        self.layer, self.call = layer, call
        self.head = nn.Linear(call(layer, torch.ones(2, 6, 4))[0].numel(), 2)

    def forward(self, x):
        return self.head(self.call(self.layer, x).flatten(1))


def convolutional():
    layers = nn.Conv2d(1, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(nn.Unflatten(1, (1, 6)), *layers, nn.Flatten(), nn.Linear(18, 2))


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Flatten(), nn.Linear(24, 2))
    model[2].weight = model[0].weight
    return model


def encoder(dropout=0.0, **options):
    return nn.TransformerEncoderLayer(4, 2, 8, dropout, batch_first=True, **options)


def causally(layer, x):
    return layer(x, nn.Transformer.generate_square_subsequent_mask(6, x.device), is_causal=True)


def sparse(pairs=None, labelled=False):
    """Each seed draws its own pattern."""
    mask = torch.rand(6, 6) < 0.5 if pairs is None else torch.randperm(36).view(6, 6) < pairs
    labels = torch.randperm(pairs) % 3 if labelled else None
    return TransformerTiny(
        4, 2, 6, 8, feedforward=8, layers=1, pattern=Pattern.from_mask(mask), labels=labels
    )


MODELS = {
    "deep gru": lambda: Sequence(nn.GRU(4, 3, 2, batch_first=True, bidirectional=True)),
    "projected lstm": lambda: Sequence(nn.LSTM(4, 5, batch_first=True, proj_size=2, bias=False)),
    "rnn, time first": lambda: Sequence(nn.RNN(4, 3), lambda rnn, x: rnn(x.transpose(0, 1))[1][0]),
    "cell": lambda: Sequence(nn.LSTMCell(4, 3), lambda cell, x: cell(x[:, 1], cell(x[:, 0]))[1]),
    "encoder": lambda: Sequence(encoder(), lambda layer, x: layer(x)),
    "causal pre-norm encoder": lambda: Sequence(encoder(norm_first=True), causally),
    "padded attention": lambda: Sequence(
        nn.MultiheadAttention(4, 2, batch_first=True),
        lambda layer, x: layer(x, x, x, key_padding_mask=x[..., 0] > 1.2)[0],
    ),
    "embedding": lambda: Sequence(nn.Embedding(2, 3), lambda layer, x: layer((x > 0).long())),
    "convolution": convolutional,
    "tied weights": tied,
    "patterns of one size": lambda: sparse(14),
    "patterns of any size": sparse,
    "patterns with a bias": lambda: sparse(14, labelled=True),
}


@pytest.fixture
def stacks(monkeypatch):
    """The number of runs in each stack that was served, the audit's aside."""
    sizes, serve = [], Vmap._serve_audited

    def counted(engine, requests):
        sizes.extend([len(requests)])
        return serve(engine, requests)

    monkeypatch.setattr(Vmap, "_serve_audited", counted)
    return sizes


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", MODELS)
def test_one_stack_matches_a_loop_for_each_run(name, device, stacks):
    data = table(20, 6, 4)
    for run in short(MODELS[name], data, seeds=range(3), engine="vmap", device=device):
        model, losses = loop(MODELS[name], data, seed=run.seed)
        assert_losses(run.losses, losses, 1e-3)
        torch.testing.assert_close(run.model.cpu()(data[0]), model(data[0]), rtol=1e-3, atol=1e-3)
    assert stacks == [3] or name == "patterns of any size"


def mapped_from_a_file(folder):
    np.save(folder / "scales.npy", np.full(4, 2, np.float32))
    return torch.from_numpy(np.load(folder / "scales.npy", mmap_mode="r"))


READ_ONLY = {
    "expanded": lambda folder: torch.tensor(2.0).expand(4),
    "from inference mode": torch.inference_mode()(lambda folder: torch.full((4,), 2.0)),
    "mapped": mapped_from_a_file,
}


def with_buffer(buffer):
    model = mlp()
    model.register_buffer("shift", buffer)
    return model


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("name", READ_ONLY)
def test_a_buffer_that_cannot_be_written_to_is_left_alone(name, tmp_path):
    buffer = READ_ONLY[name](tmp_path)
    options = {"make_model": lambda: with_buffer(buffer), "loss": lambda m, x, y: mse(m, x + m.shift, y)}
    assert_losses(short(**options, engine="vmap")[0].losses, short(**options, engine="eager")[0].losses)


def test_a_sparse_buffer_is_refused_with_a_message():
    def loss(model, x, y):
        return mse(model, (model.shift @ x.T).T, y)

    with pytest.raises(InputError, match="cannot be batched"):
        short(lambda: with_buffer(torch.eye(4).to_sparse()), loss=loss, engine="vmap")


def test_double_precision_stays_double(device):
    data = tuple(column.double() for column in table())
    [run] = short(lambda: mlp().double(), data, engine="vmap", device=device)
    assert_losses(run.losses, loop(lambda: mlp().double(), data)[1], 1e-10)


DRAWS = {  # a draw, its mean and its standard deviation
    "rand_like": (torch.rand_like, 0.5, 12**-0.5),
    "randn_like": (
        lambda x: torch.randn_like(x, device=x.device, memory_format=torch.contiguous_format),
        0,
        1,
    ),
    "randn": (lambda x: torch.randn(x.shape, device=x.device), 0, 1),
    "bernoulli": (lambda x: torch.bernoulli(x / 5), 0.2, 0.4),
    "in place": (lambda x: torch.empty_like(x).exponential_(2), 0.5, 0.5),
    "dropout": (lambda x: F.dropout(x, 0.2), 1, 0.5),
    "randperm": (lambda x: x * torch.randperm(3, device=x.device)[0], 1, (2 / 3) ** 0.5),
    "gamma": (lambda x: torch.distributions.Gamma(4 * x, 2).sample(), 2, 1),
    "attention": (lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.2), 1, 0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_each_runs_own_and_rightly_distributed(name, device):
    draw, mean, deviation = DRAWS[name]

    def drawn(seeds):
        options = {"seeds": seeds, "epochs": 20, "engine": "vmap", "device": device}
        runs = short(mlp, (torch.ones(1, 1),), lambda m, x: draw(x).sum() + 0 * m[0].bias.sum(), **options)
        return torch.tensor([run.losses for run in runs])

    values = drawn(range(20))
    assert values.mean().item() == pytest.approx(mean, abs=4 * deviation / 20)
    for across in (0, 1):
        assert values.var(across).mean().sqrt().item() == pytest.approx(deviation, rel=0.25)
    assert torch.equal(drawn([7])[0], values[7])


def dropping(layer, call=lambda layer, x: layer(x)):
    return lambda: Sequence(layer(), call)


RANDOM_MODELS = {
    "dropout": dropping(lambda: nn.Dropout(0.3), lambda layer, x: layer(x.mT)),
    "channels": dropping(lambda: nn.Dropout1d(0.3)),
    "encoder": dropping(lambda: encoder(0.2)),
    "gru": dropping(lambda: nn.GRU(4, 3, 2, batch_first=True, dropout=0.3), lambda layer, x: layer(x)[0]),
    "learned gamma": dropping(
        lambda: nn.Linear(4, 4), lambda layer, x: torch.distributions.Gamma(layer(x).exp(), 1).rsample()
    ),
    "gumbel": dropping(lambda: nn.Linear(4, 4), lambda layer, x: F.gumbel_softmax(layer(x))),
}


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_on_the_cpu_a_run_meets_the_loops_own_draws(name):
    data = table(20, 6, 4)
    for run in short(RANDOM_MODELS[name], data, seeds=range(3), engine="vmap"):
        model, losses = loop(RANDOM_MODELS[name], data, seed=run.seed)
        assert_losses(run.losses, losses, 1e-3)
        torch.testing.assert_close(run.model.head.weight, model.head.weight, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("engine", ["vmap", "native"])
@pytest.mark.parametrize(
    "product",
    [
        lambda bias, h: torch.addbmm(bias, h[None], torch.eye(2)[None], beta=0),
        lambda bias, h: bias.baddbmm(h[None], torch.eye(2)[None], beta=0),
        lambda bias, h: torch.addmv(bias, h.T, h[:, 0], beta=0),
        lambda bias, h: bias.addr(h[:, 0], h[0], beta=0),
    ],
)
def test_weight_decay_reaches_an_input_that_a_beta_of_zero_leaves_out(product, engine):
    def make_model():
        return nn.ModuleList([mlp(), nn.Linear(1, 2)])

    def loss(model, x, y):
        return product(model[1].bias, model[0](x)).square().mean()

    def decaying(model, lr=0.01):
        return torch.optim.AdamW(model.parameters(), lr, weight_decay=1)

    for run in short(make_model, loss=loss, optimizer=decaying, seeds=range(2), engine=engine):
        model, _ = loop(make_model, loss=loss, optimizer=decaying, seed=run.seed)
        torch.testing.assert_close(run.model[1].bias, model[1].bias)


def spectral(model, x, y):
    return (F.dropout(model(x), 0.2) - y).double().abs().mean().float()


def test_a_product_of_integers_truncates_its_factors():
    def loss(model, x, y):
        signs = (x > 0).long()
        return mse(model, x, y) + torch.addmm(signs, signs, signs.T @ signs, beta=1.5, alpha=2.5).sum()

    assert_losses(short(loss=loss, engine="vmap")[0].losses, loop(mlp, table(), loss)[1])


def test_compiled_takes_vmap_only_where_a_stack_pays(capsys):
    many, [alone] = short(loss=spectral, seeds=range(16)), short(loss=spectral, seeds=[3])
    assert {run.engine for run in many} == {"vmap"} and alone.engine == "eager"
    assert_losses(alone.losses, many[3].losses)
    assert "not vmap: a stack of these runs would be no faster" in capsys.readouterr().err.splitlines()[1]


def test_runs_that_cannot_share_a_stack_go_to_eager_with_one_line(capsys):
    def make_model(width):
        return nn.Sequential(nn.Linear(4, width), nn.Linear(width, 2))

    assert {run.engine for run in short(make_model, loss=spectral, grid={"width": range(1, 17)})} == {"eager"}
    [line] = capsys.readouterr().err.splitlines()
    assert "training on eager: not native" in line and "no faster" in line


def test_a_step_that_is_mostly_arithmetic_is_not_stacked():
    def make_model():
        return nn.Sequential(nn.Linear(4, 2048), nn.Tanh(), nn.Linear(2048, 2))

    runs = short(make_model, table(256), spectral, batch_size=256, seeds=range(16))
    assert {run.engine for run in runs} == {"eager"}


def test_rates_share_a_stack_and_shapes_do_not(stacks):
    def make_model(width):
        return nn.Sequential(nn.Linear(4, width), nn.Linear(width, 2))

    grid = {"lr": [0.1, 0.01], "clip": [None, 1], "width": [3, 5]}
    short(make_model, grid=grid, seeds=[0, 1], engine="vmap")
    assert stacks == [8, 8]


def test_stacks_are_cut_to_the_memory_budget(stacks, monkeypatch):
    options = {"data": table(1000), "batch_size": 1000, "seeds": range(7), "engine": "vmap"}
    together = short(**options)
    one_run = 2 * together[0].cost.activation_bytes
    monkeypatch.setattr(resources, "available_memory", lambda: 7 * one_run)
    apart = short(**options)
    assert stacks == [7, 3, 3, 1]
    assert_losses([run.losses for run in apart], [run.losses for run in together], 1e-5)


def test_a_diverged_run_does_not_end_a_stack_that_checks_its_probabilities(device):
    def loss(model, x, y):
        return F.binary_cross_entropy((model(x) * model(x).sum()).sigmoid(), (y > 0).float()) + mse(
            model, x, y
        )

    calm, wild = short(loss=loss, grid={"lr": [0.01, 1e38]}, engine="vmap", device=device)
    assert wild.diverged
    assert_losses(calm.losses, loop(loss=loss)[1])


def test_runs_share_a_stack_after_one_of_them_has_taken_a_first_step_alone(stacks):
    warned = set()
    runs = short(loss=lambda *given: warned.add("old") or mse(*given), seeds=range(4), engine="vmap")
    assert stacks == [3, 4]
    for run in runs:
        assert_losses(run.losses, loop(seed=run.seed)[1])


def test_runs_share_a_stack_although_the_first_fills_a_cache(stacks):
    ramp = functools.cache(lambda size: torch.arange(size) / size)
    short(loss=lambda model, x, y: mse(model, x + ramp(4), y), seeds=range(4), engine="vmap")
    assert stacks == [4]


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, strength):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.strength = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.strength, None


def test_runs_that_differ_only_in_their_backward_pass_do_not_share_a_stack(stacks):
    def loss(model, x, y, strength):
        return F.mse_loss(model[1:](Reversed.apply(model[0](x), strength)), y)

    options = {
        "loss": loss,
        "grid": {"lr": 0.1, "strength": [-1.0, 0.5]},
        "seeds": [0, 1],
        "optimizer": "sgd",
    }
    for run, plain in zip(short(**options, engine="vmap"), short(**options, engine="eager"), strict=True):
        assert_losses(run.losses, plain.losses)
    assert stacks == [2, 2]


def test_a_stack_is_not_led_by_a_run_that_keeps_its_weight_outside_its_module():
    def make_model(kept):
        model = mlp()
        model.scale = (lambda bias=model[2].bias: bias) if kept else lambda: model[2].bias
        return model

    def procedure(run, kept):
        run.train(3)
        if kept:
            run.train()

    options = {"loss": lambda m, x, y: mse(m, x, y + m.scale()), "grid": {"lr": 0.1, "kept": [False, True]}}
    with pytest.raises(InputError, match="a reference kept outside its module"):
        short(make_model, **options, procedure=procedure, seeds=[0, 1], engine="vmap")
