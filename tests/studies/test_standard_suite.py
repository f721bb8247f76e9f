import ast
import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import stagebench
from stagebench import Arm, InputError, standard_suite, train
from stagebench.run import main
from stagebench.workloads import standard

EXAMPLES = Path(__file__).parents[2] / "examples"
SGD = Arm("SGD", optimizer="sgd")
CHECKSUMS = {
    "table": 93.13,
    "images": 42.24,
    "mnist1d": 437.15,
    "sequences": 339.35,
    "characters": 4331.94,
    "graph": 4872.95,
}


@pytest.fixture(scope="module")
def studies():
    return {study.name: study for study in standard_suite("all", idea=SGD).studies}


def test_the_data_never_changes(studies):
    def checksum(data):
        tensors = [each.flatten().double() for each in (*data.train, *data.validation, *data.test)]
        return sum(float(each @ torch.arange(len(each), dtype=each.dtype).cos()) for each in tensors)

    found = {name: checksum(study.track.data) for name, study in studies.items()}
    assert found == pytest.approx(CHECKSUMS, abs=0.05)


@pytest.mark.parametrize("task", CHECKSUMS)
def test_adamw_learns_but_stays_short_of_a_perfect_score(studies, task):
    study, data = studies[task], studies[task].track.data
    [run] = train(
        lambda: study.baseline.model(data),
        data.train,
        study.track.loss,
        grid={"lr": study.grid["lr"].at(0.5)},
        schedule=study.baseline.schedule,
        epochs=study.epochs,
        batch_size=study.batch_size,
        optimizer="adamw",
        engine="native",
    )
    assert 0.0002 < study.track.loss(run.model, *data.test).item() / study.track.constant(data) < 0.6


def test_muon_and_lion_train_every_task_on_native(tmp_path):
    small = [
        "--seeds",
        "2",
        "--threads",
        "1",
        "--set",
        "steps=20",
        "eval_every=20",
        "lr=0.01",
        "wd=0.01",
        "trials=1",
    ]
    assert main([str(EXAMPLES / "optimisers.py"), "--engine", "native", "--out", str(tmp_path), *small]) == 0
    report = json.loads((tmp_path / "optimisers/report.json").read_text())
    assert [task["study"] for task in report["tasks"]] == list(CHECKSUMS)
    assert not any(task["runtime"]["engine_notes"] for task in report["tasks"])
    assert not {"identical_arms", "diverged"} & {found["code"] for found in report["warnings"]}


def test_ideas_bring_a_grid_a_schedule_a_hook_and_a_source():
    def clamp(model, limit):
        model.head.weight.clamp_(-limit, limit)

    def go_on(run, source):
        run.replace(source.model)
        run.train()

    baseline = Arm("AdamW", optimizer="adamw", grid={"lr": [0.003], "wd": [0.01]})
    ideas = [
        Arm("decay", schedule=lambda step, steps: 1 - step / steps, grid={"lr": [0.003]}),
        Arm("clamp", after_step=clamp, grid={"lr": [0.003], "limit": [0.01]}),
        Arm("again", procedure=go_on, source=baseline, grid={"lr": [0.003]}),
    ]
    [study] = standard_suite("ideas", baseline, ideas, tasks="table").studies
    assert study.ideas[2].source is study.baseline and baseline.model is None
    short = replace(study, epochs=None, steps=64, trials=None)
    report = short.run(engine="native", out=None, seeds=2, quiet=True).report["bench_report"]
    decay, clamped, again = (arm["mean"] for arm in (report["idea"], *report["other_ideas"]))
    assert again < report["baseline"]["full"]["mean"] < min(decay, clamped)  # in so few steps, speed is all
    assert report["other_ideas"][0]["best_cfg"] == {"lr": 0.003, "wd": 0.01, "limit": 0.01}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs an idea"),
        ({"idea": []}, "at least one idea"),
        ({"idea": torch.optim.SGD}, "must each be an Arm"),
        ({"idea": SGD, "tasks": ["table", "cifar"]}, "unknown task 'cifar'; choose .* table, images"),
        ({"idea": SGD, "tasks": []}, "one or more of table"),
        ({"idea": SGD, "tasks": ["table", "table"]}, "'table' is named twice"),
        ({"idea": Arm("wide", torch.nn.Identity)}, "'wide' brings a model"),
        ({"idea": SGD, "baseline": Arm("mine", torch.nn.Identity)}, "'mine' brings a model"),
        ({"idea": Arm("pupil", source=Arm("teacher", torch.nn.Identity))}, "'teacher' brings a model"),
        ({"idea": Arm("script", run=print)}, "'script' brings `run`"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        standard_suite("bad", **arguments)


def test_the_workloads_use_the_public_interface_alone():
    used = {
        alias.name
        for path in Path(standard.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("stagebench")
        for alias in node.names
        if not node.module.startswith("stagebench.workloads")
    }
    assert "Suite" in used and used <= {*stagebench.__all__, *stagebench.models.__all__}


def test_lion_steps_by_the_sign_of_a_mix_of_momentum_and_gradient(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = runpy.run_path(str(EXAMPLES / "optimisers.py"))["Lion"]([weight], 0.5, weight_decay=0.2)
    for gradient in ([100.0, 100.0], [-8.0, -10.0]):  # 0.9 of the momentum, which is 1, outweighs the first
        weight.grad = torch.tensor(gradient)
        optimizer.step()
    assert weight.tolist() == pytest.approx([-0.45 - 0.5, -0.45 + 0.5])


def test_muon_takes_a_kernel_as_a_matrix_and_decays_as_pytorchs_does():
    kernel, matrix = torch.nn.Parameter(torch.ones(6, 2, 5)), torch.nn.Parameter(torch.ones(6, 10))
    matrix.grad = torch.randn(6, 10, generator=torch.Generator().manual_seed(0))
    kernel.grad = matrix.grad.view_as(kernel).clone()
    runpy.run_path(str(EXAMPLES / "muon.py"))["Muon"]([kernel], 0.1, weight_decay=0.5).step()
    torch.optim.Muon([matrix], 0.1, weight_decay=0.5, adjust_lr_fn="match_rms_adamw").step()
    assert (kernel.flatten(1) - matrix).norm() < 0.03 * (matrix - 1).norm()  # theirs rounds to bfloat16
