"""Small models and losses in the varied ways that people write them."""

import math
from collections import namedtuple

import torch
import torch.nn.functional as F
from torch import nn

from tests.training.plain import mse

Case = namedtuple("Case", "make_model data loss engine draws", defaults=["native", False])

_generator = torch.Generator().manual_seed(0)
X = torch.randn(44, 8, generator=_generator)
Y = torch.stack([X[:, 0] * X[:, 1], X[:, 2].sin()], 1)
LABELS = X[:, :3].argmax(1)
SERIES = torch.randn(44, 6, 4, generator=_generator)
TOKENS = torch.randint(11, (44, 7), generator=_generator)
REGRESSION, CLASSES, SEQUENCES, TEXT = (X, Y), (X, LABELS), (SERIES, Y), (TOKENS,)


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def next_token(model, tokens):
    logits = model(tokens[:, :-1])
    return F.cross_entropy(logits.view(-1, logits.size(-1)), tokens[:, 1:].reshape(-1))


def mlp(*middle, outputs=2):
    return nn.Sequential(nn.Linear(8, 12), *middle, nn.Linear(12, outputs))


class Net(nn.Module):
    """Layers and parameters by name, with any function as the forward pass."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(12))

    def forward(self, x):
        return x + torch.sin(self.alpha * x) ** 2 / self.alpha


class HandNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(12))

    def forward(self, x):
        normal = x.float() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return normal.type_as(x) * self.gain


class RunningCentre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(12))

    def forward(self, x):
        with torch.no_grad():
            self.centre.mul_(0.9).add_(x.mean(0), alpha=0.1)
        return x - self.centre


class TinyGpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(11, 8), nn.Embedding(16, 8)
        self.norm, self.qkv, self.mix = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.tokens.weight
        self.register_buffer("past", torch.tril(torch.ones(16, 16)).view(1, 1, 16, 16))

    def forward(self, tokens):
        b, t = tokens.size()
        x = self.tokens(tokens) + self.positions(torch.arange(t, device=tokens.device))
        q, k, v = (part.view(b, t, 2, 4).transpose(1, 2) for part in self.qkv(self.norm(x)).split(8, dim=2))
        scores = (q @ k.transpose(-2, -1) / math.sqrt(4)).masked_fill(self.past[..., :t, :t] == 0, -math.inf)
        return self.head(x + self.mix((scores.softmax(-1) @ v).transpose(1, 2).contiguous().view(b, t, 8)))


def rotary_attention(net, tokens):
    x = net.embed(tokens)
    angles = torch.outer(torch.arange(x.shape[1]).float(), 0.1 ** torch.arange(4.0)).repeat(1, 2)

    def rotate(z):
        return z * angles.cos() + torch.cat((-z[..., 4:], z[..., :4]), dim=-1) * angles.sin()

    q, k, v = net.qkv(x).chunk(3, dim=-1)
    return net.head(F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True))


def encoder(norm_first, dropout=0.0):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, "gelu", batch_first=True, norm_first=norm_first)
    stack = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(net, x):
        return net.head(net.stack(torch.cat([net.start.expand(len(x), -1, -1), net.embed(x)], 1))[:, 0])

    start = nn.Parameter(torch.zeros(1, 1, 8))
    return Net(forward, embed=nn.Linear(4, 8), stack=stack, start=start, head=nn.Linear(8, 2))


def causal_decoder():
    def forward(net, tokens):
        x, mask = net.embed(tokens), nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return net.head(net.layer(x, x.mean(1, keepdim=True).detach(), tgt_mask=mask, tgt_is_causal=True))

    layer = nn.TransformerDecoderLayer(8, 2, 16, 0.0, batch_first=True)
    return Net(forward, embed=nn.Embedding(11, 8), layer=layer, head=nn.Linear(8, 11))


def recurrent(layer, summary, width=9):
    return Net(lambda net, x: net.head(summary(net.layer(x))), layer=layer, head=nn.Linear(width, 2))


def hand_rnn(net, x):
    state = x.new_zeros(x.size(0), 9)
    for t in range(x.size(1)):
        state = torch.tanh(x[:, t] @ net.inward + state.mm(net.around))
    return state[:, :2]


def experts(net, x):
    outputs = torch.stack([expert(x) for expert in net.experts], dim=1)
    return (net.gate(x).softmax(-1).unsqueeze(-1) * outputs).sum(1)


def frozen_first_layer():
    model = mlp(nn.Tanh())
    model[0].requires_grad_(False)
    return model


def focal(model, x, y):
    surprise = F.cross_entropy(model(x), y, reduction="none")
    return ((1 - torch.exp(-surprise)) ** 2 * surprise).mean()


def contrastive(model, x, _):
    first, second = F.normalize(model(x), dim=1), F.normalize(model(x.flip(1)), dim=1)
    return F.cross_entropy(first @ second.T / 0.5, torch.arange(len(x)))


def gaussian(model, x, y):
    mean, log_variance = model(x).unbind(-1)
    return 0.5 * torch.mean(log_variance + (y[:, 0] - mean) ** 2 / log_variance.exp())


def pinball(model, x, y):
    error = y - model(x)
    return torch.max(0.9 * error, -0.1 * error).mean()


def penalised(model, x, y):
    loss = mse(model, x, y)
    loss += 1e-3 * sum(p.abs().sum() for name, p in model.named_parameters() if "weight" in name)
    weight = model[0].weight
    return loss + 0.01 * (weight.T @ weight - torch.eye(8)).norm()


def mixup(model, x, y):
    share, order = torch.rand(()), torch.randperm(len(x))
    targets = F.one_hot(y, 3).float()
    return F.cross_entropy(
        model(share * x + (1 - share) * x[order]), share * targets + (1 - share) * targets[order]
    )


def variational(model, x, _):
    mean, log_variance = model["encode"](x).chunk(2, dim=1)
    code = mean + torch.randn_like(mean) * (0.5 * log_variance).exp()
    return F.mse_loss(model["decode"](code), x) - 0.1 * torch.mean(
        1 + log_variance - mean**2 - log_variance.exp()
    )


def weights(*shape):
    return nn.Parameter(0.3 * torch.randn(shape))


CORPUS = {
    "in-place relu": Case(lambda: mlp(nn.ReLU(inplace=True)), REGRESSION, mse),
    "a loss module": Case(lambda: mlp(nn.SiLU()), REGRESSION, lambda m, x, y: nn.SmoothL1Loss()(m(x), y)),
    "layer norm and gelu": Case(lambda: mlp(nn.LayerNorm(12), nn.GELU(), outputs=3), CLASSES, cross_entropy),
    "rms norm and prelu": Case(lambda: mlp(nn.RMSNorm(12), nn.PReLU()), REGRESSION, mse),
    "batch norm": Case(lambda: mlp(nn.BatchNorm1d(12), nn.ELU()), REGRESSION, mse),
    "a learned activation": Case(lambda: mlp(Snake()), REGRESSION, mse),
    "a norm by hand": Case(lambda: mlp(HandNorm(), nn.Mish()), REGRESSION, mse),
    "a running buffer": Case(lambda: mlp(RunningCentre(), nn.Tanh()), REGRESSION, mse),
    "frozen weights": Case(frozen_first_layer, REGRESSION, mse),
    "an unused layer": Case(lambda: Net(lambda n, x: n.used(x), used=mlp(), spare=mlp()), REGRESSION, mse),
    "bare parameters": Case(
        lambda: Net(lambda n, x: (x @ n.a).clamp(min=0) @ n.b, a=weights(8, 5), b=weights(5, 2)),
        REGRESSION,
        mse,
    ),
    "swiglu with a residual": Case(
        lambda: Net(
            lambda n, x: n.out(x + F.silu(n.a(x)) * n.b(x)), a=nn.Linear(8, 8), b=nn.Linear(8, 8), out=mlp()
        ),
        REGRESSION,
        mse,
    ),
    "a tied autoencoder": Case(
        lambda: nn.Linear(8, 3), (X,), lambda m, x: ((F.linear(m(x).tanh(), m.weight.t()) - x) ** 2).mean()
    ),
    "straight-through signs": Case(
        lambda: Net(lambda n, x: F.linear(x, n.w + (n.w.sign() - n.w).detach()), w=weights(2, 8)),
        REGRESSION,
        mse,
    ),
    "a mixture of experts": Case(
        lambda: Net(experts, experts=nn.ModuleList(mlp(nn.ReLU()) for _ in range(3)), gate=nn.Linear(8, 3)),
        REGRESSION,
        mse,
    ),
    "weights, smoothing and ignored labels": Case(
        lambda: mlp(nn.ReLU(), outputs=3),
        CLASSES,
        lambda m, x, y: F.cross_entropy(
            m(x), y, torch.tensor([1.0, 2, 3]), ignore_index=1, label_smoothing=0.1
        ),
    ),
    "log-softmax and nll": Case(
        lambda: mlp(nn.ReLU(), outputs=3).append(nn.LogSoftmax(dim=1)),
        CLASSES,
        lambda m, x, y: F.nll_loss(m(x), y),
    ),
    "binary labels": Case(
        lambda: mlp(nn.LeakyReLU(), outputs=1),
        CLASSES,
        lambda m, x, y: F.binary_cross_entropy_with_logits(m(x).squeeze(1), (y == 0).float()),
    ),
    "focal loss": Case(lambda: mlp(nn.ReLU(), outputs=3), CLASSES, focal),
    "contrastive loss": Case(lambda: mlp(nn.Tanh(), outputs=5), CLASSES, contrastive),
    "gaussian likelihood": Case(lambda: mlp(nn.Softplus()), REGRESSION, gaussian),
    "pinball loss": Case(lambda: mlp(nn.ReLU()), REGRESSION, pinball),
    "penalties on the parameters": Case(lambda: mlp(nn.ReLU()), REGRESSION, penalised),
    "sample weights": Case(
        mlp, (X, Y, X[:, 0].abs()), lambda m, x, y, w: (w[:, None] * (m(x) - y).square()).sum() / w.sum()
    ),
    "gru": Case(lambda: recurrent(nn.GRU(4, 9, 2, batch_first=True), lambda r: r[1][-1]), SEQUENCES, mse),
    "bidirectional lstm": Case(
        lambda: recurrent(nn.LSTM(4, 5, batch_first=True, bidirectional=True), lambda r: r[0].max(1)[0], 10),
        SEQUENCES,
        mse,
    ),
    "time-major rnn": Case(
        lambda: recurrent(nn.RNN(4, 9), lambda r: r[0].mean(0)),
        SEQUENCES,
        lambda m, x, y: F.l1_loss(m(x.permute(1, 0, 2)), y),
    ),
    "an rnn by hand": Case(lambda: Net(hand_rnn, inward=weights(4, 9), around=weights(9, 9)), SEQUENCES, mse),
    "pre-norm encoder": Case(lambda: encoder(norm_first=True), SEQUENCES, mse),
    "post-norm encoder": Case(lambda: encoder(norm_first=False), SEQUENCES, mse),
    "decoder layer": Case(causal_decoder, TEXT, next_token),
    "gpt by hand, tied": Case(TinyGpt, TEXT, next_token),
    "rotary attention": Case(
        lambda: Net(rotary_attention, embed=nn.Embedding(11, 8), qkv=nn.Linear(8, 24), head=nn.Linear(8, 11)),
        TEXT,
        next_token,
    ),
    "dropout": Case(lambda: mlp(nn.ReLU(), nn.Dropout(0.5)), REGRESSION, mse, draws=True),
    "encoder with dropout": Case(lambda: encoder(True, 0.3), SEQUENCES, mse, draws=True),
    "mixup": Case(lambda: mlp(nn.ReLU(), outputs=3), CLASSES, mixup, draws=True),
    "masked inputs": Case(
        mlp, REGRESSION, lambda m, x, y: mse(m, x * torch.bernoulli(torch.full_like(x, 0.7)), y), draws=True
    ),
    "variational autoencoder": Case(
        lambda: nn.ModuleDict({"encode": nn.Linear(8, 6), "decode": nn.Linear(3, 8)}),
        REGRESSION,
        variational,
        draws=True,
    ),
    "convolution": Case(
        lambda: nn.Sequential(nn.Conv1d(6, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(9, 2)),
        SEQUENCES,
        mse,
    ),
    "sorting": Case(mlp, REGRESSION, lambda m, x, y: (m(x) - y).abs().sort(0).values[:3].mean()),
    "Fourier transform": Case(mlp, REGRESSION, lambda m, x, y: torch.fft.fft(m(x) - y).abs().mean()),
    "doubles": Case(mlp, REGRESSION, lambda m, x, y: (m(x) - y).double().abs().mean().float(), "vmap"),
    "rows picked by the data": Case(
        mlp, REGRESSION, lambda m, x, y: (m(x) - y)[x[:, 0] > -1].abs().mean(), "eager"
    ),
}
