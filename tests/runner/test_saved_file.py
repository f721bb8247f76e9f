"""runs.sqlite: upgrades, earlier formats, damage, fresh starts, and folders that cannot hold it.

released/ has what stagebench 0.1.0 wrote for `run idea.py --seeds 2 --threads 1`, where idea.py is tiny.FILE.
"""

import contextlib
import errno
import fcntl
import json
import os
import shlex
import shutil
import sqlite3
from pathlib import Path

import pytest

from stagebench import InputError, __version__, audit
from stagebench.run import main
from stagebench.runner.runs import VERSIONS
from tests.runner.tiny import bench_of, read_report, tiny_study, without_runtime, write_study

RELEASED = Path(__file__).with_name("released")
SAVED = Path("results/tiny/runs.sqlite")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Returns what the command said on stderr."""
    monkeypatch.chdir(tmp_path)
    write_study(tmp_path / "idea.py")

    def run(*flags, status=0):
        assert main(["idea.py", "--seeds", "2", "--engine", "eager", *flags]) == status
        return capsys.readouterr().err

    return run


def runtime(out="results"):
    return read_report(Path(out))["bench_report"]["runtime"]


def figures(report):
    return without_runtime(report)["bench_report"]


def saved_runs(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return {job: json.loads(run) for job, run in database.execute("SELECT job, result FROM runs")}


def with_released_runs():
    SAVED.parent.mkdir(parents=True)
    shutil.copy(RELEASED / "runs.sqlite", SAVED)
    return saved_runs(SAVED)


def test_runs_outlive_an_upgrade_and_the_report_says_so(run, monkeypatch):
    torch_version = VERSIONS["torch"]
    run()
    monkeypatch.setitem(VERSIONS, "stagebench", "9.0")
    monkeypatch.setitem(VERSIONS, "torch", "9.1")
    said = run("--resume", "--seeds", "3")
    versions = {"stagebench": __version__, "torch": torch_version}
    assert runtime()["reused_from"] == [{"runs": 8, "versions": versions, "trusted": False}]
    for text in (
        said,
        read_report(Path("results"))["limitations"],
        SAVED.with_name("report.html").read_text(),
    ):
        assert (
            "8 of the 12 runs were trained with other versions" in text and f"torch {torch_version}" in text
        )
    run("--resume", "--seeds", "3")
    assert (runtime()["runs_reused"], runtime()["reused_from"][0]["runs"]) == (12, 8)


def test_format_1_opens_whole(run):
    released = with_released_runs()
    write_study(Path("idea.py"), ("nn.Tanh", "nn.GELU"))
    assert "trained again, seed 1 of arm 'tanh'" in run("--resume", status=2)
    write_study(Path("idea.py"))
    assert "add --resume" in run("--trust-saved", status=2)
    assert "(epochs: 2 -> 3) changed" in run("--resume", "--trust-saved", "--set", "epochs=3", status=2)
    assert SAVED.read_bytes() == (RELEASED / "runs.sqlite").read_bytes()

    assert "tiny: training" not in run("--resume")
    report = read_report(Path("results"))
    before = figures(json.loads((RELEASED / "report.json").read_text()))
    for part in ("baseline", "idea", "idea_sweep"):
        assert figures(report)[part] == before[part]
    migrated = saved_runs(SAVED)
    assert migrated.keys() == released.keys() and all(
        released[j].items() <= migrated[j].items() for j in released
    )
    assert saved_runs("results/tiny/set-aside/1/tiny/runs.sqlite") == released

    run("--resume", "--seeds", "3")
    assert runtime()["reused_from"] == [{"runs": 8, "versions": {"stagebench": "0.1.0"}, "trusted": False}]
    write_study(Path("idea.py"), ("nn.Tanh", "nn.GELU"))
    assert "the code changed" in run("--resume", "--trust-saved", status=2)


def test_study_run_can_take_runs_on_trust(run):
    with_released_runs()
    with contextlib.closing(sqlite3.connect(SAVED)) as database, database:  # as a script would have saved it
        database.execute(
            "UPDATE facts SET value = json_remove(value, '$.rows', '$.width') WHERE name = 'settings'"
        )
    study = tiny_study(protocol="stage2", grid={"lr": [0.01, 0.03]})  # whose targets have noise
    with pytest.raises(InputError, match="trust_saved=True"):
        bench_of(study, out="results", resume=True)
    assert bench_of(study, out="results", resume=True, trust_saved=True)["runtime"]["runs_reused"] == 8


def test_a_released_report_passes_the_audit_and_stays_in_the_index(run):
    assert audit.main([str(RELEASED / "report.json")]) == 0
    shutil.copytree(RELEASED, "results/earlier")
    Path("results/earlier/report.html").touch()
    run()
    assert "earlier/report.html" in Path("results/index.html").read_text()


def test_a_fresh_start_sets_the_runs_aside_and_its_line_leads_back(run):
    released = with_released_runs()
    assert "8 earlier runs is set aside in results/tiny/set-aside/1" in run("--set", "epochs=1")
    first = read_report(Path("results"))
    way_back = shlex.split(run().partition("again, give ")[2].splitlines()[0])
    run()
    assert runtime()["runs_reused"] == 0
    assert saved_runs("results/tiny/set-aside/1/tiny/runs.sqlite") == released
    run("--set", "epochs=1", *way_back)
    assert runtime(way_back[-1])["runs_reused"] == 8
    assert figures(read_report(Path(way_back[-1]))) == figures(first)


def test_runs_that_a_killed_process_left_in_the_log_are_set_aside_too(run):
    run()
    expected = saved_runs(SAVED)
    with contextlib.closing(sqlite3.connect(SAVED, isolation_level=None)) as database:
        rows = database.execute("DELETE FROM runs RETURNING *").fetchall()
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        database.executemany("INSERT INTO runs VALUES (?, ?, ?)", rows)
        shutil.copytree("results", "killed", ignore=shutil.ignore_patterns("*-shm"))
    assert Path("killed/tiny/runs.sqlite-wal").stat().st_size
    run("--out", "killed", "--set", "epochs=1")
    assert saved_runs("killed/tiny/set-aside/1/tiny/runs.sqlite") == expected


def test_a_study_that_fails_its_checks_leaves_the_saved_runs_in_place(run):
    run()
    before = saved_runs(SAVED)
    write_study(Path("idea.py"), ("nn.Tanh", "nn.Tanhh"))
    run(status=2)
    assert saved_runs(SAVED) == before


def damage(old, new):
    assert old in SAVED.read_bytes()
    SAVED.write_bytes(SAVED.read_bytes().replace(old, new))


@pytest.mark.parametrize("part", ["digit", "byte", "seed"])
def test_a_damaged_run_is_noticed_and_trained_again(run, part):
    run()
    whole = read_report(Path("results"))
    job, result = next(iter(saved_runs(SAVED).items()))
    value = repr(result["value"]).encode()
    if part == "seed":
        damage(job.encode() + b"{", b"[7" + job[2:].encode() + b"{")
    else:
        damage(value, value[:2] + (b"\xff" if part == "byte" else bytes([value[2] ^ 1])) + value[3:])
    assert "is damaged: 1 of its runs will be trained again" in run("--resume")
    assert runtime()["runs_reused"] == 7
    assert without_runtime(read_report(Path("results"))) == without_runtime(whole)


def test_a_damaged_record_of_the_study_is_refused(run):
    run()
    damage(b'"epochs": 2', b'"epochs": 3')
    assert "is damaged" in run("--resume", "--set", "epochs=3", status=2)


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_a_later_format_or_another_kind_of_file_is_left_alone(run, flags):
    SAVED.parent.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(SAVED)) as database:
        database.execute("PRAGMA user_version = 99")
    assert "has format 99" in run(*flags, status=2)
    SAVED.write_bytes(b"not a database" * 100)
    assert "damaged" in run(*flags, status=2)
    assert SAVED.read_bytes() == b"not a database" * 100


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_is_named(run, monkeypatch, code):
    def lock(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "lockf", lock)
    assert f"cannot lock files ({os.strerror(code)})" in run(status=2)


@pytest.mark.parametrize("locked", [SAVED.parent, SAVED])
def test_a_read_only_folder_or_file_is_named(run, locked):
    run()
    for path in (Path(), *SAVED.parents, SAVED):
        path.chmod(0o555 if path == locked else 0o777)
    study, user = tiny_study(), os.geteuid()
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        with pytest.raises(InputError, match=f"cannot write to {locked}: Permission denied"):
            bench_of(study, out="results")
    finally:
        os.seteuid(user)
        locked.chmod(0o777)
