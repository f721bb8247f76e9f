import json

import pytest

from stagebench.profile import main

STUDY = """
import random

import torch
from torch import nn

from stagebench import Arm, Splits, Study, Track


def make_data(seed):
    x = torch.randn(96, 8)
    return Splits(*((part, part[:, :4].abs()) for part in x.split([64, 16, 16])))


def mse(model, x, y):
    return nn.functional.mse_loss(model(x), y)


def mlp(width):
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 4))


def grow(run):
    run.train(6)
    run.replace(mlp(48))
    run.train(2)


def study(width=16):
    return Study(
        "tiny",
        Track("abs", make_data, mse),
        Arm("plain [bold]$", lambda: mlp(width)),
        Arm("grown", procedure=grow),
        controls=[Arm("noisy", loss=lambda model, x, y: mse(model, x, y) * random.random())],
        epochs=2,
        batch_size=16,
    )
"""


def step_flops(width):
    """Each weight meets 16 rows in three products, but nobody needs the gradient of the input."""
    return 2 * 16 * width * (2 * 8 + 3 * 4)


@pytest.fixture(autouse=True)
def study_file(monkeypatch, tmp_path):
    (tmp_path / "tiny.py").write_text(STUDY)
    monkeypatch.chdir(tmp_path)


def test_every_arm_is_profiled_by_operator(capsys, tmp_path):
    assert (
        main(["train", "tiny.py", "--controls", "--set", "width=32", "--json", "p.json", "--plot", "p.svg"])
        == 0
    )
    profile = json.loads((tmp_path / "p.json").read_text())
    arms = profile["arms"]
    assert [(arm["engine"], arm["steps"]) for arm in arms] == [("native", 8), ("native", 8), ("eager", 8)]
    staged = (6 * step_flops(32) + 2 * step_flops(48)) / 8
    assert [arm["total"]["flops"] for arm in arms] == [step_flops(32), staged, step_flops(32)]
    for arm in arms:
        total = arm["total"]
        assert total["seconds"] == pytest.approx(sum(each["seconds"] for each in arm["operators"]))
        assert total["share_of_peak"] == pytest.approx(
            total["flops"] / total["seconds"] / profile["peak_flops_per_s"]
        )
    assert [each["operator"] for each in arms[0]["operators"] if each["flops"]] == ["gemm"]
    out, err = capsys.readouterr()
    assert "plain [bold]$: 8 steps" in out and "of peak" in out and "plain PyTorch" in out
    assert "arm 'noisy': training on eager" in err
    assert b"<svg" in (tmp_path / "p.svg").read_bytes()


def test_the_graph_of_each_native_stage_is_printed(capsys):
    assert main(["train", "tiny.py", "--controls", "--graph"]) == 0
    out = capsys.readouterr().out
    assert out.count("# as recorded") == out.count("# as it runs") == 3  # the eager arm has none
    recorded, running = out.split("# as recorded")[1].split("# as it runs")
    assert "[16, 8] float32 = batch" in recorded and " = relu(" in recorded
    assert recorded.count("gradient of") == 4
    assert " = relu(" not in running and "relu=True" in running


UPDATES = """
from tiny import *


class Twice(torch.optim.SGD):
    def step(self, closure):
        for _ in range(2):
            closure()
            for weight in self.param_groups[0]["params"]:
                weight.data -= 0.01 * weight.grad.tanh()


def reading(run):
    run.model[0].bias.data.mul_(min(1.0, float(run.model[0].bias.numpy(force=True).std())))


study = Study(
    "updates",
    Track("abs", make_data, mse),
    Arm("plain", lambda: mlp(16)),
    Arm("twice", optimizer=Twice),
    controls=[Arm("reading", after_step=reading)],
    epochs=40,
    batch_size=16,
)
"""


def test_an_arm_is_profiled_with_its_own_update(capsys, tmp_path):
    (tmp_path / "updates.py").write_text(UPDATES)
    assert main(["train", "updates.py", "--controls", "--graph", "--json", "p.json"]) == 0
    arms = json.loads((tmp_path / "p.json").read_text())["arms"]
    assert [arm["total"]["flops"] / step_flops(16) for arm in arms] == [1, 2, 1]
    timed = [any(each["operator"] == "optimiser" for each in arm["operators"]) for arm in arms]
    assert timed == [True, True, False]
    _, first, second = capsys.readouterr().out.split("of the update, after pass")
    assert "'tanh'" in first and "'tanh'" in second and "loss =" not in first


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "STUDY"),
        (["absent"], "gain_sparse"),
        (["tiny.py", "--set", "depth=2"], "unknown setting 'depth'"),
    ],
)
def test_bad_input_gets_one_message(capsys, argv, message):
    assert main(["train", *argv]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_study_that_does_not_load(capsys, tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0\n")
    assert main(["train", "broken.py"]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err
