"""Arithmetic, shapes, layers, losses and attention."""

import torch
import torch.nn.functional as F

from stagebench import Pattern, sparse_attention

A, ROW, CUBE = (6, 19), (19,), (6, 5, 7)
HEADS = (6, 2, 9, 5)
LABELS = torch.tensor([3, 0, 18, 7, 7, 1])
IGNORED = torch.tensor([3, -100, 18, 7, -100, 1])
CLASS_WEIGHTS = torch.linspace(0.5, 2, 19)
FLAGS = (torch.arange(6 * 19).reshape(A) % 3 == 0).float()
ALLOWED = torch.arange(81).reshape(9, 9) * 7 % 5 < 2
WITH_AN_EMPTY_ROW = ALLOWED & (torch.arange(9) != 4)[:, None]
PATTERN = Pattern.from_mask(WITH_AN_EMPTY_ROW)
sdpa = F.scaled_dot_product_attention


def in_place(x, y):
    x = x * 2
    x += y
    x[:, 3:7] = y[:, :4] * 3
    x[0] = 1.5
    x[x > 2] = 0.25
    return x.mul_(0.5).relu_()


def through_a_view(x):
    x = x * 1
    x.t()[2:5].add_(1.0).mul_(3)
    return x


def filled_by_columns(x):
    result = torch.zeros(6, 3)
    for column in range(3):
        result[:, column] = x[:, column::3].sum(1)
    return result


def rows_written_and_read(x):
    result = x.tanh()[:, :18].reshape(6, 3, 6) * 1
    result[:, 0] = x[:, :6].sin()
    result[:, 1] += result[:, 0].clone() ** 2
    result[:, 2, ::2] = result[:, 1, 1::2] + result[2, 0, 3:] + result[:, 2, :1]
    result[1:3] = x[0, :6]
    return result, result[1, 1:]


