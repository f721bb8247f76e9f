"""Sparse attention beside its peers: forward plus backward, through the Python call, in fp32."""

import math
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace

import pytest
import torch

from stagebench.profiling.forms import DENSE, FORMS, MASKED, OURS, SPARSE_KERNEL, Problem, Setup
from stagebench.profiling.measuring import peak_bytes, prepare_pass, time_passes
from stagebench.profiling.patterns import random_pattern
from stagebench.profiling.peak import fma_peak
from stagebench_kernels.attention import Pattern
from stagebench_kernels.attention.backends import handover_keys
from stagebench_kernels.resources import usable_cores

# length -> batch, heads, head size
SHAPES = {32: (64, 2, 32), 256: (16, 2, 32), 1024: (4, 4, 64), 4096: (1, 4, 64)}
TARGETS = {32: 3, 256: 8, 1024: 8, 4096: 8}
TURN_SECONDS = 0.04
PASSES_PER_GRAPH = 5
# Whether a query attends to a key. FlexAttention compiles the same rule.
TILED = {
    "window of 128 and 16 global tokens": lambda query, key: (
        ((query - key).abs() <= 64) | (query < 16) | (key < 16)
    ),
    "causal blocks of 512": lambda query, key: (query // 512 == key // 512) & (key <= query),
    "causal blocks of 128": lambda query, key: (query // 128 == key // 128) & (key <= query),
}
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def problem_of(race, length, keys_per_query=5, shape=None, **options):
    shape = shape or SHAPES[length]
    if not race.timed:
        keys_per_query, length, shape = math.ceil(keys_per_query * min(32 / length, 1)), 32, (1, 2, 16)
    return Problem(random_pattern((length, length), keys_per_query), Setup(*shape, **options))


def seconds_per_pass(race, passes, turns):
    timings = {}
    length = (turns, TURN_SECONDS) if race.timed else (1, 0)
    race.repeat(lambda: timings.update(time_passes(passes, *length)), rounds=1)
    return {name: timing.seconds for name, timing in timings.items()}


def passes_of(problem, names):
    operands = problem.operands()
    return {name: prepare_pass(FORMS[name].build(problem), operands) for name in names}


@pytest.mark.parametrize("length", SHAPES)
def test_against_the_peers(race, length):
    seconds = seconds_per_pass(race, passes_of(problem_of(race, length), FORMS), 3 if length == 4096 else 5)
    for name, each in seconds.items():
        race.note(f"attention {length}: {name}, ms", 1e3 * each)
    ours = seconds.pop(OURS)
    target = TARGETS[length]
    race.record(f"attention {length}: against the fastest peer", min(seconds.values()) / ours, target=target)
    if length == 4096:
        race.record("attention 4096: against dense SDPA", seconds[DENSE] / ours, target=150)


def lead_over_the_fastest_peer(problem_arguments, turns):
    problem = problem_of(*problem_arguments)
    timings = time_passes(passes_of(problem, FORMS), *turns)
    ours = timings.pop(OURS).seconds
    return min(timing.seconds for timing in timings.values()) / ours


def test_when_malloc_keeps_its_pages(race, monkeypatch):
    """By default glibc gives large blocks back at once, and the gather form pays for the page faults."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**25))
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", str(2**31))
    turns = (3, TURN_SECONDS) if race.timed else (1, 0)
    with ProcessPoolExecutor(1, get_context("spawn")) as tuned:
        for length, target in TARGETS.items():
            arguments = SimpleNamespace(timed=race.timed), length
            lead = tuned.submit(lead_over_the_fastest_peer, arguments, turns).result()
            race.record(f"attention {length}: against the fastest peer, malloc tuned", lead, target=target)


@pytest.mark.parametrize("keys", ["nearby", "random"])
def test_time_and_memory_grow_linearly(race, keys):
    """Linear growth keeps the cost of a position at 1; quadratic growth would make it 10."""
    short, long = (6_554, 65_536) if race.timed else (66, 655)
    patterns = {
        n: Pattern.band(n, 2) if keys == "nearby" else random_pattern((n, n), 5) for n in (short, long)
    }
    problems = {n: Problem(pattern, Setup(*SHAPES[4096])) for n, pattern in patterns.items()}
    memory = {n: peak_bytes(FORMS[OURS], problem) for n, problem in problems.items()}
    seconds = seconds_per_pass(
        race, {n: passes_of(problem, [OURS])[OURS] for n, problem in problems.items()}, 5
    )
    for what, cost, limit in (("time", seconds, 1.5), ("memory", memory, 1.05)):
        growth = (cost[long] / long) / (cost[short] / short)
        race.record(
            f"attention 65,536, {keys} keys: {what} per position, against 6,554", growth, at_most=limit
        )


@pytest.mark.parametrize(
    ("length", "shape"), [(32, None), (256, None), (1024, (1, 4, 64)), (4096, (1, 1, 64))]
)
def test_never_far_behind_masked_sdpa(race, length, shape):
    ratios, handover = [], min(handover_keys(length), length)
    # The sparse kernel is at its slowest just before the handover.
    for keys_per_query in sorted({handover // 2, handover - 1, handover, length - 1, length}):
        problem = problem_of(race, length, keys_per_query, shape)
        seconds = seconds_per_pass(race, passes_of(problem, [MASKED, OURS]), turns=2 if length == 4096 else 3)
        ratios.append(seconds[OURS] / seconds[MASKED])
    race.record(
        f"attention {length}: time against masked SDPA, at the worst density", max(ratios), at_most=1.3
    )


def pattern_of(rule, length):
    positions = torch.arange(length)
    return Pattern.from_mask(rule(positions[:, None], positions))


def test_patterns_with_tiles_against_the_peak(race):
    """On the FLOPs of the pairs alone. The shortest pass counts, against the highest peak."""
    setup = Setup(*SHAPES[4096])
    length, cores = 4096 if race.timed else 128, usable_cores()
    problems = {name: Problem(pattern_of(rule, length), setup) for name, rule in TILED.items()}
    passes = {name: passes_of(problem, [OURS])[OURS] for name, problem in problems.items()}
    peaks, seconds = [], {name: [] for name in passes}

    def one_round():
        for name, timed_pass in passes.items():
            seconds[name] += [sum(timed_pass()) for _ in range(3)]
        peaks.append(fma_peak(cores, attempts=2))

    race.repeat(one_round, rounds=10)
    for name, problem in problems.items():
        share = SPARSE_KERNEL.flops(problem) / min(seconds[name]) / max(peaks)
        race.record(f"attention 4096, {name}: share of peak", share, target=0.4)


def flex_form(rule, length):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()  # or dynamo's limit on recompiling would send the later cases to eager
    blocks = create_block_mask(lambda b, h, query, key: rule(query, key), None, None, length, length, "cuda")
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v: compiled(q, k, v, block_mask=blocks)


def captured_pass(attend, operands):
    """As in stacked training, where the host takes no part in a step."""
    *leaves, grad_out = (x.detach().requires_grad_(x.requires_grad) for x in operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(PASSES_PER_GRAPH):
            torch.autograd.grad(attend(*leaves), leaves, grad_out)

    def timed_pass():
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        return 0, (time.perf_counter() - start) / PASSES_PER_GRAPH

    return timed_pass


def times_on_a_gpu(race, problem, rule):
    """Yields the way of calling, then our time, masked SDPA's and FlexAttention's."""
    forms = [
        FORMS[OURS].build(problem),
        FORMS[MASKED].build(problem),
        flex_form(rule, problem.pattern.shape[0]),
    ]
    operands = problem.operands()
    for way, prepare in (("called from Python", prepare_pass), ("in a CUDA graph", captured_pass)):
        passes = {number: prepare(attend, operands) for number, attend in enumerate(forms)}
        yield way, *seconds_per_pass(race, passes, turns=3).values()


@needs_a_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("length", [1024, 4096])
def test_gain_patterns_on_a_gpu(race, length, dtype):
    problem = Problem(random_pattern((length, length), 5), Setup(*SHAPES[length], dtype, "cuda"))
    mask = problem.pattern.to_mask().to("cuda")
    for way, ours, *peers in times_on_a_gpu(race, problem, lambda query, key: mask[query, key]):
        race.record(
            f"attention {length}, {dtype}, {way}: against the faster peer", min(peers) / ours, target=2
        )
        race.note(f"attention {length}, {dtype}, {way}: µs", ours * 1e6)


@needs_a_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", list(TILED)[:2])
def test_block_patterns_on_a_gpu(race, name, dtype):
    problem = Problem(pattern_of(TILED[name], 4096), Setup(4, 8, 64, dtype, "cuda"))
    for way, ours, _, flex in times_on_a_gpu(race, problem, TILED[name]):
        race.record(f"{name}, {dtype}, {way}: time against FlexAttention", ours / flex, at_most=1.3)
        race.note(f"{name}, {dtype}, {way}: µs", ours * 1e6)
