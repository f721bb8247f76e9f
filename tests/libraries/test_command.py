"""A study file of public models and optimisers, through the command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import schedulefree
import torch

from tests.libraries import public_code
from tests.training.plain import loop

STUDY = """
import pytorch_optimizer
import schedulefree
from stagebench import Arm, Splits, Study, Track
from tests.libraries.public_code import MODELS

def study(model="llama"):
    make_model, data, loss, _ = MODELS[model]
    return Study(
        model,
        Track(model, lambda seed: Splits(data, data, data), loss),
        Arm("Adam", make_model),
        [
            Arm("schedule-free", optimizer=schedulefree.AdamWScheduleFree),
            Arm("Lion", optimizer=pytorch_optimizer.Lion),
        ],
        grid={"lr": [0.01]},
        epochs=3,
        batch_size=len(data[0]),
        protocol="stage2",
    )
"""
NAMES = ["llama", "vit", "gcn", "geometric linear", "rotary decoder"]


def command(*arguments):
    """From the checkout, whose folders must not hide a package that the models import."""
    words = [sys.executable, "-m", "stagebench.run", *arguments, "--compiled", "--seeds", "2"]
    done = subprocess.run(words, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("studies")
    files = [folder / f"study{number}.py" for number in range(len(NAMES))]
    for file, name in zip(files, NAMES, strict=True):
        file.write_text(STUDY.replace('model="llama"', f"model={name!r}"))
    arguments = [*map(str, files), "--out", str(folder)]
    command(*arguments)
    return folder, arguments


def score_of_a_plain_loop(name, seed, kind):
    make_model, data, loss, _ = public_code.MODELS[name]
    made = []

    def optimizer(model):
        made.append(kind(model.parameters(), lr=0.01))
        getattr(made[0], "train", model.train)()
        return made[0]

    model, _ = loop(make_model, data, loss, seed=seed, epochs=3, batch_size=len(data[0]), optimizer=optimizer)
    getattr(made[0], "eval", model.eval)()
    return loss(model, *data).item()


@pytest.mark.parametrize("name", NAMES)
def test_the_report_holds_the_plain_loops_scores(studies, name):
    report = json.loads((studies[0] / name / "report.json").read_text())["bench_report"]
    found = {torch.optim.Adam: report["baseline"]["full"], schedulefree.AdamWScheduleFree: report["idea"]}
    for kind, arm in found.items():
        assert arm["per_seed"] == pytest.approx(
            [score_of_a_plain_loop(name, seed, kind) for seed in (0, 1)], rel=2e-3
        )


def test_they_resume(studies):
    assert command(*studies[1], "--resume").count("resuming with") == len(NAMES)
