"""Nothing is lost: kills, Ctrl-C, a full disk and a second process."""

import contextlib
import functools
import os
import resource
import signal
import time

import pytest

from bench.kills import kills, running
from stagebench.run import main
from stagebench.runner.saving.store import Store
from tests.runner.tiny import read_report, without_runtime, write_study


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def saved_runs(out):
    if not (out / "tiny").is_dir():
        return 0
    with contextlib.closing(Store(out / "tiny")) as store:
        return store.count()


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
