"""Verdicts that would mislead, and the settings that make a budget fair."""

import csv
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Arm, InputError, Study, digits_track, export
from stagebench.findings import audit_report
from stagebench.options import Options
from stagebench.runner.dry_run import plan_table
from stagebench.runner.printout import as_text
from tests.runner.tiny import bench_of, mlp, mse, tiny_study, without_runtime

linear = functools.partial(nn.Linear, 3, 1)


def result_of(study, **options):
    return study.run(**{"out": None, "quiet": True, "seeds": 2} | options)


def codes(result):
    return {warning["code"] for warning in result.report["bench_report"]["warnings"]}


def constant(name, level):
    return Arm(name, run=lambda seed: dict.fromkeys(("validation", "test"), level + 1e-4 * (seed % 3)))


def test_augmentation_at_three_epochs_is_still_improving():
    def shifted(model, x, y):
        moved = torch.where(torch.rand(len(x), 1) < 0.5, x.roll(1, 1), x)
        return F.cross_entropy(model(moved), y)

    def model():
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    arms = Arm("plain", model), Arm("shift", loss=shifted)
    result = result_of(Study("short", digits_track(), *arms, epochs=3, grid={"lr": [0.003]}), seeds=4)
    assert "still_improving" in codes(result) and "not clearly levelled off" in result.report["verdict"]
    assert "Difference over training" in result._repr_html_()
    released = result.report  # reports of version 1 have no curves
    del released["bench_report"]["idea"]["curve"], released["bench_report"]["baseline"]["full"]["curve"]
    assert any("best at its last epoch" in finding.message for finding in audit_report(released))


def test_a_study_that_has_levelled_off_is_not():
    study = tiny_study(
        baseline=Arm("a", linear), idea=Arm("b", optimizer="sgd"), epochs=60, grid={"lr": [0.05]}
    )
    assert "still_improving" not in codes(result_of(study))


def test_one_rate_against_another_is_untuned_and_spends_nothing_on_tuning():
    result = result_of(tiny_study(idea=Arm("fast", grid={"lr": [0.01]}), grid={"lr": [1e-4]}))
    bench = result.report["bench_report"]
    assert "untuned" in codes(result) and "tuned baseline" not in result.report["verdict"]
    assert "an arm was not tuned" in result.report["verdict"]
    assert (bench["runtime"]["runs"], bench["protocol"]["tuning_seeds"]) == (4, [])
    assert bench["protocol"]["grids"] == {"baseline": {"lr": [1e-4]}, "idea": {"lr": [0.01]}}


def test_a_margin_wider_than_the_room_left():
    study = Study("acc", None, constant("a", 0.994), constant("b", 0.9998), higher_is_better=True)
    result = result_of(study, seeds=3, protocol="stage2")
    assert result_of(study, seeds=3).verdict == "inconclusive"
    assert result.verdict == "no_effect" and "wide_margin" in codes(result)
    assert "exceeds the room left" in result.report["verdict"]


def test_the_headline_ranks_all_ideas_and_twins_are_noticed():
    ideas = [constant("Lion", 1.0), constant("Muon", 0.5), constant("Twin", 0.5)]
    result = result_of(Study("s", None, constant("Adam", 1.0), ideas, higher_is_better=False), seeds=7)
    assert (result.verdict, result.report["worked"]) == ("no_effect", False)  # still the first idea's
    assert "Muon (0.5001) beats it; Twin (0.5001) beats it; Lion (1) is within 2%" in result.report["verdict"]
    assert str(result).startswith("s: Muon helps, Twin helps, Lion no_effect")
    messages = [
        w["message"] for w in result.report["bench_report"]["warnings"] if w["code"] == "identical_arms"
    ]
    assert any("the idea Muon and the idea Twin" in message for message in messages)


def test_the_arms_times_fit_in_the_study_s_and_the_model_is_named_by_its_class():
    bench = bench_of(tiny_study(epochs=50), engine="native", threads=1, seeds=8)
    assert 0 < sum(bench["runtime"]["arm_wall_s"].values()) <= bench["runtime"]["wall_s"]
    assert bench["model"] == "Sequential"


def test_eval_every_metrics_and_the_steps_to_the_target():
    metrics = {"twice": lambda model, x, y: 2 * mse(model, x, y)}
    idea = Arm("longer", epochs=5)
    bench = bench_of(tiny_study(idea=idea, eval_every=3, metrics=metrics, grid={"lr": [0.003]}))
    short, long = bench["baseline"]["full"], bench["idea"]
    assert (short["curve"]["steps"], long["curve"]["steps"]) == ([3, 4], [3, 6, 9, 10])
    assert (short["curve"]["steps_to_target"], long["curve"]["steps_to_target"]) == (4, 6)
    assert (short["best_epochs"], long["best_epochs"]) == ([2, 2], [5, 5])
    assert long["metrics"]["twice"]["per_seed"] == pytest.approx([2 * value for value in long["per_seed"]])
    runtime = bench["runtime"]
    assert runtime["flops_to_target"]["idea"] == 6 * runtime["flops_per_step"]["idea"]
    assert runtime["training_flops"]["idea"] == 2.5 * runtime["training_flops"]["baseline"]
    assert bench["protocol"]["arm_epochs"] == {"idea": 5}
    assert "unequal_cost" in {warning["code"] for warning in bench["warnings"]}


