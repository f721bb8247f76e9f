"""Random programs of supported calls, which meet fusion, views and slicing in ways that no table lists."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.native.harness import assert_matches_autograd, weighed


def overwritten(x, y, _):
    result = x * 1
    result[:, :, ::2] = y[:, :, ::2].sin()
    return result.add_(y)


def attention(x, y, _):
    return F.scaled_dot_product_attention(x, y, x, is_causal=True)


def rotated(x, y, _):
    half = x.shape[-1] // 2
    (a, b), angle = x[..., : 2 * half].chunk(2, -1), y[0, :, :half]
    return torch.cat(
        [a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos(), x[..., 2 * half :]], -1
    )


def normalised_parts(x, y, net):
    """Rows along two axes that strides cannot merge, as the heads in a packed projection are."""
    first, second = torch.stack([x, y], 1).unbind(1)
    gain = net["second"].bias + 1
    return F.rms_norm(first, gain.shape, gain, eps=0.1) + F.layer_norm(second, gain.shape, eps=0.1)


def surprise(x, y, _):
    labels = torch.arange(x.shape[0] * x.shape[1]) % x.shape[2]
    return y * F.cross_entropy(x.flatten(0, 1), labels, reduction="none").reshape(*x.shape[:2], 1).tanh()


# Each maps two [batch, size, size] values and the model to a third, and keeps magnitudes near 1.
STEPS = {
    "add": lambda x, y, _: (x + y) * 0.7,
    "residual": lambda x, y, net: net["first"](x) + y,
    "residual, rectified": lambda x, y, net: (y + net["second"](x)).relu(),
    "linear": lambda x, _, net: net["first"](x),
    "tied": lambda x, _, net: x @ net["first"].weight,
    "gate": lambda x, y, _: x * y.sigmoid(),
    "divide": lambda x, y, _: x / (1 + y * y),
    "relu": lambda x, *_: x.relu(),
    "gelu": lambda x, *_: F.gelu(x),
    "tanh": lambda x, *_: x.tanh(),
    "detach": lambda x, y, _: x + y.detach().cos(),
    "transpose": lambda x, *_: x.transpose(1, 2),
    "scramble": lambda x, *_: x.permute(1, 0, 2).reshape(x.shape),
    "batch last in memory": lambda x, *_: x.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "bias": lambda x, _, net: x + net["first"].bias,
    "bias by row": lambda x, _, net: x * net["second"].bias[:, None],
    "weight as a value": lambda x, _, net: x - net["second"].weight,
    "centre on the batch": lambda x, y, _: x - y.mean(0),
    "centre on rows": lambda x, y, _: x - y.mean(1, keepdim=True),
    "centre on all": lambda x, y, _: x - y.mean(),
    "first sample": lambda x, y, _: x + y[0],
    "first column": lambda x, *_: x[..., :1].expand(x.shape),
    "roll the batch": lambda x, *_: x.roll(1, 0),
    "swap halves": lambda x, y, _: torch.cat([x[..., 1:], y[..., :1]], -1),
    "swap halves of the batch": lambda x, y, _: torch.cat([x[2:], y[:2]]),
    "softmax": lambda x, *_: x.softmax(-1) * 2,
    "softmax over the batch": lambda x, *_: x.log_softmax(0),
    "normalise": lambda x, _, net: F.layer_norm(x, x.shape[-1:], net["first"].bias + 1, eps=0.1),
    "product": lambda x, y, _: (x @ y / x.shape[-1]).tanh(),
    "attention": attention,
    "gru": lambda x, _, net: net["gru"](x)[0],
    "overwrite": overwritten,
    "swiglu": lambda x, y, _: F.silu(x) * y.tanh(),
    "twice": lambda x, y, _: (x * y).sin() - (x * y).cos() * -y.tanh(),
    "rotate": rotated,
    "norm by hand": lambda x, y, net: net["first"].bias * x * (x * x + 0.1).mean(-1, keepdim=True).rsqrt(),
    "dot": lambda x, y, _: x + (x * y).mean(1, keepdim=True).tanh(),
    "normalise parts": normalised_parts,
    "pre-norm": lambda x, _, net: x + net["second"](F.rms_norm(x, x.shape[-1:], eps=0.1)),
    "cross-entropy": surprise,
}
earlier = st.integers(0, 3)


@settings(max_examples=250)
@given(
    program=st.lists(st.tuples(st.sampled_from(list(STEPS)), earlier, earlier), min_size=2, max_size=9),
    batch=st.sampled_from([4, 8, 12]),
    size=st.sampled_from([2, 4, 5, 8, 17]),
    slices=st.sampled_from([1, 2, 4]),
)
def test_a_random_program_matches_autograd(isa, program, batch, size, slices):
    torch.manual_seed(0)
    layers = {name: nn.Linear(size, size) for name in ("embed", "first", "second")}
    model = nn.ModuleDict({**layers, "gru": nn.GRU(size, size, batch_first=True)})

    def loss(net, x):
        values = [x, net["embed"](x)]
        for name, first, second in program:
            values.append(
                STEPS[name](values[-1 - first % len(values)], values[-1 - second % len(values)], net)
            )
        return weighed((values[1], *values[-2:]))

    assert_matches_autograd(model, loss, (torch.randn(batch, size, size),), slices, in_double=True)
