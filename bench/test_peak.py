"""Native training through `train`, set-up included, against this machine's fp32 multiply-add peak."""

import statistics

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bench.models import CONVOLUTIONAL, OTHERS, REFERENCE
from bench.throughput import share_of_peak
from stagebench_kernels import _native

TARGETS = {"MLP": 0.7, "GRU": 0.6, "transformer": 0.7}
TARGETS |= {"1-D CNN": 0.35, "LeNet-like": 0.45, "LeNet-5": 0.45, "ResNet": 0.7}
WITH_TARGETS = REFERENCE | CONVOLUTIONAL


@pytest.mark.parametrize("name", WITH_TARGETS)
def test_reference_model(race, name):
    share, seconds, peak = share_of_peak(race, WITH_TARGETS[name], rounds=5)
    race.record(f"{name}: share of peak", share, target=TARGETS[name])
    race.note(f"{name}: µs a step, native", seconds * 1e6)
    race.note("machine: peak GFLOP/s", peak / 1e9)


def test_a_longer_job(race):
    """The transformer takes few steps in two seconds, so set-up weighs most on it."""
    share, _, _ = share_of_peak(race, REFERENCE["transformer"], seconds=8)
    race.record("transformer, in a job of eight seconds: share of peak", share)


@pytest.mark.skipif(_native.active_isa() != "avx512", reason="only a machine with AVX-512 has AVX2 to force")
@pytest.mark.parametrize("name", REFERENCE)
def test_avx2_forced(race, name, monkeypatch):
    monkeypatch.setenv("STAGEBENCH_ISA", "avx2")
    race.record(f"{name}: share of the AVX2 peak", share_of_peak(race, REFERENCE[name])[0], target=0.6)


def test_ten_others(race):
    shares = []
    for name, workload in OTHERS.items():
        share, seconds, _ = share_of_peak(race, workload)
        race.record(f"{name}: share of peak", share)
        race.note(f"{name}: µs a step, native", seconds * 1e6)
        shares.append(share)
    race.record(
        "ten others: geometric mean of the share of peak", statistics.geometric_mean(shares), target=0.5
    )


@pytest.mark.parametrize("name", [*WITH_TARGETS, *OTHERS])
def test_the_flop_count_agrees_with_pytorch(name):
    workload = (WITH_TARGETS | OTHERS)[name]
    x, _ = workload.data(1)
    with (
        torch.backends.mkldnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        workload.make_model()(x)
    masked_out = 2 * (64 * 63 // 2) * 2 * 64 * 2 * len(x) if name == "causal character model" else 0
    assert workload.flops == 3 * (counter.get_total_flops() - masked_out)
