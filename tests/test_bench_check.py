import json
import re
from pathlib import Path

import pytest

from bench import check, document
from bench.results import Ratio, Results, baseline_path

SOURCE = "bench/test_peak.py::test_reference_model[{}]"


def results(**shares):
    return Results(
        {"isa": "avx2"}, {name: Ratio(v, None, None, SOURCE.format(name)) for name, v in shares.items()}
    )


def test_only_a_loss_that_repeats_counts():
    attempts, asked = (
        iter([results(MLP=0.64, GRU=0.4, LSTM=0.5), results(MLP=0.63, GRU=0.6), results(MLP=0.62)]),
        [],
    )
    changes = check.best_changes(
        results(MLP=0.8, GRU=0.6, LSTM=0.5), lambda tests: asked.append(tests) or next(attempts)
    )
    assert changes == pytest.approx({"MLP": -0.2, "GRU": 0, "LSTM": 0})
    assert [len(tests) for tests in asked] == [3, 2, 1]


def test_a_ratio_that_is_no_longer_measured_is_a_loss():
    assert check.best_changes(results(MLP=0.8), lambda tests: results()) == {"MLP": -1}


def test_a_baseline_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "later.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        Results.load(tmp_path / "later.json")


def test_the_performance_page_is_that_of_a_saved_baseline():
    text = (document.DOCS / "performance.md").read_text()
    isa = re.search(r"(\w+) kernels, an fp32", text)[1]
    assert text == document.page(Results.load(baseline_path(isa)))


def test_a_released_baseline_without_the_short_samples_still_gives_a_page():
    saved = Results.load(Path(__file__).with_name("released_baseline_v1.json"))
    assert "| the step alone, on one core |  |  |  |" in document.page(saved)


def test_a_saved_baseline_is_the_median_attempt(tmp_path, monkeypatch):
    attempts = iter([results(MLP=0.4, GRU=0.7), results(MLP=0.8, GRU=0.9), results(MLP=0.9, GRU=0.6)])
    monkeypatch.setattr(check, "measure", lambda tests: next(attempts))
    check.save(tmp_path / "mine.json")
    assert Results.load(tmp_path / "mine.json") == results(MLP=0.8, GRU=0.7)


def test_saving_keeps_an_existing_baseline(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "measure", lambda tests: results(MLP=0.8))
    check.save(tmp_path / "mine.json")
    monkeypatch.setattr(check, "measure", lambda tests: results(MLP=0.1))
    with pytest.raises(SystemExit, match="exists"):
        check.save(tmp_path / "mine.json")
    assert Results.load(tmp_path / "mine.json").ratios["MLP"].value == 0.8
