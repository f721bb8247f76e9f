import contextlib
import csv
import io
import json
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt
from torch import nn

from stagebench import Arm, Splits, Suite, Track, compare, export
from stagebench.exporting.folder import read_report, saved_runs
from stagebench.exporting.panels import panels_of
from stagebench.report.files import write_report
from stagebench.runner.saving.store import RUNS, Store
from tests.report import outcomes
from tests.runner.tiny import mlp, mse, tiny_study

RELEASED = Path(__file__).parents[1] / "runner/released"
FORMATS = ("latex", "markdown", "csv", "curves", "pdf", "svg")
HOSTILE = ["=SUM(A1);@x", "[λ] *a* _b_ & 5% $c$ #1", '\\input{x}^~ <b>|"`--" www.a.org 猫']


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    """Its first study is tuned, and has hostile names, a further metric and a control."""
    out = tmp_path_factory.mktemp("results")
    first = tiny_study(
        name="a_1",
        baseline=Arm(HOSTILE[0], mlp),
        idea=Arm(HOSTILE[1], lambda: mlp(nn.Tanh)),
        controls=[Arm(HOSTILE[2], lambda: mlp(nn.GELU))],
        grid={"lr": [0.001, 0.05]},
        metrics={"mae": lambda model, x, y: (model(x) - y).abs().mean()},
        eval_every=1,
    )
    studies = [first, tiny_study(name="b")]
    return Suite("both", studies).run(engine="eager", out=out, seeds=6, controls=True, quiet=True).folder


@pytest.fixture
def run(capsys):
    def run(folder, kind=None, *flags):
        return export.main(
            [str(folder), *(["--format", kind] if kind else []), *map(str, flags)]
        ), *capsys.readouterr()

    return run


def bench_in(folder):
    return json.loads((folder / "report.json").read_text())["bench_report"]


def records(text):
    return list(csv.DictReader(io.StringIO(text)))


def shown_rows(markdown):
    """The cells as a reader sees them. Any markup that a name caused fails."""
    rows = []
    for token in MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)[:-3]:
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            assert {child.type for child in token.children} <= {"text", "strong_open", "strong_close"}
            rows[-1].append("".join(child.content for child in token.children))
    return rows


def numbers(cells):
    return [float(number) for number in re.findall(r"[+-]?\d[\d.]*(?:e[+-]\d+)?", " ".join(cells))]


def test_the_table_has_the_reports_figures_and_names(run, suite):
    bench = bench_in(suite / "a_1")
    header, baseline, idea, _, control = shown_rows(run(suite / "a_1", "markdown")[1])
    assert header == ["Arm", "loss ↓", "mae", "Difference", "95% interval", "p", "Verdict"]
    assert [baseline[0], idea[0], control[0]] == HOSTILE
    for row, arm, c in (
        (idea, bench["idea"], bench["comparison"]),
        (control, bench["controls"][0], bench["controls"][0]["comparison"]),
    ):
        mae = arm["metrics"]["mae"]
        expected = [
            arm["mean"],
            arm["std"],
            mae["mean"],
            mae["std"],
            c["delta_mean"],
            *c["ci95"],
            c["p_value"],
        ]
        assert numbers(row[1:]) == pytest.approx(expected, abs=5e-4)


def test_a_suites_table_has_the_corrected_p_and_the_overall_figures(run, suite):
    overall = json.loads((suite / "report.json").read_text())["ideas"][0]["overall"]
    rows = shown_rows(run(suite, "markdown")[1])
    assert [rows[1][0], rows[4][0]] == ["a_1: loss ↓", "b: loss ↓"]
    for row, comparison in zip((rows[3], rows[6]), overall["per_task"].values(), strict=True):
        assert float(row[4]) == pytest.approx(comparison["p_holm"], rel=5e-3)
    iqm, chance = overall["iqm"], overall["probability_of_improvement"]
    assert numbers(rows[8][1:4]) == pytest.approx([100 * v for v in (iqm["value"], *iqm["ci95"])], abs=0.051)
    assert numbers(rows[10][1:]) == pytest.approx(
        [100 * v for v in (chance["value"], *chance["ci95"])], abs=0.51
    )
    assert (float(rows[8][4]), rows[8][5]) == (
        pytest.approx(overall["p_value"], rel=5e-3),
        overall["verdict"],
    )


