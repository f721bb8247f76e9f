"""Whether the five studies' results in bf16 lie within the spread of their fp32 seeds. It needs `--long`."""

import dataclasses
import importlib
import statistics

import pytest

from stagebench.studies import NAMES


@pytest.mark.parametrize("name", NAMES)
def test_bf16_within_the_spread_of_the_seeds(race, name, pytestconfig):
    """Each precision tunes for itself, as a user's study would."""
    if not pytestconfig.getoption("--long") and (race.timed or name != "joint_missingness"):
        pytest.skip("it takes twice the main job's time")
    define = importlib.import_module(f"stagebench.studies.{name}").study
    study, seeds = (define(), 8) if race.timed else (dataclasses.replace(define(), epochs=1), 2)
    exact, rounded = (
        study.run(out=None, seeds=seeds, quiet=True, precision=each) for each in ("fp32", "bf16")
    )
    shifts = []
    for pick in (lambda report: report["baseline"]["full"], lambda report: report["idea"]):
        before, after = (pick(each.report["bench_report"])["per_seed"] for each in (exact, rounded))
        shifts.append(abs(statistics.fmean(after) - statistics.fmean(before)) / statistics.stdev(before))
    race.record(
        f"{name}: shift of an arm's mean by rounding, in sd of its fp32 seeds", max(shifts), at_most=1
    )
    race.note(f"{name}: 1 if rounding leaves the verdict alone", exact.verdict == rounded.verdict)
