import errno
import json
import math
import os
import re
from importlib.resources import files
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagebench.findings.fields import ERROR_CODES
from stagebench.report.files import write_index, write_report
from stagebench.report.page import report_page
from stagebench.report.prose import FILES
from stagebench.report.schema import MechanismSignature, SweepEntry, json_schema
from tests.report.outcomes import MACHINE, arm, full_outcome, outcome

SCHEMA = json.loads(files("stagebench.report").joinpath("report.schema.json").read_text())


def strict_json(path):
    return json.loads(path.read_text(encoding="utf-8"), parse_constant=pytest.fail)


def test_the_shipped_schema_is_current():
    assert json_schema() == SCHEMA, (
        "run python -m stagebench.report.schema > stagebench/report/report.schema.json"
    )


@pytest.mark.parametrize("study", [outcome(), outcome(1), outcome(protocol="stage2"), full_outcome()])
def test_the_files_follow_the_schema(tmp_path, study):
    write_report(*study, tmp_path)
    report = strict_json(tmp_path / "report.json")
    jsonschema.validate(report, SCHEMA)
    assert strict_json(tmp_path / "bench_report.json") == report["bench_report"]
    assert sorted(os.listdir(tmp_path)) == sorted(FILES)
    assert report["bench_report"]["bench_version"] == 1
    assert '<meta name="bench_version" content="1">' in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert ("controls" in report["bench_report"]) == bool(study.arms.controls)
    del report["bench_report"]["comparison"]["p_value"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report, SCHEMA)


def test_a_win_is_worded_from_its_figures():
    study = outcome(protocol="stage2")
    report = study.report
    assert (report.worked, report.system_verdict) == (True, "worked")
    assert (report.mechanism_ok, report.confidence) == (1, 10)
    assert report.bench_report.idea.std == pytest.approx(np.std(study.arms.ideas[0].per_seed))
    assert report.bench_report.mechanism_signature.observed == {"dead": 0.25, "each": [0, 1, 2]}
    for part in (
        "beats",
        f"{np.mean(study.arms.baseline.per_seed):.4g}",
        "8 of 8",
        "p = 0.0081",
        "was confirmed",
    ):
        assert part in report.verdict
    assert "tunes on the test metric" in report.limitations


def test_only_runtime_varies_between_runs():
    baseline = arm("relu", 0.4, seed=1, engine="eager", engine_note="a hook")
    slower = outcome(baseline=baseline, machine=MACHINE | {"isa": "neon", "threads": 1, "wall_s": 9.0})
    first, second = (study.report.to_dict() for study in (outcome(), slower))
    assert first["bench_report"].pop("runtime") != second["bench_report"].pop("runtime")
    assert first == second


def test_ideas_and_controls_are_two_corrected_families():
    study = full_outcome()
    bench = study.report.bench_report
    assert (bench.comparison.p_holm, bench.comparison.alpha) == (2 * bench.comparison.p_value, 0.01)
    assert [(look.n_pairs, look.clear) for look in bench.protocol.looks] == [(8, False), (16, False)]
    noise = bench.controls[1].comparison
    assert noise.delta_mean == pytest.approx(bench.idea.mean - bench.controls[1].mean)
    assert (noise.p_holm, noise.alpha, noise.system_worked) == (2 * noise.p_value, 0.05, True)


def test_a_diverged_run_is_null_and_lowers_the_confidence(tmp_path):
    signature = MechanismSignature(prediction="", observed={"gain": math.inf}, confirmed=False)
    write_report(
        *outcome(ideas=[arm("gelu", 0.3, per_seed=[math.nan] + [0.1] * 7, mechanism_signature=signature)]),
        tmp_path,
    )
    report = strict_json(tmp_path / "report.json")
    bench = report["bench_report"]
    assert bench["idea"]["per_seed"][0] is bench["idea"]["mean"] is bench["comparison"]["delta_mean"] is None
    assert [warning["code"] for warning in bench["warnings"]] == ["diverged"]
    assert (report["worked"], report["confidence"]) == (False, 9)


@pytest.mark.parametrize("failing_file", range(len(FILES)))
def test_a_full_disk_leaves_the_earlier_report_whole(tmp_path, monkeypatch, failing_file):
    write_report(*outcome(), tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    calls = iter(range(len(FILES)))

    def fsync(_):
        if next(calls) == failing_file:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        write_report(*full_outcome(), tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_page_has_every_part_and_fetches_nothing():
    study = full_outcome()
    page = report_page(*study)
    headings = re.findall(r"<h2>(.*?)</h2>", page)
    assert headings[:7] == [
        "Paired seeds",
        "Difference against the margin",
        "Sweeps",
        "Training loss",
        "Validation MSE",
        "Difference over training",
        "Warnings",
    ]
    assert {"Controls", "Signature of gelu", "Math check", "Arms and costs"} < set(headings)
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", page)
    paired = ElementTree.fromstring(re.search(r"<svg.*?</svg>", page, re.DOTALL)[0])
    heights = [float(dot.get("cy")) for dot in paired.iter("circle") if dot.get("class") == "arm1"]
    assert np.corrcoef(heights, study.arms.ideas[0].per_seed)[0, 1] < -0.999


def test_users_text_stays_text(tmp_path):
    text = '"><script>alert(1)</script>{{ 7 * 7 }}\udcff'
    cfg = {"lr": 0.1, text: text}
    idea = arm(
        text,
        0.3,
        best_cfg=cfg,
        sweep=[SweepEntry.of(cfg, [1.0])],
        engine_note=text,
        mechanism_signature=MechanismSignature(prediction=text, observed={text: [text]}, confirmed=True),
    )
    fields = dict.fromkeys(("study", "track", "model", "metric", "how_to_run", "limits"), text)
    write_report(*outcome(ideas=[idea], **fields), tmp_path / "a #1")
    for page in (tmp_path / "a #1" / "report.html", write_index(tmp_path)):
        html = page.read_text(encoding="utf-8")
        assert "<script" not in html
        assert "&lt;script&gt;alert(1)&lt;/script&gt;{{ 7 * 7 }}" in html


def test_the_index_lists_reports_and_skips_other_folders(tmp_path):
    for name in ("b", "a #1"):
        write_report(*outcome(), tmp_path / name)
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "report.html").touch()
    links = re.findall(r'href="(.*?)"', write_index(tmp_path).read_text(encoding="utf-8"))
    assert links == ["a%20%231/report.html", "b/report.html"]


ANY_VALUES = st.lists(st.floats(width=32) | st.floats(-1, 1) | st.none(), min_size=8, max_size=8)


@settings(max_examples=60)
@given(ANY_VALUES, ANY_VALUES, st.sampled_from([0, 1e-3, None]))
def test_any_values_give_a_consistent_report_and_charts_inside_their_frames(first, second, lr):
    def made(name, values):
        return arm(
            name,
            1,
            per_seed=values,
            best_cfg={"lr": lr},
            sweep=[SweepEntry.of({"lr": lr}, values[:2])],
            train_curves=[values, values[:1], []],
            validation_curves=[values[:1]],
        )

    study = outcome(baseline=made("a", first), ideas=[made("b", second)])
    report = study.report
    assert not {warning.code for warning in report.bench_report.warnings} & set(ERROR_CODES)
    coordinates = re.findall(r' (?:c[xy]|[xy][12]?)="(.*?)"', report_page(*study))
    assert all(0 <= float(coordinate) <= 380 for coordinate in coordinates)