@pytest.mark.parametrize("level", [3e-12, 4e-5, 0.9, 52_000, 7e15])
def test_figures_of_any_size_keep_their_digits(run, tmp_path, level):
    made = outcomes.outcome(baseline=outcomes.arm("a", level), ideas=[outcomes.arm("b", 0.8 * level, seed=1)])
    write_report(*made, tmp_path)
    idea = made.report.bench_report.idea
    mean, std = numbers(shown_rows(run(tmp_path, "markdown")[1])[2][1:2])
    assert (mean, std) == (pytest.approx(idea.mean, rel=5e-3), pytest.approx(idea.std, rel=0.05))
    assert not re.search(r"\de[+-]", run(tmp_path)[1].partition("toprule")[2])


def test_a_diverged_run_is_counted_and_a_report_alone_gives_its_figures(run, tmp_path):
    write_report(*outcomes.outcome(ideas=[outcomes.arm("b", 0.3, per_seed=[None, *[0.1] * 7])]), tmp_path)
    assert shown_rows(run(tmp_path, "markdown")[1])[2][1:4] == ["1 of 8 diverged", "", ""]
    status, out, err = run(tmp_path, "svg")
    assert (status, "learning rate" in out, "epoch" in out, "curves are left out" in err) == (
        0,
        True,
        False,
        True,
    )


