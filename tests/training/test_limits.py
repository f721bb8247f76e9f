"""Memory, cores, interrupts, threads and forks."""

import gc
import itertools
import multiprocessing
import os
import resource
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from stagebench import Pattern
from stagebench.training.api import run_jobs
from stagebench.training.recipe import Job, Recipe
from stagebench_kernels import resources
from stagebench_kernels.errors import InputError
from tests.training.plain import ENGINES, mlp, mse, short, table


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Writes the files of a machine with 16 cores and 8 GiB, below which a test sets limits."""
    monkeypatch.setattr(resources, "PROC", tmp_path / "proc")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)

    def write(groups, files):
        for name, text in {
            "proc/meminfo": "MemAvailable: 8388608 kB",
            "proc/self/cgroup": groups,
            **files,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/job", {"pod/cpu.max": "20000 100000", "pod/job/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/job", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cores_follow_the_affinity_and_the_quota(container, groups, files, cores):
    container(groups, files)
    assert resources.usable_cores() == cores


@pytest.mark.parametrize(
    ("groups", "files", "available"),
    [
        ("0::/", {"memory.max": "max", "memory.current": "5"}, 2**33),
        ("0::/", {"memory.max": "1000", "memory.current": "900", "memory.stat": "inactive_file 300"}, 400),
        ("5:memory:/", {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "250"}, 750),
    ],
)
def test_memory_follows_the_containers_limit(container, groups, files, available):
    container(groups, files)
    assert resources.available_memory() == available


def test_a_parents_limit_counts_its_childrens_file_cache_as_free(container):
    gib = 2**30
    container(
        "5:memory:/pod/job",
        {
            "memory/pod/memory.limit_in_bytes": str(8 * gib),
            "memory/pod/memory.usage_in_bytes": str(8 * gib),
            "memory/pod/memory.stat": f"inactive_file 0\nactive_file 0\n"
            f"total_inactive_file {6 * gib}\ntotal_active_file {gib}",
        },
    )
    assert resources.available_memory() == 7 * gib
    assert not short(lambda: nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 2)))[0].diverged


@pytest.fixture(params=[(resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")], ids=["-v", "-d"])
def ulimit(request):
    """Leaves this process 1 GB more than it has."""
    if not Path("/proc/self/status").exists():
        pytest.skip("only Linux enforces these limits")
    kind, key = request.param
    before = resource.getrlimit(kind)
    words = Path("/proc/self/status").read_text().split()
    resource.setrlimit(kind, (1024 * int(words[words.index(key) + 1]) + 10**9, before[1]))
    yield
    resource.setrlimit(kind, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: short(seeds=range(10**9)), "too many seeds"),
        (lambda: short(seeds=itertools.count()), "too many seeds"),
        (lambda: short(grid={"lr": range(10**9)}), "too many values for 'lr'"),
        (
            lambda: short(grid=dict.fromkeys(("lr", "wd", "clip"), range(1000)), seeds=[0]),
            "1,000,000,000 runs",
        ),
        (lambda: Pattern.causal(60_000), "1,800,030,000 pairs .* GB of memory"),
        (lambda: Pattern.band(10**6, 100), "GB of memory"),
        (lambda: Pattern([[0], [0]], (10**9, 10**9)), "GB of memory"),
        (lambda: Pattern.from_mask(torch.ones(1, dtype=torch.bool).expand(10**4, 10**4)), "GB of memory"),
        (lambda: Pattern.band(10**5, 1).to_mask(), "a mask .* 10 GB of memory"),
    ],
)
def test_what_cannot_fit_under_an_address_limit_is_refused(ulimit, call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_large_pattern_that_fits_under_an_address_limit_is_built(ulimit):
    assert Pattern.causal(1500).pair_count == 1500 * 1501 // 2


def test_training_uses_the_cores_that_it_may(container):
    container("0::/", {"cpu.max": "300000 100000"})
    seen = set()
    short(after_step=lambda model: seen.add(torch.get_num_threads()), engine="eager")
    assert seen == {3}


def wide():
    return nn.Sequential(nn.Linear(4, 20_000), nn.Tanh(), nn.Linear(20_000, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make_model": lambda: nn.Linear(10_000, 10_000)}, "needs at least 1.6 GB of memory, and 100 MB"),
        ({"make_model": lambda: nn.Linear(4, 2_000_000)}, "needs at least 160 MB of memory, and 100 MB"),
        ({"make_model": wide, "data": table(10**6), "batch_size": 10**6}, "needs about 160 GB.* 100 MB is"),
        ({"make_model": wide, "seeds": range(1000)}, "560 MB for the results of 1000 finished runs"),
        ({"epochs": 10**11}, "needs about 9.6 TB"),
    ],
    ids=["weights", "moments", "activations", "results", "steps"],
)
def test_a_job_that_cannot_fit_is_refused_with_the_estimate(engine, options, message, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 10**8)
    with pytest.raises(InputError, match=message):
        short(**options, engine=engine)


@pytest.mark.parametrize("threads", [1, 3])
def test_runs_under_way_follow_the_threads_not_the_jobs(threads):
    alive, most = weakref.WeakSet(), 0
    recipe = Recipe(mlp, table(), mse, initialise=lambda model, job: alive.add(model))
    gc.disable()  # a finished run must go at once, not with the next collection
    try:
        for _ in run_jobs(recipe, [Job({}, seed) for seed in range(40)], engine="native", threads=threads):
            most = max(most, len(alive))
    finally:
        gc.enable()
    assert 1 <= most <= 2 * threads + 3


def test_ctrl_c_stops_a_long_job_and_its_threads(engine):
    """Hours of work are asked for, so the test ends only if the interrupt is heard."""
    timer = threading.Timer(0.3, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
    options = {"data": table(10_000), "batch_size": 1000, "epochs": 100_000, "seeds": range(3)}

    def interrupted(run):
        run.train(1)
        if run.seed == 0:
            timer.start()
        run.train()

    state, start = torch.get_rng_state(), time.process_time()
    with pytest.raises(KeyboardInterrupt):
        short(
            lambda: nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 2)),
            **options,
            procedure=interrupted,
            engine=engine,
        )
    assert time.process_time() - start < 20
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("stagebench")]
    assert torch.equal(torch.get_rng_state(), state)


def losses_with_dropout(engine):
    runs = short(lambda: nn.Sequential(nn.Dropout(0.2), mlp()), seeds=range(3), shuffle=True, engine=engine)
    return [run.losses for run in runs]


def test_calls_from_several_threads_do_not_meet():
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(losses_with_dropout, 2 * ENGINES)) == 2 * list(map(losses_with_dropout, ENGINES))


def test_a_call_inside_a_procedure_does_not_meet_its_caller(engine):
    [run] = short(procedure=lambda run: run.notes.update(inner=losses_with_dropout(engine)), engine=engine)
    assert run.notes["inner"] == losses_with_dropout(engine)


def wide_losses(engine):
    return short(wide, epochs=1, engine=engine, threads=2)[0].losses


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_training_works_after_a_fork():
    expected = list(map(wide_losses, ENGINES))  # starts PyTorch's threads, which a fork leaves behind
    with multiprocessing.get_context("fork").Pool(1) as pool:
        found = pool.map_async(wide_losses, ENGINES).get(timeout=120)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
