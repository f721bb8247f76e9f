"""A study that trains in a few milliseconds a run, as objects and as a user's file."""

import json
import textwrap

import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Arm, Splits, Study, Track


def make_data(seed, rows=32):
    x = torch.randn(rows + 32, 3)
    y = x[:, :1].abs() + 0.1 * torch.randn(rows + 32, 1)
    return Splits((x[:rows], y[:rows]), (x[-32:-16], y[-32:-16]), (x[-16:], y[-16:]))


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def mlp(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(3, 8), activation(), nn.Linear(8, 1))


def tiny_study(**changes):
    parts = {
        "name": "tiny",
        "track": Track("abs", make_data, mse),
        "baseline": Arm("relu", mlp),
        "idea": Arm("tanh", lambda: mlp(nn.Tanh)),
        "grid": {"lr": [0.01]},
        "epochs": 2,
        "batch_size": 16,
    }
    return Study(**parts | changes)


def bench_of(study, **options):
    return study.run(**{"engine": "eager", "out": None, "seeds": 2, "quiet": True} | options).report[
        "bench_report"
    ]


FILE = """\
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Arm, Signature, Splits, Study, Track


def make_data(seed, rows=32):
    x = torch.randn(rows + 32, 3)
    y = x[:, :1].abs()
    return Splits((x[:rows], y[:rows]), (x[-32:-16], y[-32:-16]), (x[-16:], y[-16:]))


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def mlp(activation, width):
    return nn.Sequential(nn.Linear(3, width), activation(), nn.Linear(width, 1))


def study(width=8):
    return Study(
        "tiny",
        Track("abs", make_data, mse),
        Arm("relu", lambda: mlp(nn.ReLU, width)),
        Arm("tanh", lambda: mlp(nn.Tanh, width)),
        grid={"lr": [0.01, 0.03]},
        epochs=2,
        batch_size=16,
        protocol="stage2",
    )
"""


def write_study(path, *edits, extra=""):
    """Writes FILE with each (old, new) edit applied, and returns the path as the command takes it."""
    text = FILE
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text + textwrap.dedent(extra))
    return str(path)


def read_report(out, name="tiny"):
    return json.loads((out / name / "report.json").read_text())


def without_runtime(report):
    return {**report, "bench_report": {**report["bench_report"], "runtime": None}}
