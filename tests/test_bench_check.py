import json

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
    pages = [document.page(Results.load(path)) for path in baseline_path("any").parent.glob("*.json")]
    assert (document.DOCS / "performance.md").read_text() in pages
