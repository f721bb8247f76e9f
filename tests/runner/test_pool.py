"""The worker processes: the same results as in one process, whatever the study does or the workers suffer."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import deque
from functools import partial
from operator import methodcaller
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Arm, InputError, Signature, Study, Suite
from stagebench.runner.pool import nursery, scheduler
from stagebench.runner.pool.keeper import Work
from tests.runner.tiny import bench_of, mlp, mse, tiny_study


@pytest.fixture
def at_once(monkeypatch):
    """Workers take over at the first report of progress."""
    monkeypatch.setattr(scheduler, "PATIENCE_S", 0.0)


def in_worker(parent=os.getpid()):  # noqa: B008
    return os.getpid() != parent


def where(model, x, y):
    return float(in_worker())


def on_two_cores(study, **options):
    return bench_of(study, **{"threads": 2, "protocol": "stage2"} | options)


def results(bench):
    return {**bench, "runtime": bench["runtime"]["engine"]}


def distilled(model, x, y, source):
    return mse(model, x, y) + F.mse_loss(model(x), source.model(x).detach())


@pytest.mark.parametrize("engine", ["compiled", "vmap", "eager"])
def test_any_number_of_workers_gives_the_bits_of_one_process(engine, at_once, capsys):
    seen = Signature("", lambda run, data: {"far": in_worker()}, lambda *arms: ({}, places.extend(arms[1])))
    study = tiny_study(
        idea=Arm("pupil", lambda: mlp(nn.Dropout), loss=distilled, source=Arm("teacher", mlp)),
        grid={"lr": [0.01, 0.03]},
        signature=seen,
    )
    found = []
    for threads in (1, 3):
        places = []
        found.append(results(on_two_cores(study, engine=engine, threads=threads, seeds=3)))
        assert places[-3:] == [{"far": threads > 1}] * 3
    assert found[0] == found[1] and "this process" not in capsys.readouterr().err


def test_pytorch_gets_one_thread_also_before_the_workers_take_over():
    idea = Arm("b", after_step=lambda run: run.notes.update(threads=torch.get_num_threads()))
    seen = Signature("", lambda run, data: run.notes, lambda baseline, idea: (idea[0], True))
    bench = on_two_cores(tiny_study(idea=idea, signature=seen))
    assert bench["mechanism_signature"]["observed"] == {"threads": 1}


def test_a_worker_judges_an_optimisers_own_rate_by_the_whole_grid(at_once, capsys):
    idea = Arm("b", optimizer=torch.optim.Adadelta, grid={"lr": [1e-5, 1.0]})  # its own is 1
    on_two_cores(tiny_study(idea=idea))
    assert "nowhere near" not in capsys.readouterr().err
    on_two_cores(tiny_study(idea=Arm("b", optimizer=torch.optim.Adadelta, grid={"lr": [1e-5]})))
    assert "nowhere near" in capsys.readouterr().err


def test_a_short_study_starts_no_process(monkeypatch):
    monkeypatch.setattr(scheduler, "PATIENCE_S", 3.0)
    monkeypatch.setattr(scheduler, "nursery", lambda: pytest.fail("it asked for workers"))
    assert on_two_cores(tiny_study(metrics={"far": where}))["idea"]["metrics"]["far"]["per_seed"] == [0, 0]


def test_a_worker_that_dies_is_replaced_but_not_for_ever(at_once, tmp_path):
    def mortal(lives):
        def model(seed):
            if in_worker() and seed == 1 and len(deaths := list(tmp_path.iterdir())) < lives:
                (tmp_path / str(len(deaths))).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return mlp(nn.Tanh)

        return tiny_study(idea=Arm("tanh", model))

    assert results(on_two_cores(mortal(2))) == results(on_two_cores(mortal(0), threads=1))
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(InputError, match=r"seed 1 of arm 'tanh' .* was tried 3 times, .* signal 9"):
        on_two_cores(mortal(99))


def test_a_mistake_that_a_worker_meets_is_reported_with_its_line(at_once, capsys):
    with pytest.raises(InputError, match=r"arm 'tanh': .*test_pool.py:\d+: IndexError"):
        on_two_cores(tiny_study(idea=Arm("tanh", lambda seed: [mlp()][seed])))
    assert not capsys.readouterr().err


def test_what_a_run_prints_comes_out_here(at_once, capsys):
    on_two_cores(tiny_study(idea=Arm("loud", after_step=lambda model: print("far" * in_worker()))))
    assert capsys.readouterr().out.count("far\n") == 2 * 4


def test_runs_that_fill_a_list_of_the_users_train_where_it_is(at_once, capsys):
    def noting(run):
        if run.step == 4:
            history.append(run.seed)

    study, history = tiny_study(baseline=Arm("a", mlp), idea=Arm("b", after_step=noting)), []
    on_two_cores(study, seeds=3)
    assert history == [0, 1, 2]
    assert "arm 'b' trains in this process" in (said := capsys.readouterr().err) and "`history`" in said


@pytest.mark.parametrize("obstacle", ["pickling", "patch", "hook", "error"])
def test_what_a_worker_would_lack_keeps_the_runs_here(obstacle, at_once, monkeypatch, capsys):
    unpicklable = (each for each in ()) if obstacle == "pickling" else None

    def model(seed):
        assert not (obstacle == "error" and seed == 1 and in_worker())
        return unpicklable.__class__ and mlp(nn.Tanh)

    with contextlib.ExitStack() as stack:
        if obstacle == "patch":
            monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sin())
        if obstacle == "hook":
            hook = nn.modules.module.register_module_forward_hook(lambda module, x, y: 2 * y)
            stack.callback(hook.remove)
        study = tiny_study(idea=Arm("tanh", model))
        assert results(on_two_cores(study)) == results(on_two_cores(study, threads=1))
    causes = {
        "pickling": "cannot pickle 'generator'",
        "patch": "replaced `torch.nn.modules.activation.Tanh.forward`",
        "hook": "first steps differ",
        "error": "only in a worker",
    }
    assert causes[obstacle] in (said := capsys.readouterr().err) and "in this process" in said


def test_a_lone_run_is_lent_the_idle_cores_and_memory_limits_the_workers(monkeypatch):
    class Order:
        def __init__(self, tasks):
            self.inbox, self.left = deque(), [scheduler.Task(Work(methodcaller("cores")), None)] * tasks

        def take(self):
            return self.left.pop() if self.left else None

    monkeypatch.setattr(scheduler.resources, "available_memory", partial(int, 5 << 30))
    with contextlib.closing(scheduler.Pool(6)) as pool:
        with pool.serving(order := Order(1)):
            pool.wait(order)
            assert order.inbox[0][1].value == 6
        pool.make_room(1 << 30)
        with pool.serving(order := Order(6)):
            pool.step(0)
            assert len(order.left) == 4 - len(order.inbox)


def test_arms_and_a_suites_studies_overlap(tmp_path):
    def meet(seed, name):
        (tmp_path / name).touch()
        deadline = time.monotonic() + 20
        while len(list(tmp_path.iterdir())) < 4 and time.monotonic() < deadline:
            time.sleep(0.01)
        return {"validation": 0, "test": len(list(tmp_path.iterdir()))}

    def task(name):
        arms = [Arm(arm, run=meet, grid={"name": [name + arm]}) for arm in "ab"]
        return Study(name, None, *arms, higher_is_better=True)

    tasks = (
        Suite("both", [task("x"), task("y")]).run(out=None, seeds=1, threads=4, quiet=True).report["tasks"]
    )
    assert [(x["baseline"]["full"]["mean"], x["idea"]["per_seed"]) for x in tasks] == [(4, [4])] * 2


UNGUARDED = """
import os, pathlib, subprocess, time
from stagebench import Arm, Study

