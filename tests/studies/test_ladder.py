import json
import math
import random
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from stagebench import Arm, InputError, audit, export, ladder, language_track, run, standard_suite, train
from stagebench.models import Gpt, RotaryAttention
from stagebench.options import Options
from stagebench.runner.runs import Result
from stagebench.runner.study_protocol import Protocol
from stagebench.training.interface import Job

EXAMPLES = Path(__file__).parents[2] / "examples"
SGD = Arm("SGD", optimizer="sgd")
STUDY = """
from torch import nn
from stagebench import Arm, ladder

def bigrams(data, width):
    return nn.Sequential(nn.Embedding(data.outputs, width), nn.Linear(width, data.outputs))

def study():
    idea = Arm("<few steps>", grid={"batch_size": [16]})
    return ladder("bigrams", idea, Arm("plain", bigrams), widths=[12, 20])
"""


def test_a_ladder_runs_resumes_and_is_audited_and_exported(tmp_path, capsys):
    (tmp_path / "study.py").write_text(STUDY)
    command = [str(tmp_path / "study.py"), "--out", str(tmp_path), "--seeds=6", "--set", "trials=3"]
    command += ["--set", "eval_every=1000", "--threads=1"]
    assert run.main(command) == 0
    log, path = capsys.readouterr().err, tmp_path / "bigrams/report.json"
    report = json.loads(path.read_text())
    assert log.index("at width 12") < log.index("width-20: training")
    assert report["practical_verdict"] == "harms" and "times more compute" in report["verdict"]
    narrow, wide = report["tasks"]
    assert wide["idea_sweep"][0]["cfg"] == narrow["idea"]["best_cfg"]
    assert wide["protocol"]["arm_steps"]["idea"] == wide["protocol"]["steps"] // 2
    page = path.with_suffix(".html").read_text()
    assert "Loss against compute" in page and "<few" not in page
    assert "times more compute" in (tmp_path / "index.html").read_text()

    for kind, expected in [("markdown", "Width 20"), ("svg", "training GFLOP"), ("csv", "steps)")]:
        assert export.main([str(path.parent), "--format", kind]) == 0 and expected in capsys.readouterr().out
    assert run.main([*command, "--resume"]) == run.main([*command, "--dry-run"]) == 0
    again = json.loads(path.read_text())
    assert again["ideas"] == report["ideas"]
    assert all(task["runtime"]["runs"] == task["runtime"]["runs_reused"] for task in again["tasks"])

    assert audit.main([str(path)]) == 0
    report["ideas"][0]["overall"]["multiplier"] = 2.0
    path.write_text(json.dumps(report))
    assert audit.main([str(path)]) == 1 and "overall.multiplier" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("multiplier", "budgets"), [(1.05, [0.5]), (1.5, [0.5, 2]), (9, [0.5, 2, 4]), (0.3, [0.5, 0.25])]
)
def test_the_baseline_is_trained_at_just_the_budgets_that_bracket_the_idea(multiplier, budgets):
    [study] = ladder("made up", SGD, widths=8).studies
    protocol = Protocol(replace(study, steps=64, trials=2), Options())
    steps = {arm.name: arm.steps or 64 for arm in protocol.study.arms}

    def result(job):
        flops = steps[job.candidate.arm]
        loss = 2 - 0.1 * math.log(flops * (multiplier if job.candidate.arm == "SGD" else 1))
        return Result(loss + random.Random(job.seed).random() / 100, "", "", {"training_flops": flops})

    evidence = protocol.carry_out(lambda jobs: list(map(result, jobs)))
    assert [arm.steps / 64 for arm in evidence.budgets] == budgets


