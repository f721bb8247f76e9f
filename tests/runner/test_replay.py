"""What a saved run may differ by when it is trained again."""

import dataclasses
import random

import pytest

from stagebench import Arm
from stagebench.options import FIRST_TUNING_SEED, Options
from stagebench.runner.runs import Candidate, Result, StudyJob
from stagebench.runner.saving.replay import chosen_runs, disagreement
from tests.runner.tiny import bench_of, mlp, tiny_study

SAVED = Result(
    0.5, "native", "avx2", train_curve=[1.0, 0.6], first_losses=[2.0, 1.9], versions={"torch": "1"}
)
BY_SEED = [0.49, 0.5, 0.51]
ELSEWHERE = [{"isa": "neon"}, {"cpu": "another"}, {"versions": {"torch": "2"}}]


def problem(suspected=False, **changes):
    return disagreement(SAVED, lambda: dataclasses.replace(SAVED, **changes), BY_SEED, Options(), suspected)


def test_on_the_same_machine_every_figure_must_return():
    assert not problem()
    assert "the value 0.500001, not 0.5" in problem(value=0.500001)
    assert "training loss" in problem(train_curve=[1.0, 0.600001])
    assert problem(value=None) and problem(train_curve=[1.0])


@pytest.mark.parametrize("elsewhere", ELSEWHERE)
def test_elsewhere_rounding_may_grow_but_must_start_small(elsewhere):
    assert problem(value=0.51, **elsewhere)  # training went alike, so the metric has changed
    elsewhere = elsewhere | {"train_curve": [1.0, 0.601]}
    assert not problem(value=0.51, first_losses=[2.0, 1.9001], **elsewhere)
    assert problem(value=0.51, first_losses=[2.0, 1.91], **elsewhere)
    assert problem(value=0.53, **elsewhere)
    assert problem(suspected=True, value=0.51, **elsewhere)


@pytest.mark.parametrize(("shift", "least", "most"), [(0, 0, 0.02), (10, 0.98, 1)])
def test_a_noisy_script_is_judged_by_its_own_noise(shift, least, most):
    noise = random.Random(0)

    def run(mean):
        return Result(noise.gauss(mean, 1), "script", "")

    refusals = [bool(disagreement(run(0), lambda: run(shift), [], Options(), False)) for _ in range(1000)]
    assert least <= sum(refusals) / 1000 <= most


def test_the_chosen_run_is_a_compared_one_with_its_tuples():
    arm = Arm("a", mlp, grid={"betas": [(0.9, 0.99), (0.8, 0.9)]})
    best, other = (Candidate("a", {"betas": betas}) for betas in arm.grid["betas"])
    jobs = [StudyJob(best, 0), StudyJob(best, 1), StudyJob(Candidate("gone", {}), 0)]
    jobs += [StudyJob(other, FIRST_TUNING_SEED + n) for n in range(3)]
    results = {job.key: SAVED for job in jobs}
    assert list(chosen_runs(results, [arm], False)) == [(jobs[1], [0.5, 0.5])]
    assert [job.candidate for job, _ in chosen_runs(results, [arm], True)] == [best, other]


def test_a_study_resumes_on_another_instruction_set(tmp_path, monkeypatch):
    study = tiny_study(epochs=40)
    first = bench_of(study, engine="native", out=tmp_path, seeds=3)
    monkeypatch.setenv("STAGEBENCH_ISA", "baseline")
    resumed = bench_of(study, engine="native", out=tmp_path, seeds=4, resume=True)
    assert resumed["runtime"]["runs_reused"] == first["runtime"]["runs"]
