"""What the last release stored still opens: reports of revision 1, a suite's, and runs of format 2.

released/format_2.zip has idea.py, and what `run idea.py --seeds 2` and BUILT_IN with `--compiled` wrote.
"""

import json
import shlex
import zipfile
from pathlib import Path

import pytest

from stagebench import audit, export
from stagebench.run import main
from tests.runner.test_saved_file import RELEASED, saved_runs
from tests.runner.tiny import read_report

BUILT_IN = shlex.split("joint_missingness --seeds 1 --set epochs=1 lr=0.01 wd=0 n_train=64")
RESULTS = Path("results")


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(RELEASED / "format_2.zip") as archive:
        archive.extractall()


def advice(capsys):
    return shlex.split(capsys.readouterr().err.partition(". Add ")[2].partition(" to bring them back")[0])


@pytest.mark.parametrize("folder", ["earlier", "earlier/copied", "joint_missingness"])
def test_their_reports_pass_the_audit_and_export(folder, tmp_path):
    assert audit.main([str(RESULTS / folder / "report.json")]) == 0
    for kind in ("latex", "csv", "curves", "svg", "tensorboard"):
        assert export.main([str(RESULTS / folder), "--format", kind, "--out", f"exported.{kind}"]) == 0


def test_a_built_in_study_comes_back_with_its_protocol_and_still_trains_as_it_did(capsys):
    before = read_report(RESULTS, "joint_missingness")["bench_report"]
    assert main([*BUILT_IN, "--resume"]) == 2
    assert advice(capsys) == ["--protocol", "stage2"]
    for flags, reused in ((["--resume"], 2), (["--resume"], 2), ([], 0)):
        assert main([*BUILT_IN, "--protocol", "stage2", *flags]) == 0
        bench = read_report(RESULTS, "joint_missingness")["bench_report"]
        assert bench["runtime"]["runs_reused"] == reused
        for key in ("per_seed_diffs", "p_value", "margin"):
            assert bench["comparison"][key] == pytest.approx(before["comparison"][key], abs=1e-5)


def test_each_changed_default_is_named_by_the_flag_that_restores_it(capsys):
    before = {task: saved_runs(RESULTS / "earlier" / task / "runs.sqlite") for task in ("copied", "hooked")}
    command, told = ["idea.py", "--seeds", "2", "--resume"], []
    while main([*command, *told]) == 2:
        flags = advice(capsys)
        assert flags
        told += flags
    assert shlex.join(told) == "--engine eager --set copy_init=true epochs=12 --set select=best"
    assert "4 runs will be trained again, to score them on blocks" in capsys.readouterr().err
    for task, runs in before.items():
        now = saved_runs(RESULTS / "earlier" / task / "runs.sqlite")
        assert saved_runs(RESULTS / "earlier" / task / "set-aside/1" / task / "runs.sqlite") == runs
        tuning = {job: run["value"] for job, run in runs.items() if json.loads(job)[0] > 1}
        assert tuning and tuning.items() <= {job: run["value"] for job, run in now.items()}.items()
        assert read_report(RESULTS / "earlier", task)["bench_report"]["runtime"]["runs_reused"] >= 4
    assert main([*command, *told]) == 0 and ": training" not in capsys.readouterr().err
