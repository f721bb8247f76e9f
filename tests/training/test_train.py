"""The arguments and results of `train`."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from stagebench import train
from stagebench_kernels.errors import InputError
from tests.training.plain import ENGINES, assert_losses, assert_states, loop, mlp, mse, short, table


def test_runs_come_by_config_then_seed_and_match_the_users_loop(engine):
    def make_model(width):
        return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 2))

    def loss(model, x, y, penalty):
        return mse(model, x, y) + penalty * model[0].weight.square().sum()

    grid = {"width": [3, 5], "penalty": [0.0, 0.1], "lr": 0.01}
    runs = short(make_model, loss=loss, seeds=[7, 2], grid=grid, engine=engine)
    expected = [(width, penalty, seed) for width in (3, 5) for penalty in (0.0, 0.1) for seed in (7, 2)]
    assert [(run.config["width"], run.config["penalty"], run.seed) for run in runs] == expected
    for run, (width, penalty, seed) in zip(runs, expected, strict=True):
        model, losses = loop(
            lambda w=width: make_model(w), loss=lambda *batch, p=penalty: loss(*batch, p), seed=seed
        )
        assert_losses(run.losses, losses)
        assert_states(run.model, model)
        assert (run.engine, run.diverged, run.model.training) == (engine, False, False)


def test_engines_meet_the_same_shuffled_batches():
    eager, *others = (short(data=table(21), seeds=[4], shuffle=True, engine=e)[0].losses for e in ENGINES)
    for losses in others:
        assert_losses(losses, eager)


def test_each_epoch_and_seed_has_its_own_order():
    def note_order(run):
        run.notes["epochs"] = [tuple(run.batch(step)[0].tolist()) for step in range(3)]

    runs = short(data=(torch.arange(30),), batch_size=30, shuffle=True, seeds=[0, 1], procedure=note_order)
    orders = [order for run in runs for order in run.notes["epochs"]]
    assert len(set(orders)) == 6
    assert all(sorted(order) == list(range(30)) for order in orders)


def test_any_number_of_columns_of_any_type_reach_the_loss(engine):
    x, y = table()
    data = (x, y, x[:, 0] > 0, torch.arange(24) % 3)

    def loss(model, x, y, mask, weight):
        return ((model(x) - y).square().sum(1) * mask * weight).mean()

    as_numpy = (x.double().numpy(), *(column.numpy() for column in data[1:]))
    assert_losses(short(data=as_numpy, loss=loss, engine=engine)[0].losses, loop(data=data, loss=loss)[1])


def test_progress_goes_from_zero_to_one(engine):
    [run] = short(loss=lambda model, x, y, progress: 0 * mse(model, x, y) + progress, engine=engine)
    assert_losses(run.losses, np.linspace(0, 1, 6))


def test_a_schedule_scales_the_rate(engine):
    def schedule(step, steps):
        return 1 - step / steps

    assert_states(short(schedule=schedule, engine=engine)[0].model, loop(schedule=schedule)[0])


def test_the_caller_finds_everything_as_it_was(engine):
    data, pretrained = table(), mlp()
    kept = [tensor.clone() for tensor in (*data, *pretrained.parameters())]

    def ambient():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, torch.get_num_threads(), torch.is_grad_enabled()

    def make_model():
        return nn.Sequential(nn.Dropout(0.1 + random.random() * np.random.rand() / 2), pretrained)

    with torch.no_grad():
        before = ambient()
        runs = short(
            make_model, data, lambda m, x, y: mse(m, x.mul_(2), y), seeds=[0, 1], engine=engine, threads=2
        )
        assert ambient() == before
    assert all(map(torch.equal, kept, (*data, *pretrained.parameters())))
    assert not torch.equal(runs[0].model[1][0].weight, pretrained[0].weight)


def test_compiled_picks_native_and_says_nothing(capsys):
    assert short()[0].engine == "native"
    assert capsys.readouterr().err == ""


def test_the_thread_count_changes_no_bit_on_native():
    one, three = ([run.losses for run in short(seeds=range(5), shuffle=True, threads=n)] for n in (1, 3))
    assert one == three


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "fast"}, "unknown engine 'fast': use one of eager, vmap, native, compiled"),
        ({"optimizer": "lion"}, "unknown optimizer 'lion': use adam, adamw, sgd"),
        ({"device": "tpu"}, "unknown device 'tpu'"),
        ({"device": "cuda", "engine": "native"}, "native engine runs on the CPU"),
        ({"grid": {"lrr": [1]}}, "nothing takes the grid key 'lrr'.*Did you mean 'lr'"),
        ({"grid": {"momentum": [0.9]}}, "nothing takes the grid key 'momentum'"),
        ({"grid": {"lr": []}}, "no value for 'lr'"),
        ({"grid": {"lr": [-1]}}, "lr must be a finite number"),
        ({"grid": {"clip": [0]}}, "clip=0"),
        ({"grid": {"betas": (0.9, 0.99)}}, "betas must be a pair"),
        ({"grid": [0.1]}, "grid must map"),
        ({"seeds": 8}, r"as in range\(8\)"),
        ({"seeds": []}, "seeds is empty"),
        ({"seeds": [2**32]}, "below 2"),
        ({"epochs": 0}, "epochs must be a whole number"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"threads": 0}, "threads must be a whole number"),
        ({"schedule": lambda step, steps: 1 - step}, "lr factor of step 2 is -1"),
        ({"make_model": mlp()}, "not the model itself"),
        ({"make_model": lambda: None}, "must be a torch.nn.Module, not NoneType"),
        ({"make_model": nn.ReLU}, "no parameters to train"),
        ({"make_model": lambda: nn.LazyLinear(2)}, "lazy layers"),
        ({"data": (torch.ones(3, 4), torch.ones(2, 2))}, r"same number of rows, but have \[3, 2\]"),
        ({"data": table(0)}, "no rows"),
        ({"data": {"x": 1}}, "tuple of tensors"),
        ({"data": (np.array(["a"]),)}, r"data\[0\] must be a tensor or numeric array"),
    ],
)
def test_bad_arguments_get_one_message(options, message):
    with pytest.raises(InputError, match=message):
        train(**{"make_model": mlp, "data": table(), "loss": mse, **options})


def test_cuda_without_a_gpu_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"cuda needs an NVIDIA GPU.*use cpu"):
        short(device="cuda")