print("top level", flush=True)

def run(seed):
    child = subprocess.Popen(["sleep", "600"])
    pathlib.Path(f"{os.getppid()} {os.getpid()} {child.pid}").touch()
    time.sleep(600)

Study("long", None, Arm("a", run=run), Arm("b"), higher_is_better=True).run(out=None, threads=2)
"""


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def soon(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


# Python handles none of the three, so that they end the command alike.
def test_a_killed_script_without_a_main_guard_leaves_no_process_and_no_file(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    for folder in ("marks", "tmp"):
        (tmp_path / folder).mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen(
        [sys.executable, "../script.py"], cwd=tmp_path / "marks", env=environment, stdout=subprocess.PIPE
    ) as command:
        try:
            assert soon(lambda: len(list((tmp_path / "marks").iterdir())) == 2)
            assert list((tmp_path / "tmp").glob("stagebench-*/*/*"))
        finally:
            command.kill()
        assert command.stdout.read() == b"top level\n"
    pids = [pid for mark in (tmp_path / "marks").iterdir() for pid in mark.name.split()]
    assert soon(lambda: not any(map(is_running, pids)), 20)
    assert soon(lambda: not list((tmp_path / "tmp").glob("stagebench-*")), 20)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_other_signals_end_the_scripts_too_even_those_that_could_not_be_sent(ending, tmp_path):
    """The command here is a fork, which spares its imports."""
    unpicklable = (each for each in ())

    def run(seed):
        child = subprocess.Popen(["sleep", "600"])
        Path(tmp_path, f"{os.getppid()} {os.getpid()} {child.pid}").touch()
        time.sleep(unpicklable and 600)

    study = Study("long", None, Arm("a", run=run), Arm("b"), higher_is_better=True)
    if not (command := os.fork()):
        try:
            study.run(out=None, threads=2)
        finally:
            os._exit(1)
    try:
        assert soon(lambda: len(list(tmp_path.iterdir())) == 2)
    finally:
        os.kill(command, ending)
    assert os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]) == -ending
    assert soon(lambda: not any(is_running(pid) for x in tmp_path.iterdir() for pid in x.name.split()), 20)


def test_a_nursery_that_cannot_start_costs_only_speed(at_once, monkeypatch, capsys):
    monkeypatch.setattr(nursery, "_nurseries", {})
    monkeypatch.setattr(sys, "executable", "false")
    assert results(on_two_cores(tiny_study())) == results(on_two_cores(tiny_study(), threads=1))
    assert "cannot be sent to worker processes" in capsys.readouterr().err


def test_the_default_dtype_travels(at_once):
    def script(seed):
        return {"validation": 0, "test": torch.zeros(1).element_size()}

    torch.set_default_dtype(torch.float64)
    try:
        bench = bench_of(Study("s", None, Arm("a", run=script), Arm("b"), higher_is_better=True), seeds=1)
    finally:
        torch.set_default_dtype(torch.float32)
    assert bench["idea"]["per_seed"] == [8]
