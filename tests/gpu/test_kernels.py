"""The stack's Triton kernels against their references, and those against what they stand for."""

import json
import os
import subprocess
import sys
import typing
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from stagebench_kernels.stacked.draws import Distribution, reference_draw, triton_draw
from stagebench_kernels.stacked.recurrent import reference_scan, triton_scan


@pytest.mark.parametrize("kind", typing.get_args(Distribution))
@settings(max_examples=6)
@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=3),
    st.integers(0, 2**30),
    st.integers(0, 1100),
)
@example([-1, 2**63 - 1], 1, 1)
@example([5, 6], 2**20, 1025)
def test_draws_match_their_reference(kind, triton_device, keys, call, count):
    keys = torch.tensor(keys)
    found = triton_draw(kind, keys.to(triton_device), call, count, 0.7).cpu()
    slack = 1e-4 * (kind == "normal")
    torch.testing.assert_close(found, reference_draw(kind, keys, call, count, 0.7), rtol=0, atol=slack)


def test_the_bits_are_split_mix():
    """The stream of key 0 and call 0 has the seed e220a8397b1dcdaf, SplitMix64's first output from 0."""

    def split_mix(seed, count):
        x = (seed + (count + 1) * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    expected = [split_mix(0xE220A8397B1DCDAF, count) >> 1 for count in range(5)]
    assert reference_draw("bits", torch.tensor([0]), 0, 5).tolist() == [expected]


@pytest.mark.parametrize(("kind", "law"), [("uniform", "uniform"), ("normal", "norm")])
def test_neighbouring_keys_and_calls_give_independent_draws_of_the_right_law(kind, law):
    values = torch.cat([reference_draw(kind, torch.arange(4), call, 20_000) for call in range(3)])
    assert stats.kstest(values.flatten(), law).pvalue > 0.01
    shifted = torch.cat([values[:, 1:], values[:, :-1]])
    assert (shifted.corrcoef() - torch.eye(24)).abs().max() < 4.5 / 20_000**0.5


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_the_reference_scan_is_pytorchs_layer(layer):
    torch.manual_seed(0)
    layer, x, first = layer(3, 5), torch.randn(4, 2, 3), torch.randn(1 + (layer is nn.LSTM), 2, 5)
    inputs = nn.functional.linear(x, layer.weight_ih_l0, layer.bias_ih_l0)
    [states] = reference_scan(inputs[None], layer.weight_hh_l0[None], layer.bias_hh_l0[None], first[None])
    expected, last = layer(x, first.split(1) if len(first) == 2 else first)
    torch.testing.assert_close(states[0, 1:], expected)
    torch.testing.assert_close(states[:, -1], torch.cat(last) if len(first) == 2 else last)


@pytest.mark.parametrize("parts", [1, 2], ids=["gru", "lstm"])
@pytest.mark.parametrize(("stack", "steps", "batch", "width"), [(1, 1, 1, 1), (2, 3, 17, 20), (1, 2, 3, 70)])
def test_a_scan_matches_its_reference(parts, stack, steps, batch, width, triton_device):
    torch.manual_seed(0)
    gates = (2 + parts) * width
    shapes = (stack, steps, batch, gates), (stack, gates, width), (stack, gates), (stack, parts, batch, width)
    operands = [torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]) for shape in shapes]
    operands[1] *= width**-0.5
    cotangent = torch.randn(stack, parts, steps + 1, batch, width)

    def results(scan, *to):
        leaves = [each.to(*to).requires_grad_() for each in operands]
        states = scan(*leaves)
        return [
            each.cpu().float() for each in (states, *torch.autograd.grad(states, leaves, cotangent.to(*to)))
        ]

    expected = results(reference_scan, torch.float64)
    torch.testing.assert_close(results(triton_scan, triton_device), expected, rtol=1e-4, atol=1e-5)


def test_they_compile_for_sm_80_and_sm_90_without_spills():
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), "64"]
    output = subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "0"}, text=True)
    builds = [json.loads(line) for line in output.splitlines()]
    counts = {"draw": 4, "scan_forward": 2, "scan_backward": 2}
    assert Counter((build["kernel"], build["target"]) for build in builds) == {
        (kernel, target): count for kernel, count in counts.items() for target in (80, 90)
    }
    assert all(build["reg"] > 0 and build["stack"] == build["local"] == 0 for build in builds), builds
