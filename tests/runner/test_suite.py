import copy
import json

import pytest

from stagebench import Arm, InputError, Study, Suite, audit
from stagebench.findings import audit_report
from stagebench.run import main
from tests.runner.tiny import read_report, tiny_study, write_study

SUITE = """
import dataclasses
from stagebench import Suite

one = study

def study(width=8):
    return Suite("both", [dataclasses.replace(one(w), name=f"w{w}") for w in (width, 2 * width)])
"""


def task(name, effect, higher=False):
    def run(seed, gain=0.0):
        value = 5 + 0.01 * ((seed * 7 + len(name) * 3 + bool(gain)) ** 2 % 11) + (gain if higher else -gain)
        return {"validation": value, "test": value}

    return Study(
        name, None, Arm("old", run=run), Arm("<new>", grid={"gain": [effect]}), higher_is_better=higher
    )


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    suite = Suite("three", [task("a", 1.0), task("b b", 2.0, higher=True), task("cc", -1.0)])
    return suite.run(out=tmp_path_factory.mktemp("results"), seeds=7, quiet=True)


def test_a_harm_on_one_task_is_in_the_verdict_the_table_and_the_pages(mixed):
    assert mixed.verdict == "mixed" and [s.verdict for s in mixed.studies.values()] == [
        "helps",
        "helps",
        "harms",
    ]
    page = (mixed.folder / "report.html").read_text()
    for text in (mixed.report["verdict"], str(mixed), page, (mixed.folder.parent / "index.html").read_text()):
        assert "significantly worse on cc, and better on a, b b" in text
    assert "<new>" not in page and 'href="b%20b/report.html"' in page and "claims nothing about other" in page
    assert (mixed.folder / "b b/report.html").is_file()
    assert mixed.report == json.loads((mixed.folder / "report.json").read_text())
    assert mixed.report["ideas"][0]["overall"]["per_task"]["cc"]["p_holm"] == 3 * 2 / 2**7


@pytest.mark.parametrize(
    ("path", "value", "code"),
    [
        (["practical_verdict"], "helps", "verdict"),
        (["ideas", 0, "overall", "p_value"], 0.9, "arithmetic"),
        (["ideas", 0, "overall", "iqm", "value"], 0.5, "arithmetic"),
        (["ideas", 0, "overall", "per_task", "cc", "p_holm"], 0.9, "arithmetic"),
        (["tasks", 1, "idea", "mean"], 9.0, "arithmetic"),
        (["tasks"], [], "type"),
        (["tasks", 0], None, "type"),
        (["ideas"], 3, "type"),
    ],
)
def test_audit_recomputes_a_suite(mixed, path, value, code):
    assert audit.main([str(mixed.folder / "report.json")]) == 0
    place = report = copy.deepcopy(mixed.report)
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    assert {finding.code for finding in audit_report(report) if finding.severity == "error"} == {code}


def test_the_command_plans_runs_and_resumes_a_suite(tmp_path, capsys):
    file, out = write_study(tmp_path / "suite.py", extra=SUITE), tmp_path / "out"
    command = [file, "--out", str(out), "--seeds", "2", "--set", "width=3", "epochs=1"]
    assert main([*command, "--dry-run"]) == 0
    assert "both: 16 runs, about" in capsys.readouterr().out and not out.exists()
    assert main(command) == 0
    first = read_report(out, "both")
    assert [(t["study"], t["protocol"]["epochs"]) for t in first["tasks"]] == [("w3", 1), ("w6", 1)]
    assert "underpowered" in {warning["code"] for warning in first["warnings"]}
    assert main([*command, "--resume"]) == 0
    again = read_report(out, "both")
    assert again["ideas"] == first["ideas"] and [t["runtime"]["runs_reused"] for t in again["tasks"]] == [
        8,
        8,
    ]
    assert main([*command, "--seeds", "auto"]) == 2 and "fixed number of seeds" in capsys.readouterr().err


def test_a_mistake_in_the_last_study_shows_before_the_first_trains(capsys):
    broken = tiny_study(name="last", idea=Arm("bad", lambda: 1 / 0))
    with pytest.raises(InputError, match=r"last: arm 'bad': .*ZeroDivisionError"):
        Suite("s", [tiny_study(), broken]).run(out=None, engine="eager")
    assert "training" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("studies", "message"),
    [
        ([], "list of studies"),
        (tiny_study(), "list of studies"),
        ([tiny_study(), tiny_study(name="Tiny")], "named 'tiny'"),
        ([tiny_study(), tiny_study(name="b", idea=[Arm("tanh"), Arm("x")])], "same ideas"),
    ],
)
def test_bad_suites_are_refused(studies, message):
    with pytest.raises(InputError, match=message):
        Suite("s", studies)
