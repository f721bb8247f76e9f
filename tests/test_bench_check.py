import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench import check, document
from bench.results import BASELINES, ROOT, Ratio, Results, baseline_path, find_baseline

RELEASED = Path(__file__).with_name("released_baseline_v1.json")
ZEN_3 = {"cpu": "AMD EPYC (family 25)", "model": "1", "isa": "avx2", "cores": "2", "python": "3.11.7"}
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


@pytest.mark.parametrize(
    ("text", "cause"), [(json.dumps({"format_version": 3}), "format version 3"), ('{"format_', "line 1")]
)
def test_an_unreadable_baseline_is_refused(tmp_path, text, cause):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit, match=f"other.json.*{cause}"):
        Results.load(tmp_path / "other.json")


def test_the_performance_page_is_that_of_a_saved_baseline():
    text = document.PAGE.read_text(encoding="utf-8")
    name = re.search(r"bench/baselines/(\S+json)", text)[1]
    assert text == document.page(Results.load(BASELINES / name))


def test_a_released_baseline_with_few_sections_gives_a_page():
    text = document.page(Results.load(RELEASED))
    assert "| MLP | 15 | 74.8% | 43.3× |  | 1.69× (JAX vmap per core) |" in text
    assert "| attention 32: against the fastest peer | 3.28 | at least 3 |" in text


def test_the_page_lists_each_missed_target_once():
    saved = Results.load(RELEASED)
    missed = ["a new kernel: time over Adam's", "MLP with Lion: time over Adam's"]
    saved.ratios = dict.fromkeys(missed, Ratio(1.5, None, 1.2, "bench/test_new.py::test_it"))
    results, losses = document.page(saved).split("## Where we lose")
    for name in missed:
        assert losses.count(f"| {name} | 1.5 | at most 1.2 |") == 1 and name not in results


@pytest.fixture
def baselines(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.results.BASELINES", tmp_path)
    monkeypatch.setattr(check, "this_machine", lambda: ZEN_3)
    monkeypatch.setattr(check, "measure", lambda tests: results(MLP=0.8))
    return tmp_path


def test_a_baseline_serves_one_cpu_model_and_instruction_set(baselines, capsys):
    with pytest.raises(SystemExit, match=r"no baseline for AMD EPYC.*model 1.*-m bench\.check --save"):
        check.main([])
    check.main(["--save"])
    check.main([])
    assert "None of 1 ratios has lost" in capsys.readouterr().out
    assert find_baseline(ZEN_3) == baselines / "amd-epyc-family-25-model-1-avx2.json"
    assert find_baseline(ZEN_3 | {"model": "17"}) is find_baseline(ZEN_3 | {"isa": "avx512"}) is None


def test_a_gpu_has_a_baseline_of_its_own(baselines, monkeypatch):
    def on_gpu(lead, time):
        ratios = {
            "MLP: against JAX, the steps alone": Ratio(lead, 1, None, "bench/test_gpu.py::test_it"),
            "MLP: against JAX": Ratio(lead, 1, None, "bench/test_gpu.py::test_it"),
            "blocks, in a CUDA graph: time": Ratio(time, None, 1.3, "bench/test_attention.py::test_it"),
        }
        return Results(ZEN_3, ratios)

    on_gpu(1.2, 1.0).save(baselines / "nvidia-h100.json")
    monkeypatch.setattr(check, "this_machine", lambda: ZEN_3 | {"gpu": "NVIDIA H100"})
    monkeypatch.setattr(check, "measure", lambda tests: on_gpu(1.3, 0.5))
    check.main([])
    monkeypatch.setattr(check, "measure", lambda tests: on_gpu(0.9, 1.2))
    with pytest.raises(
        SystemExit, match=r"baseline:\n  MLP: .* steps alone\n  blocks, in a CUDA graph: time$"
    ):
        check.main([])


def test_a_released_baseline_still_serves_its_own_cpu(baselines, monkeypatch):
    shutil.copy(RELEASED, baseline_path({"isa": "avx2"}))
    assert find_baseline(ZEN_3 | {"cpu": "Intel Xeon (family 6)"}) is None
    monkeypatch.setattr(check, "measure", lambda tests: results(**{"MLP: share of peak": 0.5}))
    with pytest.raises(SystemExit, match="Slower than the baseline:\n  MLP: share of peak"):
        check.main([])


SECTIONS = """
import os, pathlib

def test_first(race):
    race.record("first", len(os.listdir()))

def test_second(race):
    race.record("second", 2)
    assert pathlib.Path("mended").exists()

def test_third(race):
    if not pathlib.Path("mended").exists():
        os._exit(9)

def test_that_times_nothing():
    raise AssertionError
"""


def test_a_stopped_run_keeps_what_passed_and_goes_on(tmp_path):
    def bench():
        command = [sys.executable, "-m", "pytest", "-p", "bench.conftest", "-o", f"pythonpath={ROOT}"]
        finished = subprocess.run(
            [*command, f"--ratios={path}"], cwd=tmp_path, capture_output=True, text=True
        )
        return finished.returncode, finished.stdout, Results.load(path)

    path = tmp_path / "bench.json"
    (tmp_path / "test_sections.py").write_text(SECTIONS)
    status, _, stopped = bench()
    assert (status, list(stopped.ratios)) == (9, ["first"])

    (tmp_path / "mended").touch()
    status, _, whole = bench()
    assert (status, len(whole.sections), list(whole.ratios)) == (0, 3, ["first", "second"])
    assert whole.ratios["first"] == stopped.ratios["first"]

    whole.machine["code"] = "other"
    whole.save(path)
    _, said, again = bench()
    assert "changed: code" in said and again.ratios["first"] != whole.ratios["first"]
    assert Results.load(tmp_path / "bench.old.json") == whole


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
