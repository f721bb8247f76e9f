"""Native training through `train`, set-up included, against this machine's fp32 multiply-add peak."""

import statistics
from contextlib import closing

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bench.models import CONVOLUTIONAL, MODERN, OTHERS, REFERENCE
from bench.peers import loops
from bench.peers.processes import Processes, usable_core_numbers
from bench.throughput import race_the_peak, run_count, share_of_peak, steps_to_last
from stagebench_kernels import _native

TARGETS = dict.fromkeys(REFERENCE, 0.78) | dict.fromkeys(MODERN, 0.7)
TARGETS |= {"1-D CNN": 0.35, "LeNet-like": 0.45, "LeNet-5": 0.45, "ResNet": 0.7}
WITH_TARGETS = REFERENCE | MODERN | CONVOLUTIONAL


@pytest.mark.parametrize("name", WITH_TARGETS)
def test_reference_model(race, name):
    share, seconds, peak = share_of_peak(race, WITH_TARGETS[name], rounds=2 if name in CONVOLUTIONAL else 4)
    race.record(f"{name}: share of peak", share, target=TARGETS[name])
    race.note(f"{name}: µs a step, native", seconds * 1e6)
    race.note("machine: peak GFLOP/s", peak / 1e9)


@pytest.mark.skipif(_native.active_isa() != "avx512", reason="only a machine with AVX-512 has AVX2 to force")
@pytest.mark.parametrize("name", REFERENCE)
def test_avx2_forced(race, name, monkeypatch):
    monkeypatch.setenv("STAGEBENCH_ISA", "avx2")
    race.record(f"{name}: share of the AVX2 peak", share_of_peak(race, REFERENCE[name])[0])


def test_ten_others(race):
    """The plain loop, with a process on each core, takes turns with native and the peak."""
    runs, shares = run_count(race), []
    with closing(Processes([[core] for core in usable_core_numbers()])) as processes:
        for name, workload in OTHERS.items():
            steps = {"native": steps_to_last(race, workload)}
            steps["loop"] = loops.steps_of_a_loop(steps["native"])
            loop = processes.job("loop", loops.eager, workload, runs, steps["loop"])
            wanted = loops.engine("native", workload, [0], 2)()
            assert loop()[:2] == pytest.approx(wanted, rel=1e-3) or "dropout" in name
            rivals = {"native": loops.native(workload, range(runs), steps["native"]), "loop": loop}
            peak = race_the_peak(race, rivals, rounds=2)
            ours, theirs = (min(race.samples[each]) / (runs * steps[each]) for each in rivals)
            shares.append(workload.flops / ours / peak)
            race.record(f"{name}: share of peak", shares[-1])
            race.record(f"{name}: against eager per core", theirs / ours, target=1)
            race.note(f"{name}: µs a step, native", ours * 1e6)
    race.record(
        "ten others: geometric mean of the share of peak", statistics.geometric_mean(shares), target=0.68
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
    widths = {"causal character model": 64} | {each: int(each.split()[-1]) for each in MODERN}
    masked_out = 2 * (64 * 63 // 2) * 2 * widths.get(name, 0) * 2 * len(x)
    assert workload.flops == 3 * (counter.get_total_flops() - masked_out)
