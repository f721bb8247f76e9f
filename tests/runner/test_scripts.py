import os
import random
import signal
import sys
import time

import numpy as np
import pytest
import torch

from stagebench import Arm, InputError, Study
from stagebench.findings import audit_report
from stagebench.run import main
from stagebench.runner.pool import scheduler
from tests.runner.tiny import bench_of, mlp, read_report, tiny_study

CALLS = []


def bowl(seed, lr, shift=0.0):
    CALLS.append(seed)
    loss = 1 + abs(lr - 0.003) + shift + 0.01 * random.random() + 100 * (len(CALLS) - 1)
    return {"validation": loss + 10, "test": torch.tensor(loss), "seed seen": seed, "log": np.str_("text")}


def study_of(idea, **changes):
    return Study("own", None, Arm("old", run=bowl), idea, **{"higher_is_better": False} | changes)


def test_a_script_is_tuned_on_validation_paired_and_kept_apart_from_other_runs(tmp_path):
    result = study_of(Arm("new", grid={"shift": [-0.5]})).run(out=tmp_path, seeds=6, quiet=True)
    bench = result.report["bench_report"]
    assert result.verdict == "helps" and not CALLS and not audit_report(result.report)
    assert bench["comparison"]["per_seed_diffs"] == pytest.approx([-0.5] * 6)
    assert bench["baseline"]["best_cfg"] == {"lr": 0.003} and bench["baseline"]["full"]["mean"] < 1.01
    assert all(11 < trial["mean"] < 11.1 for trial in bench["baseline"]["sweep"])
    assert bench["idea"]["metrics"]["seed seen"]["per_seed"] == [*range(6)]
    assert bench["protocol"]["epochs"] is None and bench["protocol"]["inherits"] == {"idea": ["run"]}
    assert "epoch" not in result.report["limitations"] and "tuned baseline" in result.report["verdict"]


@pytest.mark.parametrize(
    ("failure", "named"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9"),
        (lambda: os._exit(3), "status 3"),
        (lambda: exit(0), "SystemExit"),
        (lambda: {"validation": float("nan"), "test": 0.0}, "NaN"),
    ],
)
def test_a_crash_or_a_nan_is_a_diverged_run_and_is_named(failure, named, capsys):
    idea = Arm("new", run=lambda seed, lr: failure() if seed == 1 else bowl(seed, lr))
    report = study_of(idea, grid={"lr": [0.1]}).run(out=None, seeds=2, quiet=True).report
    assert [value is None for value in report["bench_report"]["idea"]["per_seed"]] == [False, True]
    for text in (report["limitations"], capsys.readouterr().err):
        assert "seed 1 of arm 'new' at lr=0.1 counts as diverged" in text and named in text


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda seed, lr: {}["oops"], r"every run of arm 'new' crashed: .*test_scripts.py:\d+: KeyError"),
        (lambda seed, lr: 0.3, "must return two numbers.* returned 0.3"),
        (lambda seed, rate: None, r"cannot be called as run\(seed, lr=...\)"),
    ],
)
def test_a_mistake_is_no_verdict(run, message):
    with pytest.raises(InputError, match=message):
        bench_of(study_of(Arm("new", run=run), grid={"lr": [0.1]}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Arm("a", mlp, run=bowl), "its model would be ignored"),
        (lambda: study_of(Arm("b", mlp)), "needs a track"),
        (lambda: study_of(Arm("b"), higher_is_better=None), "must say higher_is_better"),
        (lambda: tiny_study(baseline=Arm("a", run=bowl), idea=Arm("b", epochs=3)), "needs a model"),
        (lambda: Arm("b", mlp, source=Arm("a", run=bowl)), "no model to be a source"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_script_meets_a_trained_arm_on_the_track_s_data():
    def mean_predictor(seed, data):
        errors = {
            s: (getattr(data, s)[1] - data.train[1].mean()).square().mean() for s in ("validation", "test")
        }
        return errors

    study = Study("mixed", tiny_study().track, Arm("mean", run=mean_predictor), Arm("net", mlp), epochs=1)
    bench = bench_of(study, protocol="stage2", seeds=1)
    assert bench["runtime"]["engine"] == {"baseline": "script", "idea": "eager"}
    assert bench["baseline"]["best_cfg"] == {}


def test_each_core_has_a_process(tmp_path):
    def meet(seed):
        (tmp_path / str(seed)).touch()
        deadline = time.monotonic() + 30
        while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        return {"validation": 0, "test": len(list(tmp_path.iterdir()))}

    study = Study("meet", None, Arm("a", run=meet), Arm("b"), higher_is_better=True)
    assert bench_of(study, threads=2)["idea"]["per_seed"] == [2, 2]


def test_a_script_finds_the_optimisers_imports_done():
    def script(seed):
        known = set(sys.modules)
        torch.optim.AdamW(mlp().parameters()).step()
        return {"validation": 0, "test": len(sys.modules.keys() - known)}

    bench = bench_of(Study("adamw", None, Arm("a", run=script), Arm("b"), higher_is_better=True))
    assert max(bench["idea"]["per_seed"]) < 10  # of many hundreds


def test_a_script_does_not_descend_from_a_process_that_has_trained(monkeypatch):
    """Autograd refuses to work in the fork of a process that has used it, on any machine with a GPU."""
    monkeypatch.setattr(scheduler, "PATIENCE_S", 0.0)

    def model():
        torch.has_trained = True
        return mlp()

    def script(seed):
        (x := torch.ones((), requires_grad=True)).backward()
        return {"validation": 0, "test": x.grad + hasattr(torch, "has_trained")}

    monkeypatch.setattr(torch, "has_trained", True, raising=False)
    study = tiny_study(baseline=Arm("net", model), idea=Arm("own", run=script), grid={})
    assert bench_of(study, threads=2, seeds=3)["idea"]["per_seed"] == [1, 1, 1]


FILE = """
import subprocess, sys
from stagebench import Arm, Study

def run(seed):
    import helper
    print("chatter")
    value = float(subprocess.check_output([sys.executable, "-S", "train.py"])) + helper.SHIFT
    return {"validation": value, "test": value}

study = Study("tiny", None, Arm("a", run=run), Arm("b"), higher_is_better=False)
"""


@pytest.mark.parametrize(("edited", "text"), [("helper.py", "SHIFT = 2"), ("train.py", "print(2)")])
def test_resuming_sees_the_files_that_the_processes_used(tmp_path, monkeypatch, capfd, edited, text):
    monkeypatch.chdir(tmp_path)
    for name, first in {"own.py": FILE, "helper.py": "SHIFT = 1", "train.py": "print(1)"}.items():
        (tmp_path / name).write_text(first)
    command = ["own.py", "--seeds", "1", "--resume"]
    assert main(command) == 0 and "chatter" not in capfd.readouterr().out
    assert main(command) == 0
    assert read_report(tmp_path / "results")["bench_report"]["runtime"]["runs_reused"] == 2
    (tmp_path / edited).write_text(text)
    assert main(command) == 2 and "saved runs cannot be reused" in capfd.readouterr().err
