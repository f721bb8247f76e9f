"""bf16 on every engine, and one run on several cores."""

import numpy as np
import pytest
import torch
from torch import nn

from stagebench.training.engines.native import engine as native
from stagebench_kernels import _native
from stagebench_kernels.precision import rounding
from tests.training.plain import assert_losses, loop, mlp, mse, short, table
from tests.training.test_updates import Lion


def wide(width=32):
    return nn.Sequential(nn.Linear(32, width), nn.Tanh(), nn.Linear(width, 16))


DATA = table(20, 32, outputs=16)


def rounded_mse(model, x, y):
    with rounding("bf16"):
        return mse(model, x, y)


def test_each_engine_follows_the_rounding_loop_and_not_the_exact_one(engine):
    for run in short(wide, DATA, engine=engine, precision="bf16", seeds=[0, 1]):
        rounded, exact = (np.array(loop(wide, DATA, loss, seed=run.seed)[1]) for loss in (rounded_mse, mse))
        assert run.engine == engine
        assert np.abs(run.losses - rounded).sum() < np.abs(run.losses - exact).sum() / 4


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_l1_loss_keeps_the_weight_that_pytorch_hands_to_no_mode(engine, precision):
    def loss(model, x, y):
        return nn.functional.l1_loss(model(x), y, weight=y**4)

    for run in short(mlp, table(), loss, engine=engine, precision=precision, seeds=[0, 1]):
        assert run.engine == engine
        assert_losses(run.losses, loop(mlp, table(), loss, seed=run.seed)[1])


def test_attention_with_dropout_passes_the_audit():
    def make_model():
        return nn.Sequential(
            nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), nn.Flatten(), nn.Linear(128, 2)
        )

    runs = [short(make_model, table(20, 4, 32), precision=each)[0] for each in ("fp32", "bf16")]
    assert [run.engine for run in runs] == ["native"] * 2
    assert runs[0].cost.flops_per_step == runs[1].cost.flops_per_step
    assert runs[0].losses != runs[1].losses
    assert_losses(runs[0].losses, runs[1].losses, 0.05)


@pytest.mark.parametrize(
    ("engine", "faster", "lines"), [("native", True, 0), ("native", False, 1), ("eager", True, 1)]
)
def test_one_line_where_nothing_is_gained(engine, faster, lines, capsys, monkeypatch):
    monkeypatch.setattr(native, "bf16_is_faster", lambda: faster)
    short(wide, DATA, engine=engine, precision="bf16", seeds=[0, 1])
    assert capsys.readouterr().err.count("bf16 gains no speed") == lines


@pytest.mark.parametrize("optimizer", ["adam", Lion])
def test_idle_cores_go_to_the_runs_that_are_left_and_change_no_bit(optimizer, monkeypatch):
    given, call = [], _native.train
    monkeypatch.setattr(_native, "train", lambda *arguments: given.append(arguments[5]) or call(*arguments))
    options = {"optimizer": optimizer, "batch_size": 256, "epochs": 4, "engine": "native"}
    [one], [three] = (
        short(lambda: wide(1024), table(256, 32, outputs=16), threads=threads, **options)
        for threads in (1, 3)
    )
    assert given[0] == 1 and given[-1] == 3
    assert one.losses == three.losses and torch.equal(one.model[0].weight, three.model[0].weight)
