"""Verdicts that would mislead, and the settings that make a budget fair."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Arm, InputError, Study, digits_track
from stagebench.findings import audit_report
from stagebench.options import Options
from stagebench.runner.dry_run import plan_table
from stagebench.runner.printout import as_text
from tests.runner.tiny import bench_of, mlp, mse, tiny_study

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


def test_a_function_that_names_batch_size_keeps_it(capsys):
    idea = Arm("ghost", lambda batch_size: mlp(), grid={"batch_size": [4]})
    bench = bench_of(tiny_study(idea=idea))
    assert bench["comparison"]["per_seed_diffs"] == [0, 0] and "keep 16 rows" in capsys.readouterr().err


def test_false_switches_off_what_none_inherits():
    frozen = Arm("frozen", mlp, schedule=lambda step, steps: 0.0)
    study = tiny_study(baseline=frozen, idea=[Arm("free", schedule=False), Arm("same")])
    bench = bench_of(study)
    assert bench["idea"]["per_seed"] == bench_of(tiny_study())["baseline"]["full"]["per_seed"]
    assert bench["other_ideas"][0]["per_seed"] == bench["baseline"]["full"]["per_seed"]
    assert bench["protocol"]["inherits"] == {"idea": ["model"], "idea:same": ["model", "schedule"]}
    assert "same takes from the baseline: model, schedule" in as_text(plan_table(study, Options("eager")))