UNARY = {
    **{
        name: getattr(torch, name)
        for name in ["abs", "cos", "sin", "erf", "exp", "expm1", "sigmoid", "tanh", "relu"]
    },
    **{
        name: getattr(torch, name)
        for name in ["neg", "square", "sign", "floor", "ceil", "round", "sinh", "cosh"]
    },
    **{
        name: getattr(F, name)
        for name in ["gelu", "silu", "mish", "elu", "selu", "celu", "softplus", "softsign"]
    },
    **{name: getattr(F, name) for name in ["leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "relu6"]},
    **{name: getattr(F, name) for name in ["logsigmoid", "tanhshrink", "normalize"]},
    **{
        name: lambda x, name=name: getattr(torch, name)(x * x + 0.5)
        for name in ["log", "log1p", "log2", "log10", "sqrt", "rsqrt", "reciprocal"]
    },
    "tan": lambda x: (x.tanh()).tan(),
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus, steep": lambda x: F.softplus(x, beta=9, threshold=5),
    "threshold": lambda x: F.threshold(x, 0.2, -1.0),
    "powers": lambda x: (
        x**2 + x.pow(3) + x**4 + (x * x + 1) ** 0.5 + (x * x + 1) ** -1.3 + x**0 + x**1 + 2**x
    ),
    "scalars on the left": lambda x: (1 - x) * 3 + 2 / (x * x + 1),
    "clamp": lambda x: x.clamp(-0.5, 0.7) + x.clamp(min=0) + x.clamp_max(0.1),
    "flags": lambda x: x * ((x > 0) & ~(x > 1) | (x < -1)).float() + (x > 0) * 2,
    "masked_fill": lambda x: x.masked_fill(x > 0.3, -2.0),
    "nan_to_num": lambda x: x + torch.nan_to_num(x.detach().log(), nan=3.0),
    "integers": lambda x: x * ((x * 3).long() % 3 + (x * 5).long() // 2),
    "integers past 2^24": lambda x: x * (((x * 3).long() + 5000) ** 3 * 7919 % 11),
    "integers that wrap": lambda x: tuple(
        x * (((x * 9).long() * 123_456_789_012).to(dtype) * 77 % 5)
        for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    ),
    "integer division": lambda x: (
        x * ((n := (x * 9).long()) // -4 + n.div(3, rounding_mode="trunc") + n.fmod(4) + n % -3)
    ),
    "bits": lambda x: x * ((n := (x * 9).int()) & 6 | ~n ^ 3),
    "integer reductions": lambda x: (
        x * ((n := (x * 9).long() + 2**40).cumsum(1) % 7 + n.sum(0) % 5 + (x > 0).cumsum(0)),
        x[0] * (n.amax(0) % 9 + n.argmin(0) + n.min(0).values % 4 + n.flip(0)[1] % 3),
    ),
    "casts out of range": lambda x: tuple(
        x * ((x.detach().sign() * 1e30 / (x > -1) * (x < 1)).to(dtype) % 7)
        for dtype in (torch.int32, torch.int64)
    ),
    "empty tensors": lambda x: (
        torch.cat([x[:0].tanh(), x, x[6:] @ x.T @ x, torch.empty(0)]),
        x + x[:0].softmax(1).sum(0) + F.layer_norm(x[:0], ROW, x[0]).sum(),
        x[:, :0] @ x[:0] + x[LABELS[:0]].sum(),
    ),
    "rows written and read": rows_written_and_read,
    "detach": lambda x: x * x.detach() + (x.sign() - x).detach(),
    "sum": lambda x: (x.sum(), x.sum(0), x.sum(-1, keepdim=True)),
    "mean": lambda x: (x.mean(), x.mean(0), x.mean(dim=1)),
    "var and std": lambda x: (x.var(), x.var(0, unbiased=False), x.std(1, keepdim=True)),
    "extremes": lambda x: (x.max(), x.min(), x.amax(0), x.amin(1), x.max(1).values, x.min(dim=0)[0]),
    "tied extremes": lambda x: (x.clamp(max=0.5) * 1).amax(1),
    "argmax": lambda x: x.sum(1) * (x.argmax(1) + x.argmin(1)),
    "any and all": lambda x: x.sum(1) * ((x > 2).any(1).float() + (x > -2).all(1).float()),
    "logsumexp": lambda x: x.logsumexp(1),
    "norms": lambda x: (x.norm(), x.norm(1, dim=1), x.norm(3, dim=0), torch.linalg.norm(x, dim=1)),
    "cumsum": lambda x: (x.cumsum(1), x.cumsum(0), x.t().cumsum(-1)),
    "softmax": lambda x: (x.softmax(1), x.softmax(0), F.log_softmax(x, -1), x.log_softmax(0)),
    "slices": lambda x: (x[:, 2:9], x[1], x[:, ::3], x[..., -1], x[None, 2:, None]),
    "overlapping slices": lambda x: x[:, 1:] - x[:, :-1],
    "chunks": lambda x: x[:, :18].chunk(3, 1)[0] * x[:, :18].split(6, dim=1)[2],
    "glu": lambda x: F.glu(x[:, :18]),
    "transposed": lambda x: (x.t().reshape(6, 19) * x, x.T.contiguous().view(-1)),
    "expand and repeat": lambda x: (x[:, :1].expand(6, 4), x.repeat(2, 3), x.repeat_interleave(2, 1)),
    "flip and roll": lambda x: (x.flip(0), x.roll(2, 1), x.roll(1, 0)),
    "pad": lambda x: F.pad(x, (2, -1, 0, 1), value=0.5),
    "triangles": lambda x: (x.tril(), x.triu(2), x[:, :6].diagonal(), x[:, 0].diag()),
    "tensor indices": lambda x: (
        x[torch.arange(6), LABELS],
        x[:, LABELS],
        x[[0, -1, 0]],
        x[:, CLASS_WEIGHTS > 1],
    ),
    "gather": lambda x: (x.gather(1, LABELS[:, None]), x.index_select(1, LABELS)),
    "one_hot": lambda x: x * F.one_hot(x.argmax(1), 19),
    "scatter": lambda x: (
        x.scatter(1, LABELS[:, None], 2) * torch.full(A, 0.1).scatter_(1, x.argmax(1, True), 0.9)
    ),
    "a sum from a leaf": lambda x: torch.tensor(0.0, requires_grad=True) + torch.sum(input=x),
    "write through a view": through_a_view,
    "filled by columns": filled_by_columns,
    "cross_entropy": lambda x: F.cross_entropy(x, LABELS),
    "cross_entropy, all options": lambda x: F.cross_entropy(x, IGNORED, CLASS_WEIGHTS, label_smoothing=0.1),
    "cross_entropy, each": lambda x: F.cross_entropy(x, IGNORED, reduction="none"),
    "nll": lambda x: F.nll_loss(x.log_softmax(1), LABELS, CLASS_WEIGHTS, reduction="sum"),
    "bce with logits": lambda x: F.binary_cross_entropy_with_logits(x, FLAGS, pos_weight=CLASS_WEIGHTS),
    "bce with logits at zero": lambda x: F.binary_cross_entropy_with_logits(x - x.detach(), FLAGS),
    "softplus at zero": lambda x: F.softplus(x - x.detach()) + F.logsigmoid(x - x.detach()),
    "kinks at zero": lambda x: tuple(
        f(x - x.detach()) for f in (F.relu, F.elu, F.leaky_relu, torch.abs, F.mish)
    ),
    "bce": lambda x: F.binary_cross_entropy(x.sigmoid(), FLAGS, CLASS_WEIGHTS),
    "layer_norm, bare": lambda x: F.layer_norm(x, ROW),
    "batch_norm, bare": lambda x: F.batch_norm(x, None, None, training=True),
}

BINARY = {
    "arithmetic": lambda x, y: (x + y, x - y, x * y, x / (y * y + 1), torch.add(x, y, alpha=3)),
    "pow": lambda x, y: (x * x + 0.5) ** y.tanh(),
    "maximum and minimum": lambda x, y: (torch.maximum(x, y), torch.min(x, y), torch.maximum(x, x)),
    "where": lambda x, y: (torch.where(x > y, x, y * 2), torch.where(x > 0, x, 0.0)),
    "clamp at its bounds": lambda x, y: (
        (a := x - x.detach() + x.detach().round()).clamp(-1, 1) + a.clamp_min(0) + a.clamp(max=0),
        a.clamp(b := y - y.detach() + y.detach().round()) + a.clamp_max(b) + a.clamp(b, b.flip(1)),
    ),
    "clamp by tensors": lambda x, y: (x.clamp(y, y.flip(1)), x.clamp(y, y.detach())),
    "lerp and addcmul": lambda x, y: (torch.lerp(x, y, 0.3), torch.addcmul(x, x, y, value=2)),
    "cat and stack": lambda x, y: (torch.cat([x, y, x], 1), torch.cat([x, y]), torch.stack([x, y], -1)),
    "in place": in_place,
    "cosine": F.cosine_similarity,
    "a distribution": lambda x, y: torch.distributions.Normal(x, y[0].exp(), validate_args=False).log_prob(y),
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "celu with a negative alpha": lambda x, y: F.celu(x, -2.0) * y,
    "weighted l1": lambda x, y: F.l1_loss(x, y, weight=y * y),
    "NaN to infinity": lambda x, y: (x.sqrt().detach().nan_to_num(-torch.inf) > -torch.inf) * x * y,
    "huber": lambda x, y: (F.huber_loss(x, y, delta=0.7), F.smooth_l1_loss(x, y, beta=0.4)),
    "kl_div": lambda x, y: F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"),
    "kl_div of logs": lambda x, y: F.kl_div(
        x.log_softmax(1), y.log_softmax(1), reduction="sum", log_target=True
    ),
    "soft targets": lambda x, y: F.cross_entropy(x, y.softmax(1), CLASS_WEIGHTS, label_smoothing=0.2),
    "products of the batch": lambda x, y: (x @ y.T, x.T @ y),
}

TABLE = {
    **{name: (function, [A]) for name, function in UNARY.items()},
    **{name: (function, [A, A]) for name, function in BINARY.items()},
    "broadcasts": (lambda x, row, column, one: x * row + column / (one * one + 1), [A, ROW, (6, 1), ()]),
    "broadcasts in three axes": (lambda x, y, z: x * y + z, [CUBE, (5, 1), (6, 1, 7)]),
    "sums in three axes": (lambda x: (x.sum((0, 2)), x.mean(1), x.permute(2, 0, 1).sum((0, 1))), [CUBE]),
    "prelu": (F.prelu, [CUBE, (5,)]),
    "linear": (F.linear, [A, (37, 19), (37,)]),
    "linear to one": (F.linear, [CUBE, (1, 7), (1,)]),
    "linear to one, deep": (
        lambda x, w, b: (x[:, :1] + F.linear(x, w, b)).relu(),
        [(6, 301), (1, 301), (1,)],
    ),
    "linear from one": (F.linear, [(6, 5, 1), (33, 1), (33,)]),
    "linear, deep": (lambda x, w: F.linear(x, w).relu(), [(6, 700), (21, 700)]),
    "linear on a transposed batch": (lambda x, w: F.linear(x.transpose(0, 1), w), [CUBE, (3, 7)]),
    "epilogues": (lambda x, w, v: x + F.linear(F.linear(x, w).relu(), v), [A, (70, 19), (19, 70)]),
    "tied weights": (lambda x, w: F.linear(F.linear(x, w).tanh(), w.t()), [A, (11, 19)]),
    "matmul": (lambda x, y, v: (x @ y, x @ v, v @ y, x.mT @ x), [CUBE, (6, 7, 3), (7,)]),
    "matmul, broadcast": (torch.matmul, [HEADS, (2, 5, 4)]),
    "addmm and outer": (
        lambda x, w, b: (torch.addmm(b, x, w, alpha=2), torch.outer(b, b)),
        [A, (19, 4), (4,)],
    ),
    "einsum": (lambda q, k: torch.einsum("bhqd,bhkd->bhqk", q, k), [HEADS, HEADS]),
    "einsum of three": (lambda x, w, y: torch.einsum("...i,oij,...j->...o", x, w, y), [A, (3, 19, 19), A]),
    "embedding": (lambda x, table: F.embedding(x.argmax(2), table, padding_idx=2), [CUBE, (7, 21)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (67,), w, b), [(6, 7, 67), (67,), (67,)]),
    "layer_norm over two axes": (lambda x, w: F.layer_norm(x, (5, 7), w), [CUBE, (5, 7)]),
    "rms_norm": (lambda x, w: F.rms_norm(x, ROW, w), [A, ROW]),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [(6, 4, 7), (4,), (4,)]),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), [CUBE, (5,), (5,)]),
    "cross_entropy by position": (lambda x: F.cross_entropy(x, torch.arange(42).reshape(6, 7) % 5), [CUBE]),
    "attention": (sdpa, [HEADS, (6, 2, 13, 5), (6, 2, 13, 18)]),
    "attention, long": (sdpa, [(2, 1, 150, 8)] * 3),
    "attention, causal": (lambda q, k, v: sdpa(q, k, v, is_causal=True, scale=0.3), [(2, 2, 70, 6)] * 3),
    "attention, causal, more keys": (lambda q, k: sdpa(q, k, k, is_causal=True), [HEADS, (6, 2, 40, 5)]),
    "attention, masked": (lambda q, k, v: sdpa(q, k, v, WITH_AN_EMPTY_ROW), [HEADS] * 3),
    "attention, learned mask": (sdpa, [HEADS, HEADS, HEADS, (2, 9, 9)]),
    "attention, learned mask with an empty row": (
        lambda q, bias: sdpa(q, q, q, bias.masked_fill(~WITH_AN_EMPTY_ROW, -torch.inf)),
        [HEADS, (9, 9)],
    ),
    "attention, mask from the batch": (lambda q, k: sdpa(q, k, k, q[:, :1, None, :, 0] < 1.5), [HEADS] * 2),
    "attention without heads": (lambda x: sdpa(x, x, x), [CUBE]),
    "sparse attention": (lambda q, k, v: sparse_attention(q, k, v, PATTERN), [HEADS] * 3),
    "sparse attention, tiles": (
        lambda q, k, v: sparse_attention(q, k, v, Pattern.band(33, 24), 0.5),
        [(6, 2, 33, 5)] * 3,
    ),
    "sparse attention, grouped": (
        lambda q, k, bias: sparse_attention(q, k[:, :1], k[:, 1:], PATTERN, bias, enable_gqa=True),
        [HEADS, HEADS, (2, PATTERN.pair_count)],
    ),
    "sparse attention, biased": (
        lambda x, bias: sparse_attention(x, x * 2, x, PATTERN, bias, 0.4),
        [HEADS, (2, PATTERN.pairs.shape[1])],
    ),
}