def test_latex_has_names_as_text(run, suite):
    _, out, err = run(suite / "a_1")
    assert r"{[}\ensuremath{\lambda}{]} {*}a{*} \_b\_ \& 5\% \$c\$ \#1 & $" in out
    assert r"\input" not in out and "猫" in err


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(run, suite, tmp_path):
    body = run(suite / "a_1")[1] + run(suite)[1]
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    command = ["pdflatex", "-draftmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stdout


def test_the_csv_has_every_run_and_gives_compare_the_reports_verdict(run, suite, tmp_path, capsys):
    bench, runs = bench_in(suite / "a_1"), records(run(suite, "csv")[1])
    assert len(runs) == sum(bench_in(suite / task)["runtime"]["runs"] for task in ("a_1", "b"))
    own = [row for row in runs if row["arm"] == "'=SUM(A1);'@x"]
    for trial in bench["baseline"]["sweep"]:
        tuning = [
            r for r in own if r["split"] == "validation" and float(r["config.lr"]) == trial["cfg"]["lr"]
        ]
        assert [float(row["value"]) for row in tuning] == trial["per_seed"]
    compared = [float(row["metrics.mae"]) for row in own if row["compared"] == "true"]
    assert compared == bench["baseline"]["full"]["metrics"]["mae"]["per_seed"]
    run(suite, None, "--out", path := tmp_path / "new" / "runs.csv")
    compare.main([str(path), "--where", "task=b", "--where", "compared=true", "--json", "--lower-is-better"])
    assert json.loads(capsys.readouterr().out) == bench_in(suite / "b")["comparison"]


def test_each_run_names_the_split_that_it_was_scored_on(run, tmp_path):
    def make_data(seed):
        return Splits(*((x, x[:, :1]) for x in torch.randn(27, 3).split([16, 5, 6])))

    teacher = Arm("teacher", mlp, grid={"lr": [0.01, 0.1]})
    study = tiny_study(
        track=Track("rows", make_data, mse, metric=lambda model, x, y: len(x), higher_is_better=False),
        idea=Arm("student", lambda: mlp(), source=teacher),
    )
    for protocol, of_teacher in (("strict", "validation"), ("stage2", "test")):
        folder = study.run(
            engine="eager", out=tmp_path / protocol, seeds=2, protocol=protocol, quiet=True
        ).folder
        runs = records(run(folder, "csv")[1])
        assert {row["split"] for row in runs if row["arm"] == "teacher"} == {of_teacher}
        assert {(row["split"], float(row["value"])) for row in runs} <= {("validation", 5), ("test", 6)}


def test_the_curves_average_to_the_reports(run, suite):
    points = [
        p
        for p in records(run(suite / "a_1", "curves")[1])
        if (p["arm"], p["compared"]) == (HOSTILE[1], "true")
    ]
    curve = bench_in(suite / "a_1")["idea"]["curve"]
    assert curve["steps"] == [1, 2, 3, 4] and sum(point["curve"] == "train" for point in points) == 6 * 2
    for step, mean in zip(curve["steps"], curve["validation"], strict=True):
        own = [point for point in points if point["step"] == str(step)]
        assert {float(point["epoch"]) for point in own} == {step / 2}
        assert sum(float(point["value"]) for point in own) / 6 == pytest.approx(mean)


def test_the_figures_are_the_pages_and_keep_names_as_text(run, suite, tmp_path):
    folder = suite / "a_1"
    page, panels = (folder / "report.html").read_text(), panels_of(folder, read_report(folder))
    assert len(panels) == 5
    for _, points in (line for panel in panels for line in panel.chart.lines):
        assert "".join(f"{x},{y} " for x, y in points) in page
    texts = {text.text for text in ElementTree.fromstring(run(folder, "svg")[1]).iterfind(".//{*}text")}
    assert {*HOSTILE[:2], "test loss", "idea − baseline on validation"} <= texts
    run(suite, None, "--out", tmp_path / "suite.pdf")
    assert re.search(rb"/Count (\d+)", (tmp_path / "suite.pdf").read_bytes())[1] == b"3"


def test_a_released_folder_is_exported_and_left_as_it_is(run, tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "tiny")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for kind in FORMATS:
        assert run(folder, kind, "--out", tmp_path / kind) == (0, "", "")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    runs = records((tmp_path / "csv").read_text())
    compared = [float(row["value"]) for row in runs if (row["arm"], row["compared"]) == ("tanh", "true")]
    assert (len(runs), compared) == (8, bench_in(folder)["idea"]["per_seed"])
    assert r"relu & $0.451 \pm 0.085$" in (tmp_path / "latex").read_text()
    assert run(folder / "report.json", "pdf")[2] == f"note: wrote {folder / 'figures.pdf'}\n"


def test_a_study_that_is_still_running_gives_the_runs_so_far(run, suite, tmp_path):
    saved = shutil.copytree(suite / "b", tmp_path / "copy")
    with contextlib.closing(Store(saved)) as old, contextlib.closing(Store(tmp_path / "b")) as store:
        store.write({}, old.read(RUNS), afresh=True)
        assert (tmp_path / "b/runs.sqlite-wal").stat().st_size
        assert len(records(run(tmp_path / "b", "csv")[1])) == 12
        assert "--resume" in run(tmp_path / "b")[2]


def test_runs_that_are_damaged_or_of_another_attempt_are_announced(run, suite, tmp_path):
    folder = shutil.copytree(suite / "b", tmp_path / "b")
    with contextlib.closing(Store(folder)) as store:
        key, result = next(iter(store.read(RUNS).items()))
        store.write({}, {key: result | {"value": 9.0}})
    with contextlib.closing(sqlite3.connect(folder / "runs.sqlite")) as database, database:
        database.execute("UPDATE runs SET checksum = '' WHERE rowid = 2")
    _, out, err = run(folder, "csv")
    assert [row["compared"] for row in records(out)].count("true") == 10
    assert "1 of its runs are left out" in err and "2 of the runs that the report compares" in err


def test_bad_input_is_named_and_costs_no_file(run, suite, tmp_path):
    folder = shutil.copytree(suite / "b", tmp_path / "b")
    (earlier := tmp_path / "runs.csv").write_text("earlier")

    def refusal(*arguments):
        status, out, err = run(*arguments)
        assert (status, out, earlier.read_text()) == (2, "", "earlier")
        return err

    assert "is not a folder" in refusal(tmp_path / "nothing")
    assert f"choose from {folder}" in refusal(tmp_path)
    assert "would replace" in refusal(folder, "csv", "--out", folder / "runs.sqlite")
    assert "cannot write" in refusal(folder, "csv", "--out", folder)
    (folder / "runs.sqlite").write_text("no database" * 100)
    assert f"{folder}/runs.sqlite is damaged" in refusal(folder, "csv", "--out", earlier)
    (folder / "report.json").write_text('{"worked": true}')
    assert "no report that this stagebench reads" in refusal(folder, "csv", "--out", earlier)


def test_the_command_needs_no_torch():
    script = (
        f"import sys; from stagebench.__main__ import main; assert main(['export', {str(RELEASED)!r}]) == 0; "
        "assert not {'torch', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_tensorboard_reads_each_runs_curves_by_step_and_a_second_export_replaces_them(suite, run, tmp_path):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    for _ in range(2):
        assert run(suite, "tensorboard", "--out", tmp_path / "logs")[0] == 0
    events = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "logs")).Reload()
    saved = saved_runs(suite / "b", read_report(suite / "b"))
    assert len([name for name in events.Runs() if name.startswith("compared/a_1/")]) == 3 * 6
    assert len([name for name in events.Runs() if "/b/" in name]) == len(saved)
    result = next(each.result for each in saved if (each.arm, each.seed) == ("tanh", 3))
    train, validation = (events.Scalars("compared/b/tanh/seed 3", tag) for tag in ("train", "validation"))
    assert [point.step for point in train] == [1, 2, 3, 4] and [point.step for point in validation] == [2, 4]
    assert [point.value for point in train] == pytest.approx(result["first_losses"])
    assert [point.value for point in validation] == pytest.approx(result["validation_curve"])
    assert {path.name for path in tmp_path.iterdir()} == {"logs"}
    assert run(suite, "tensorboard", "--out", suite / "b/report.html")[0] == 2
