"""Nothing is lost: kills, Ctrl-C, a full disk, a second process, and a study that changed."""

import contextlib
import functools
import os
import resource
import signal
import sqlite3
import time

import pytest
import torch
from torch import nn

from bench.kills import kills, running
from stagebench import Arm, InputError, Splits, Track
from stagebench.run import main
from stagebench.runner.fingerprint import code_digests
from stagebench.runner.store import Store
from tests.runner.tiny import bench_of, mlp, mse, read_report, tiny_study, without_runtime, write_study


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def saved_runs(out):
    if not (out / "tiny").is_dir():
        return 0
    with contextlib.closing(Store(out / "tiny")) as store:
        return len(store.results())


def test_kills_at_random_moments_resume_to_the_unbroken_report(tmp_path):
    done = list(kills([write_study(tmp_path / "idea.py"), "--compiled", "--protocol", "strict"], count=4))
    assert all(kill.same_report for kill in done)


SLOW_ONCE = """
    def slow_once(run):
        from pathlib import Path

        if run.seed == 5 and not Path(__file__ + ".started").exists():
            Path(__file__ + ".started").touch()
            run.train(10**7)
        run.train()
"""


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_stops_a_long_run_and_a_second_process_is_refused(tmp_path, capfd, sent, status):
    file = write_study(
        tmp_path / "idea.py", ("Tanh, width))", "Tanh, width), procedure=slow_once)"), extra=SLOW_ONCE
    )
    argv = [file, "--compiled", "--out", str(tmp_path)]
    with running(argv) as process:
        wait_for((tmp_path / "idea.py.started").exists)
        assert main(argv) == 2
        assert "another stagebench run is using" in capfd.readouterr().err
        os.kill(process.pid, sent)
        process.join(10)
        assert process.exitcode == status
    saved = saved_runs(tmp_path)
    assert 16 <= saved < 24
    assert main([*argv, "--resume"]) == 0
    assert read_report(tmp_path)["bench_report"]["runtime"]["runs_reused"] == saved


def test_a_full_disk_keeps_the_saved_runs_and_the_earlier_report(tmp_path):
    argv = [write_study(tmp_path / "idea.py"), "--out", str(tmp_path)]
    assert main([*argv, "--seeds", "1", "--set", "epochs=1"]) == 0
    earlier = read_report(tmp_path)
    full_disk = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    with running(argv, full_disk) as process:
        process.join(60)
        assert process.exitcode == 2
    assert read_report(tmp_path) == earlier
    assert 0 < saved_runs(tmp_path) < 24
    assert main([*argv, "--resume"]) == 0
    assert main([argv[0], "--out", str(tmp_path / "unbroken")]) == 0
    assert without_runtime(read_report(tmp_path)) == without_runtime(read_report(tmp_path / "unbroken"))


def test_a_change_is_named_and_the_saved_runs_wait_for_its_undoing(tmp_path, capsys):
    scale = tmp_path / "scale.txt"
    helper = tmp_path / "helper.py"
    reads = ("x[:, :1].abs()", f"x[:, :1].abs() * float(open({str(scale)!r}).read())")
    imports = (
        "    return F.mse_loss(model(x), y)",
        "    from helper import loss\n    return loss(model(x), y)",
    )

    def resume(*flags, edits=(), factor="1", loss="mse_loss"):
        scale.write_text(factor)
        helper.write_text(f"from torch.nn.functional import {loss} as loss")
        file = write_study(tmp_path / "idea.py", reads, imports, *edits)
        status = main([file, "--out", str(tmp_path), "--seeds", "2", "--resume", *flags])
        return status, capsys.readouterr().err

    assert resume()[0] == 0
    for (status, message), cause in [
        (resume(edits=[("nn.Tanh", "nn.GELU")]), "because the code changed"),
        (resume(loss="l1_loss"), "because the code changed"),
        (resume(factor="2"), "because the data changed"),
        (resume("--set", "epochs=3"), "because the settings (epochs: 2 -> 3) changed"),
        (resume("--set", "width=4"), "because the settings (width: 8 -> 4) changed"),
        (resume("--set", "lr=0.01"), "because the settings (lr: [0.01, 0.03] -> [0.01]) changed"),
        (resume("--compiled"), "(engine: eager -> compiled)"),
    ]:
        assert status == 2 and cause in message
    assert resume("--seeds", "3")[0] == 0
    runtime = read_report(tmp_path)["bench_report"]["runtime"]
    assert (runtime["runs"], runtime["runs_reused"]) == (12, 8)


def test_without_resume_nothing_is_reused_and_stale_runs_are_dropped(tmp_path):
    study = tiny_study(protocol="stage2")
    bench_of(study, out=tmp_path, seeds=3)
    assert bench_of(study, out=tmp_path)["runtime"]["runs_reused"] == 0
    assert saved_runs(tmp_path) == 6
    bench_of(tiny_study(protocol="stage2", epochs=1), out=tmp_path)
    assert saved_runs(tmp_path) == 4


def test_a_study_without_a_file_is_checked_too(tmp_path):
    def study(weight=1.0, level=1.0):
        split = (torch.ones(4, 3), torch.full((4, 1), level))
        idea = Arm("scaled", loss=lambda model, x, y: weight * mse(model, x, y))
        return tiny_study(track=Track("flat", Splits(split, split, split), mse), idea=idea, protocol="stage2")

    bench_of(study(), out=tmp_path)
    assert bench_of(study(), out=tmp_path, resume=True)["runtime"]["runs_reused"] == 4
    with pytest.raises(InputError, match="a value that the code refers to changed"):
        bench_of(study(weight=2.0), out=tmp_path, resume=True)
    with pytest.raises(InputError, match="because the data changed"):
        bench_of(study(level=2.0), out=tmp_path, resume=True)


CELL = """
SLOPE, MASK, NAMES = 0.1, torch.ones(3), {"a", "b"}
@functools.cache
def size():
    return 3
class Net(nn.Module):
    gain = 2
    def __init__(self, bias=True):
        super().__init__()
        self.layer = nn.Linear(size(), len(NAMES), bias)
    def forward(self, x):
        return self.gain * self.layer(x * MASK).relu() + SLOPE
model = functools.partial(Net, bias=False)
"""


@pytest.mark.parametrize(
    "edit",
    [
        ("0.1", "0.2"),
        ("ones", "zeros"),
        ('"b"', '"b", "c"'),
        ("return 3", "return 4"),
        ("gain = 2", "gain = 3"),
        ("relu", "tanh"),
        ("bias=False", "bias=None"),
    ],
)
def test_the_fingerprint_follows_whatever_a_notebooks_model_reaches(edit):
    def digests(cell):
        names = {"torch": torch, "nn": nn, "functools": functools, "__name__": "__main__"}
        exec(cell, names)
        return code_digests(tiny_study(baseline=Arm("cell", names["model"]), idea=Arm("plain", mlp)))

    assert digests(CELL) == digests("\n\n" + CELL)
    assert digests(CELL) != digests(CELL.replace(*edit))


def test_a_store_of_another_format_or_a_damaged_one_is_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="has format 99"):
        Store(tmp_path)
    (tmp_path / "runs.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match="damaged"):
        Store(tmp_path)
    assert (tmp_path / "runs.sqlite").read_bytes() == b"not a database" * 100
