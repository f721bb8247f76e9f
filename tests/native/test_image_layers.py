"""Convolution, pooling and resizing over their shapes and options, and the layouts that they leave behind."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st
from torch import nn

from tests.native.harness import assert_function_matches, assert_matches_autograd, bound, native_step, weighed

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

flags, slices = st.booleans(), st.sampled_from([1, 2])


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def check(function, shapes, slices=1):
    """Skips the options that PyTorch refuses, and windows that miss the image."""
    try:
        assume(weighed(function(*map(torch.zeros, shapes))).isfinite())
    except (RuntimeError, ValueError):
        reject()
    assert_function_matches(function, shapes, slices)


@settings(max_examples=80)
@given(
    axes=st.sampled_from([1, 2]),
    size=pairs(1, 12),
    channels=pairs(1, 3) | pairs(1, 70) | st.just((1, 1)),
    groups=st.sampled_from([1, 1, 2, 19]),
    window=st.tuples(pairs(1, 4), pairs(1, 3), pairs(0, 4), pairs(1, 3)),
    ending=st.sampled_from(["bare", "relu", "residual"]),
    transposed=flags,
    slices=slices,
)
def test_convolutions_of_any_size(isa, axes, size, channels, groups, window, ending, transposed, slices):
    taps, stride, padding, dilation = (each[:axes] for each in window)
    inputs, outputs = (groups * (n if groups < 19 else 1 + n % 2) for n in channels)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options |= {"output_padding": [n // 2 for n in stride]} if transposed else {}
    convolve = getattr(F, f"conv{'_transpose' * transposed}{axes}d")

    def layer(x, weight, bias):
        y = convolve(x.relu(), weight / weight[0].numel() ** 0.5, bias, **options)
        return y if ending == "bare" else y.relu() if ending == "relu" else y + convolve(x, weight, **options)

    weight = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    check(layer, [(2, inputs, *size[:axes]), (*weight, *taps), (outputs,)], slices)


def test_a_convolution_larger_than_its_blocks(isa):
    def layer(x, weight, bias):
        return F.conv2d(x.tanh(), weight / 30, bias, padding=1).tanh()

    assert_function_matches(layer, [(3, 90, 19, 20), (70, 90, 3, 3), (70,)])


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_padding_modes(mode):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 5, (2, 3), padding="same", dilation=(1, 2), padding_mode=mode),
        nn.Flatten(2),
        nn.Conv1d(5, 3, 3, padding=2, padding_mode=mode),
    )
    assert_matches_autograd(model, lambda model, x: weighed(model(x)), (torch.randn(4, 2, 5, 6),), 2)


@settings(max_examples=60)
@given(
    size=pairs(1, 11),
    channels=st.integers(1, 20),
    window=st.tuples(pairs(1, 4), pairs(1, 3), pairs(0, 1)),
    dilation=st.sampled_from([1, 1, 2]),
    ceil_mode=flags,
    count_include_pad=flags,
    slices=slices,
)
def test_pooling_of_any_size(isa, size, channels, window, dilation, ceil_mode, count_include_pad, slices):
    def pools(x):
        tied = x + (x.round() - x).detach()
        maxima, positions = F.max_pool2d(tied, *window, dilation, ceil_mode, return_indices=True)
        return maxima, positions.float(), F.avg_pool2d(x, *window, ceil_mode, count_include_pad)

    check(pools, [(2, channels, *size)], slices)


@pytest.mark.parametrize("special", [math.nan, -math.inf, math.inf])
def test_max_pooling_picks_pytorchs_element_among_those_that_are_not_finite(special, isa):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 6, 6).masked_fill(torch.rand(2, 3, 6, 6) < 0.7, special)

    def loss(model, x):
        maxima, positions = F.max_pool2d(x + model[0], 3, 2, 1, return_indices=True)
        return weighed(maxima), weighed((positions.float(), (maxima != maxima).float()))

    model = nn.ParameterList([torch.zeros_like(x)])
    _, (gradient,) = native_step(model, lambda *given: loss(*given)[0], (x,))
    torch.testing.assert_close(gradient, torch.autograd.grad(loss(model, x)[0], model[0])[0])
    assert_matches_autograd(model, lambda model, x: loss(model, x)[1] + model[0].sum(), (x,))


@settings(max_examples=60)
@given(
    size=pairs(1, 9),
    wanted=pairs(1, 12),
    factor=st.none() | st.sampled_from([0.5, 1.0, 1.3, 2.0, 2.5]),
    mode=st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic", "area"]),
    options=st.fixed_dictionaries(dict.fromkeys(["align_corners", "antialias"], flags)),
    recompute=flags,
)
def test_resizing_and_adaptive_pooling_of_any_size(size, wanted, factor, mode, options, recompute):
    settings = {"scale_factor": factor, "recompute_scale_factor": recompute} if factor else {"size": wanted}
    settings |= options if mode.startswith("bi") else {}

    def resize(x):
        return F.interpolate(x, mode=mode, **settings), F.adaptive_max_pool2d(x, wanted)

    check(resize, [(2, 3, *size)])


@settings(max_examples=20)
@given(
    size=pairs(3, 13), channels=st.integers(1, 40), kind=st.sampled_from([nn.BatchNorm2d, nn.InstanceNorm2d])
)
def test_channel_norms_of_any_size_keep_their_statistics(isa, size, channels, kind):
    torch.manual_seed(0)
    model = nn.Sequential(kind(channels, affine=True, track_running_stats=True), nn.Tanh())
    x = torch.randn(4, channels, *size) + 20  # the squares of uncentred values would lose the variance

    def loss(model, x):
        return weighed(model(x + model[0].weight[:, None, None] * x.sin()))

    assert_matches_autograd(model, loss, (x,), in_double=True)


def small_net():
    return nn.Sequential(
        *(nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6), nn.SiLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.ConvTranspose2d(6, 4, 2, 2, groups=2), nn.Tanh(), nn.AvgPool2d(2), nn.Conv2d(4, 4, 3, groups=4)),
    )


def test_a_gradient_penalty_through_image_layers(isa):
    def loss(model, x):
        (slope,) = torch.autograd.grad(weighed(model(x.requires_grad_())), x, create_graph=True)
        return (slope**2).sum()

    torch.manual_seed(0)
    assert_matches_autograd(small_net(), loss, (torch.randn(4, 2, 7, 8),), in_double=True)


@pytest.mark.parametrize("channels_last", [False, True])
def test_each_result_has_pytorchs_strides(channels_last):
    layers = *small_net(), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(3), nn.PixelShuffle(2)
    seen = []

    def loss(model, x):
        x = x.permute(0, 3, 1, 2) if channels_last else x.view(4, 2, 7, 8)
        for layer in model:
            x = layer(x)
            seen.append((x.is_contiguous(), x.is_contiguous(memory_format=torch.channels_last)))
        return weighed(x)

    torch.manual_seed(0)
    assert_matches_autograd(nn.Sequential(*layers), loss, (torch.randn(4, 7, 8, 2),), in_double=True)
    assert seen[: len(layers)] == seen[-len(layers) :]


def test_activations_stay_channels_last_and_their_steps_are_fused():
    def loss(model, x):
        first, second, norm = model
        x = first(x).relu()
        return (norm(second(x)) + x).relu().mean((2, 3)).square().sum()

    model = nn.ModuleList([nn.Conv2d(1, 5, 3), nn.Conv2d(5, 5, 3, padding=1), nn.BatchNorm2d(5)])
    graph = bound(model, loss, (torch.randn(4, 1, 9, 9),)).plan.graph
    large = [each.op for each in graph.instructions if math.prod(each.writes[0].shape) == 4 * 5 * 7 * 7]
    forward = ["convolution", "convolution", "batch_norm"]
    assert large == [*forward, "elementwise", "batch_norm_backward", "convolution"]