@pytest.mark.parametrize("engine", ["eager", "native"])
def test_a_batch_size_in_a_grid_is_the_study_s_own(engine):
    def sweep(**changes):
        return bench_of(tiny_study(protocol="stage2", **changes), engine=engine)["idea_sweep"]

    alone = [sweep(batch_size=size)[0]["per_seed"] for size in (4, 32)]
    tuned = sweep(grid={"lr": [0.01], "batch_size": [4, 32]})
    assert [trial["per_seed"] for trial in tuned] == alone and alone[0] != alone[1]
    with pytest.raises(InputError, match="batch_size must be a whole number"):
        sweep(grid={"batch_size": [4, 0.5]})


def test_a_batch_size_that_a_function_names_reaches_it_and_changes_the_batches_too():
    seen = []
    idea = Arm("ghost", lambda batch_size: seen.append(batch_size) or mlp(), grid={"batch_size": [4]})
    expected = bench_of(tiny_study(batch_size=4))["baseline"]["full"]["per_seed"]
    assert bench_of(tiny_study(idea=idea))["idea"]["per_seed"] == expected and set(seen) == {4}


@pytest.mark.parametrize(
    ("budget", "count", "last", "words"),
    [
        ({"epochs": 25}, 25, 50, "25 epochs"),
        ({"epochs": 200}, 25, 400, "200 epochs"),
        ({"epochs": 200, "eval_every": 2}, 200, 400, "200 epochs"),
        ({"epochs": None, "steps": 101}, 25, 101, "101 steps"),
        ({"idea": Arm("own", steps=7)}, 7, 7, "2 epochs (own: 7 steps)"),
    ],
)
def test_a_given_budget_is_kept_and_named_and_a_run_is_validated_25_times_at_most(budget, count, last, words):
    report = result_of(tiny_study(**budget)).report
    steps = report["bench_report"]["idea"]["curve"]["steps"]
    assert (len(steps), steps[-1]) == (count, last) and steps == sorted(set(steps)) and steps[0] <= 4
    assert f"after {words}" in report["verdict"] and "budgets_tried" not in report["bench_report"]["protocol"]


def test_a_budget_that_never_suffices_gives_no_verdict():
    slow = {"optimizer": "sgd", "grid": {"lr": [1e-6]}}
    arms = {"baseline": Arm("slow", linear, **slow), "idea": Arm("less slow", grid={"lr": [2e-6]})}
    result = result_of(tiny_study(**arms, epochs=None), seeds=6)
    bench = result.report["bench_report"]
    assert (result.verdict, bench["comparison"]["withheld"]) == ("inconclusive", "not_levelled")
    assert bench["comparison"]["p_value"] < 0.05 and bench["protocol"]["budgets_tried"][::7] == [50, 6400]
    assert "had not levelled off" in result.report["verdict"] and not audit_errors(result)


def audit_errors(result):
    return [finding for finding in audit_report(result.report) if finding.severity == "error"]


def one_cycle(model, lr, steps):
    optimizer = torch.optim.Adam(model.parameters())
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps)


@pytest.mark.parametrize(
    ("parts", "select"),
    [
        ({"optimizer": "sgd"}, "best"),
        ({"schedule": lambda step, steps: min(1, step / 3)}, "best"),
        ({"schedule": lambda step, steps: 1 - step / steps}, "last"),
        ({"optimizer": one_cycle}, "last"),
        ({"loss": lambda model, x, y, progress: progress * mse(model, x, y)}, "last"),
        ({"after_step": lambda model: None}, "last"),
        ({"procedure": lambda run: run.train()}, "last"),
    ],
)
def test_both_arms_are_tested_as_they_end_if_either_depends_on_its_end(parts, select):
    bench = bench_of(tiny_study(idea=Arm("idea", **parts)))
    assert bench["protocol"]["select"] == select
    assert {"best_epochs" in arm for arm in (bench["baseline"]["full"], bench["idea"])} == {select == "best"}


def test_a_found_budget_resumes_to_the_same_report_and_exports(tmp_path, capsys):
    study = tiny_study(epochs=None, grid={"lr": [0.01, 0.03]}, controls=[Arm("control", optimizer="adamw")])
    first, again = (result_of(study, out=tmp_path, resume=resume, controls=True) for resume in (False, True))
    runtime = again.report["bench_report"]["runtime"]
    assert (
        without_runtime(again.report) == without_runtime(first.report)
        and runtime["runs_reused"] == runtime["runs"]
    )
    assert export.main([str(first.folder), "--format", "csv"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    protocol = first.report["bench_report"]["protocol"]
    assert sorted({int(row["epochs"]) for row in rows}) == protocol["budgets_tried"]
    assert [int(row["epochs"]) for row in rows if row["compared"] == "true"] == [protocol["epochs"]] * 6
    assert "the budget doubles until the arms level off" in as_text(plan_table(study, Options()))


def test_false_switches_off_what_none_inherits():
    frozen = Arm("frozen", mlp, schedule=lambda step, steps: 0.0)
    study = tiny_study(baseline=frozen, idea=[Arm("free", schedule=False), Arm("same")])
    bench = bench_of(study)
    assert bench["idea"]["per_seed"] == bench_of(tiny_study())["baseline"]["full"]["per_seed"]
    assert bench["other_ideas"][0]["per_seed"] == bench["baseline"]["full"]["per_seed"]
    assert bench["protocol"]["inherits"] == {"idea": ["model"], "idea:same": ["model", "schedule"]}
    assert "same takes from the baseline: model, schedule" in as_text(plan_table(study, Options("eager")))
