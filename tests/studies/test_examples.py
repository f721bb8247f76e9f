"""The examples run as a user would run them, at a small size."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from stagebench import train
from stagebench.models import MlpTiny
from stagebench.run import main

ROOT = Path(__file__).parents[2]
# test_standard_suite.py and test_ladder.py run the suites.
EXAMPLES = sorted(
    path
    for path in (ROOT / "examples").glob("*.py")
    if not path.stem.startswith(("optimisers", "ladder_", "campaign_"))
)
SMALL = ["--protocol", "stage2", "--seeds", "2", "--set", "epochs=2", "--set", "lr=0.01", "--threads", "1"]


def reports_in(folder):
    return [json.loads(path.read_text())["bench_report"] for path in folder.rglob("report.json")]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_learns_on_the_native_engine_and_its_idea_changes_the_result(example, tmp_path):
    assert main([str(example), "--compiled", "--out", str(tmp_path), *SMALL]) == 0
    reports = reports_in(tmp_path)
    assert reports
    for report in reports:
        assert set(report["runtime"]["engine"].values()) == {"native"}
        assert not {"identical_arms", "collapsed", "diverged"} & {
            found["code"] for found in report["warnings"]
        }


def test_sam_steps_along_the_gradient_at_the_climbed_point():
    sam = runpy.run_path(str(ROOT / "examples" / "sam.py"))["Sam"]
    weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    optimizer = sam([weight], lr=0.1, rho=5.0)

    def closure():
        optimizer.zero_grad()
        (weight.square().sum() / 2).backward()

    optimizer.step(closure)
    assert weight.grad.tolist() == pytest.approx([6, 8])
    assert weight.tolist() == pytest.approx([2.9, 3.9])


def test_muon_steps_as_pytorchs_does():
    muon = runpy.run_path(str(ROOT / "examples" / "muon.py"))["Muon"]
    ours, theirs = (torch.nn.Parameter(torch.zeros(6, 10)) for _ in range(2))
    optimizers = [
        muon([ours], 0.1),
        torch.optim.Muon([theirs], 0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
    ]
    for gradient in torch.randn(4, 6, 10, generator=torch.Generator().manual_seed(0)):
        ours.grad = theirs.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # theirs rounds to bfloat16


def test_the_evaluated_weights_are_the_moving_average():
    update_average = runpy.run_path(str(ROOT / "examples" / "ema_and_schedule.py"))["update_average"]
    (run,) = train(
        lambda: MlpTiny(1, 1),
        (torch.zeros(1, 1),),
        loss=lambda model, x: -model.head.bias.sum(),  # each step adds 1 to this bias
        seeds=[0],
        grid={"lr": [1.0], "decay": [0.75]},
        epochs=3,
        optimizer="sgd",
        after_step=update_average,
    )
    assert (run.model.head.bias - run.evaluated.head.bias).item() == pytest.approx(0.75 * (1 + 0.75))
