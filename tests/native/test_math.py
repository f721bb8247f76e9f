"""Error bounds of the vector functions, against double precision."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.native.harness import native_step

ULP = 2.0**-23
COUNT = 40_001
NEAR_ZERO = torch.logspace(-30, 0, COUNT)
POSITIVE = torch.logspace(-37, 38, COUNT)


def around_zero(reach):
    return torch.cat([torch.linspace(-reach, reach, COUNT), NEAR_ZERO, -NEAR_ZERO * 0.999])


def on_native(function, x):
    """The gradient of w in sum(w * f(x)) is f(x)."""
    model = nn.ParameterList([torch.ones(1, len(x))])
    return native_step(model, lambda model, x: (model[0] * function(x)).sum(), (x[None],))[1][0][0]


def gelu_slope(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(F.gelu(x).sum(), x)[0]


BOUNDS = {  # the function, its arguments, the relative error in ulps, and the absolute error beside that
    "exp": (torch.exp, around_zero(87), 2, 0),
    "expm1": (torch.expm1, around_zero(87), 4, 0),
    "tanh": (torch.tanh, around_zero(30), 4, 0),
    "sigmoid": (torch.sigmoid, around_zero(80), 3, 0),
    "silu": (F.silu, around_zero(80), 4, 0),
    "log": (torch.log, torch.cat([POSITIVE, torch.linspace(0.5, 2, COUNT)]), 3, 0),
    "log1p": (torch.log1p, torch.cat([POSITIVE, around_zero(0.999)]), 3, 0),
    "logsigmoid": (F.logsigmoid, around_zero(70), 4, 0),
    "sin": (torch.sin, torch.cat([around_zero(8000), POSITIVE]), 2, 1e-7),
    "cos": (torch.cos, torch.cat([around_zero(8000), POSITIVE]), 2, 1e-7),
    "erf": (torch.erf, around_zero(10), 10, 0),
    "gelu": (F.gelu, around_zero(12), 2, 4e-7),
    "gelu's slope": (gelu_slope, around_zero(30), 2, 3e-7),
}


@pytest.mark.parametrize("name", BOUNDS)
def test_error_is_within_its_bound(name, isa):
    function, x, ulps, absolute = BOUNDS[name]
    torch.testing.assert_close(
        on_native(function, x).double(), function(x.double()), rtol=ulps * ULP, atol=absolute
    )


@pytest.mark.parametrize("name", [name for name in BOUNDS if "gelu" not in name])
def test_special_values_are_as_in_pytorch(name, isa):
    function = BOUNDS[name][0]
    x = torch.tensor([0.0, -1.0, -2.0, 200.0, -200.0, 3e38, -3e38, math.inf, -math.inf, math.nan])
    torch.testing.assert_close(on_native(function, x), function(x), equal_nan=True, rtol=1e-5, atol=1e-35)
