"""Small inputs that trainers of many runs get wrong, on every engine."""

import copy
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench_kernels.errors import InputError
from tests.training.plain import assert_losses, assert_states, loop, mlp, short, table


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.rnn, self.head = layer(3, 5, batch_first=True), nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_recurrent_layers_match_a_loop(engine, layer):
    data = table(24, 4, 3)
    for run in short(lambda: Recurrent(layer), data, seeds=[0, 1], engine=engine):
        assert run.engine == engine
        assert_losses(run.losses, loop(lambda: Recurrent(layer), data, seed=run.seed)[1])


def test_dropout_masks_differ_by_seed_and_step_repeat_and_are_off_in_evaluation(engine):
    bits = 20
    x = 2.0 ** torch.arange(bits)[None]

    def make_model():
        model = nn.Sequential(nn.Dropout(0.5), nn.Linear(bits, 1, bias=False))
        nn.init.constant_(model[1].weight, 0.5)
        return model

    def masks(seeds):  # at lr 0 a loss spells out its mask in binary
        options = {"seeds": seeds, "grid": {"lr": [0]}, "epochs": 12, "engine": engine}
        return short(make_model, (x,), lambda model, x: model(x).sum(), **options)

    runs = masks(range(3))
    drawn = [int(loss) for run in runs for loss in run.losses]
    assert len(set(drawn)) == 36
    assert sum(mask.bit_count() for mask in drawn) / (36 * bits) == pytest.approx(0.5, abs=0.06)
    assert masks([2])[0].losses == runs[2].losses
    assert runs[0].model(x).item() == (2**bits - 1) / 2


def test_each_run_keeps_its_own_batch_statistics(engine):
    def make_model():
        return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 2))

    for run in short(make_model, lambda seed: table(seed=seed), seeds=range(3), engine=engine):
        model, losses = loop(make_model, table(seed=run.seed), seed=run.seed)
        assert_losses(run.losses, losses)
        assert_states(run.model, model)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_lr_zero_changes_no_bit(engine, optimizer):
    still, moved = short(grid={"lr": [0, 0.01], "wd": [0.1]}, optimizer=optimizer, engine=engine)
    torch.manual_seed(0)
    start = mlp()
    assert_states(still.model, start, tolerance=0)
    assert not torch.equal(moved.model[0].weight, start[0].weight)


@pytest.mark.parametrize("clip", [None, 0.5])
def test_a_diverging_run_is_marked_and_leaves_its_neighbour_alone(engine, clip):
    calm, wild = short(grid={"lr": [1e-3, 1e30], "clip": [clip]}, engine=engine)
    [solo] = short(grid={"lr": [1e-3], "clip": [clip]}, engine=engine)
    assert_losses(calm.losses, solo.losses, 1e-6 if engine == "vmap" else 0)
    assert (calm.diverged, len(calm.losses)) == (False, 6)
    assert wild.diverged
    assert [math.isfinite(loss) for loss in wild.losses] == [True, False]


def test_a_seed_gives_the_same_alone_and_among_eight(engine):
    def make_model():
        return nn.Sequential(nn.Dropout(0.2), mlp())

    eight = short(make_model, seeds=range(8), shuffle=True, engine=engine)
    [alone] = short(make_model, seeds=[3], shuffle=True, engine=engine)
    assert_losses(alone.losses, eight[3].losses, 1e-6 if engine == "vmap" else 0)
    assert len({run.losses[-1] for run in eight}) == 8


@pytest.mark.parametrize("rows", [65, 10])
def test_every_sample_is_used_and_a_short_batch_has_its_own_mean(engine, rows):
    data = table(rows)
    [run] = short(data=data, batch_size=64, engine=engine)
    assert_losses(run.losses, loop(data=data, batch_size=64)[1])

    [still] = short(data=data, batch_size=64, shuffle=True, grid={"lr": [0]}, epochs=1, engine=engine)
    sizes = [64, 1] if rows == 65 else [10]
    total = sum(loss * size for loss, size in zip(still.losses, sizes, strict=True))
    assert total / rows == pytest.approx(F.mse_loss(still.model(data[0]), data[1]).item(), rel=1e-5)


def test_six_target_columns_stay_six(engine):
    data, start = table(outputs=6), nn.Linear(4, 6)
    [run] = short(lambda: copy.deepcopy(start), data, engine=engine)
    assert_states(run.model, loop(lambda: copy.deepcopy(start), data)[0])


@pytest.mark.parametrize(
    "loss",
    [lambda model, x, y: F.mse_loss(model(x), y), lambda model, x, y: ((model(x) - y) ** 2).mean()],
    ids=["stock", "by hand"],
)
def test_a_column_against_a_vector_is_an_error_with_both_shapes(engine, loss):
    x, y = table()
    with pytest.raises(InputError, match=r"test_many_runs.py:\d+: .*\[8, 1\].*\[8\]"):
        short(lambda: nn.Linear(4, 1), (x, y[:, 0]), loss, engine=engine)


def test_nothing_needs_to_be_written(tmp_path):
    """A home below a plain file cannot be created, not even by root, and no file may grow."""
    (tmp_path / "file").touch()
    nowhere = str(tmp_path / "file" / "home")
    script = """
import resource, signal, torch, stagebench
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
torch.optim.SGD(torch.nn.Linear(1, 1).parameters())  # PyTorch's own imports look for a temporary folder
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
for engine in ("eager", "vmap", "native"):
    data, loss = (torch.ones(4, 2),), lambda model, x: model(x).sum()
    print(stagebench.train(lambda: torch.nn.Linear(2, 1), data, loss, engine=engine)[0].engine)
"""
    names = ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR")
    environment = {**os.environ, **dict.fromkeys(names, nowhere), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["eager", "vmap", "native"], done.stderr
