"""Runs take an earlier run's plans only where a recording of their own would be the same."""

import array
import collections
import contextvars
import dataclasses
import functools

import pytest
import torch
from torch import nn

from stagebench.training.engines.native import engine as native
from stagebench.training.guard.code import Seen
from stagebench.training.guard.outline import outline_of
from stagebench.training.guard.reach import Reach
from tests.training.plain import assert_losses, loop, mlp, short


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.body, self.scale = mlp().insert(1, nn.BatchNorm1d(8)), scale
        self.register_buffer("drawn", torch.rand(5))
        self.register_buffer("rare", torch.ones(2) + (torch.initial_seed() == 3))

    def forward(self, x):
        return self.body(x) * self.scale(self)


@functools.cache
def remembered(model):
    return 1 + (torch.initial_seed() == 3)


@pytest.mark.parametrize(
    ("scale", "recordings"),
    [
        (lambda model: torch.arange(1.0, 3.0), 2),
        (lambda model: model.drawn.narrow(0, 1, 2), 2),
        (lambda model: model.drawn.sum().item(), 5),
        (lambda model: model.rare.exp(), 3),
    ],
    ids=["a constant", "a view of a buffer", "a number that differs by seed", "one seed that differs"],
)
def test_each_run_matches_its_plain_loop(scale, recordings, monkeypatch):
    made, record_sizes = [], native.record_sizes
    monkeypatch.setattr(native, "record_sizes", lambda *given: made.append(None) or record_sizes(*given))
    make_model = functools.partial(Scaled, scale)
    for run in short(make_model, seeds=range(5), engine="native"):
        model, losses = loop(make_model, seed=run.seed)
        assert_losses(run.losses, losses)
        torch.testing.assert_close(run.model.body[1].running_var, model.body[1].running_var)
    assert len(made) == recordings


@dataclasses.dataclass
class Settings:
    factors: tuple[float, ...]


class Labelled(functools.partial):
    pass


def labelled(factor):
    (function := Labelled(abs)).factor = factor
    return function


@pytest.mark.parametrize(
    ("keep", "read"),
    [
        (lambda factor: Settings((factor,)), lambda kept: dataclasses.astuple(kept)[0][0]),
        (lambda factor: collections.deque([0], factor), lambda kept: kept.maxlen),
        (lambda factor: collections.defaultdict(lambda: factor), lambda kept: kept.default_factory()),
        (ValueError, lambda kept: kept.args[0]),
        (labelled, lambda kept: kept.factor),
        (lambda factor: torch.zeros(2, factor)[:, 0], lambda kept: kept.stride(0)),
    ],
    ids=["dataclass", "deque", "defaultdict", "exception", "partial", "stride"],
)
def test_configs_that_differ_in_one_hidden_field(keep, read, engine):
    def make_model(factor):
        kept = keep(factor)
        return Scaled(lambda model: read(kept))

    for run in short(make_model, grid={"lr": 0.01, "factor": [1, 3]}, seeds=range(2), engine=engine):
        make = functools.partial(make_model, run.config["factor"])
        assert_losses(run.losses, loop(make, seed=run.seed)[1])


def test_state_that_the_guard_cannot_see():
    def with_a_cache():
        remembered(model := Scaled(remembered))
        return model

    scale = contextvars.ContextVar("scale")

    def in_a_context():
        scale.set(1 + torch.initial_seed())
        return Scaled(lambda model: scale.get())

    for make_model in (with_a_cache, in_a_context):
        for run in short(make_model, seeds=range(4), engine="native"):
            assert_losses(run.losses[:2], loop(make_model, seed=run.seed)[1][:2])


class Rate(float):
    """As some readers of YAML give."""


def late():
    return 1 + (torch.initial_seed() == 3)


def test_a_number_of_the_users_own_class():
    def make_model():
        rate = Rate(late())
        return Scaled(lambda model: rate)

    for run in short(make_model, seeds=range(4), engine="native"):
        assert_losses(run.losses, loop(make_model, seed=run.seed)[1])


@pytest.mark.parametrize("holder", [lambda rate: functools.cache(lambda: rate), lambda x: Rate(x).__abs__])
def test_an_update_is_shared_only_where_its_numbers_are_seen_to_be_alike(holder):
    def optimizer(model):
        made, rate = torch.optim.SGD(model.parameters(), 0.1), holder(0.5 * late())
        made.register_step_post_hook(lambda *_: model[0].weight.data.mul_(rate()))
        return made

    for run in short(optimizer=optimizer, grid={}, seeds=[0, 3], engine="native"):
        assert_losses(run.losses, loop(optimizer=optimizer, seed=run.seed)[1])


def test_an_object_is_not_taken_for_one_that_had_its_address():
    assert len({outline_of(Reach([array.array("f", [each])], Seen())) for each in range(20)}) == 20