def test_no_budget_sees_a_token_twice(tmp_path):
    rng = random.Random(0)
    (text := tmp_path / "text.txt").write_text("".join(rng.choices("abcdefgh ", k=100_000)))
    [study] = ladder("own", SGD, widths=[8], text=text, context=16).studies
    longer = [arm.steps for arm in Protocol(study, Options()).rescaled.longer]
    assert longer == [2 * study.steps, len(study.track.data.train[0]) // study.batch_size]
    with pytest.raises(InputError, match="sees each once"):
        replace(study, steps=3 * study.steps).run(out=None)
    with pytest.raises(InputError, match=r"too short for width 16: its 6,\d+ parameters"):
        ladder("own", SGD, widths=[8, 16], text=text)


def test_a_model_that_reads_ahead_is_refused_before_any_training(capsys):
    class Unmasked(RotaryAttention):
        def attend(self, q, k, v):
            return nn.functional.scaled_dot_product_attention(q, k, v)

    idea = Arm("peeks", lambda data, width: Gpt(data.outputs, width, attention=Unmasked))
    with pytest.raises(InputError, match=r"'peeks'.*looks ahead"):
        ladder("leak", idea, widths=[8]).run(out=None)
    assert "training" not in capsys.readouterr().err


def test_an_optimiser_gets_the_baselines_weight_decays_and_beta2_if_it_names_them():
    def own(model, lr, wd, beta2):
        return torch.optim.AdamW(model.parameters(), lr, (0.9, beta2), weight_decay=wd)

    [study] = ladder(
        "own", [Arm("own", optimizer=own), Arm("class", optimizer=torch.optim.RAdam)], widths=4
    ).studies
    assert all(arm.grid == study.baseline.grid and set(arm.grid) == {"wd", "beta2"} for arm in study.ideas)


def test_an_optimiser_with_a_scheduler_does_not_inherit_the_baselines_decay_too():
    def one_cycle(model, lr, steps):
        optimizer = torch.optim.RMSprop(model.parameters())
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps)

    ideas = [
        Arm("cycle", optimizer=one_cycle),
        Arm("plain", optimizer=lambda model: one_cycle(model, 1, 9)[0]),
    ]
    for suite in (ladder("own", ideas, widths=4), standard_suite("own", idea=ideas, tasks="table")):
        cycle, plain = Protocol(suite.studies[0], Options()).study.ideas
        assert cycle.schedule is None and plain.schedule is suite.studies[0].baseline.schedule is not None


@pytest.mark.parametrize(("match", "cost"), [("parameters", "parameters"), ("flops", "flops_per_step")])
def test_match_resizes_the_idea(match, cost):
    idea = Arm("deep", lambda data, width: Gpt(data.outputs, width, layers=4))
    [study] = ladder("matched", idea, widths=[24], match=match).studies
    data = study.track.data
    baseline, deep = (
        getattr(
            train(lambda a=arm: a.model(data), data.train, study.track.loss, steps=1, engine="eager")[0].cost,
            cost,
        )
        for arm in (study.baseline, *study.ideas)
    )
    assert deep == pytest.approx(baseline, rel=0.12) and "deep has the width" in study.limitations


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"idea": torch.optim.SGD}, "must each be an Arm"),
        ({"widths": []}, "one or more whole numbers"),
        ({"widths": [16, 16]}, "named twice"),
        ({"match": "time"}, "match is 'parameters' or 'flops'"),
        ({"idea": Arm("fixed", lambda data: Gpt(data.outputs, 8))}, "must name `width`"),
        ({"idea": Arm("script", run=print)}, "FLOPs cannot be counted"),
        ({"idea": Arm("twice", epochs=2)}, "sees each token once"),
        ({"idea": Arm("sizes", grid={"batch_size": [4, 8]})}, "several batch sizes"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        ladder("bad", **{"idea": SGD, "widths": [4, 8]} | arguments)


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("ladder_*.py")), ids=lambda path: path.stem)
def test_an_examples_idea_trains_on_native(example, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("stagebench.workloads.ladder.WIDTHS", [8])
    [study] = runpy.run_path(str(example))["study"]().studies
    protocol = Protocol(replace(study, steps=40), Options(engine="native", threads=1))
    arm, worker = protocol.study.ideas[0], protocol.worker
    [(recipe, jobs)] = worker.recipes(arm, {}, [Job({"lr": 0.03}, 0)])
    [(_, finished)] = worker.run_jobs(arm, recipe, [jobs[0]])
    assert finished.engine == "native" and finished.losses[-1] < 0.9 * finished.losses[0]


def test_the_invented_language_never_changes_and_more_windows_change_none():
    short, long = (language_track(16, windows).data for windows in (10, 9000))
    assert torch.equal(short.train[0], long.train[0][:10]) and torch.equal(short.test[0], long.test[0])
    assert "".join(short.info["alphabet"][letter] for letter in long.train[0][-1]) == " feyesce retjata"


def test_a_baseline_that_names_no_optimiser_searches_the_decays_of_adamw():
    default, named = (ladder("l", Arm("idea"), arm, widths=[16]).studies[0] for arm in (None, Arm("mine")))
    assert named.baseline.grid["wd"] == named.ideas[0].grid["wd"] == default.baseline.grid["wd"]
