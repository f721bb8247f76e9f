"""The guard goes by what a step does, not by all that it could reach."""

import itertools
import random
import threading
import types
import warnings
from collections import OrderedDict

import pytest
import torch
from torch import nn

from stagebench import user_code
from stagebench.training.guard.reach import Foreseen
from tests.training.plain import assert_losses, assert_states, loop, mlp, mse, short, table
from tests.training.test_guard import Around, around, largest_weights, scaled_by


def assert_matches_the_loop(build, engines, **options):
    runs, arguments = short(**build(), seeds=[0, 1], **options), build()
    for run in runs:
        model, losses = loop(**arguments, seed=run.seed)
        assert_losses(run.losses, losses)
        assert_states(run.model, model)
    assert [run.engine for run in runs] == 2 * [engines]


class Aloof(type):
    def __eq__(cls, other):
        raise AssertionError("compared")

    __hash__ = type.__hash__


class Touchy(dict, metaclass=Aloof):
    """As a lazy registry or a proxy: any look inside it has consequences."""

    def refuse(self, *arguments):
        raise AssertionError("looked inside")

    __iter__ = __len__ = __getattr__ = __eq__ = __reduce_ex__ = keys = items = values = copy = refuse
    __class__ = __dict__ = property(refuse)

    def __getitem__(self, name):
        return {"tanh": nn.Tanh, "gain": 2.0}[name]


REGISTRY = Touchy(unused=[], lazy=nn.UninitializedParameter())


def test_no_method_of_a_foreign_object_is_called_to_look_inside_it(engine):
    def build():
        return {
            "make_model": lambda: nn.Sequential(nn.Linear(4, 2), REGISTRY["tanh"]()),
            "loss": lambda model, x, y: REGISTRY["gain"] * mse(model, x, y),
        }

    assert_matches_the_loop(build, engine, engine=engine)


def test_what_no_step_uses_is_no_obstacle(capsys):
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(largest_weights)
    tickets = itertools.count()

    class Roomy(Around):
        def report(self):
            return next(self.feed), next(tickets), self.corpus

    def make_model():
        corpus = [[n] for n in range(60_000)]
        return Roomy(
            lambda self, h: scripted(h) if self.rare else h, rare=False, feed=iter(corpus), corpus=corpus
        )

    assert_matches_the_loop(lambda: {"make_model": make_model}, "native")
    assert capsys.readouterr().err == ""


def rotate(self, h):
    if self.cosines is None:
        self.cosines = torch.arange(8.0).cos()
    return h * self.cosines


def centre_on_the_first_batch(self, h):
    if self.cosines is None:
        self.cosines = h.detach().mean(0)
    return h - self.cosines


def remember_in_a_buffer(self, h):
    if not hasattr(self, "table"):
        self.register_buffer("table", torch.arange(8.0).sin(), persistent=False)
    return h + self.table


@pytest.mark.parametrize("middle", [rotate, centre_on_the_first_batch, remember_in_a_buffer])
@pytest.mark.parametrize(("asked", "taken"), [("compiled", "native"), ("native", "native"), ("vmap", "vmap")])
def test_state_written_once_is_a_constant_from_the_second_step(middle, asked, taken, capsys):
    assert_matches_the_loop(lambda: around(middle, cosines=None) | {"data": table(20)}, taken, engine=asked)
    assert capsys.readouterr().err == ""


def test_a_stock_optimiser_keeps_its_first_step_when_the_built_in_one_takes_over():
    def optimizer(model, lr=0.01):
        return torch.optim.AdamW(model.parameters(), lr)

    assert_matches_the_loop(lambda: around(rotate, cosines=None) | {"optimizer": optimizer}, "native")


def test_a_flag_that_all_runs_share_is_set_once():
    def build():
        warned = set()
        return scaled_by(lambda: warned.add("old") or 1)

    assert_matches_the_loop(build, "native")


def test_a_cache_by_batch_size_costs_the_first_epoch_and_one_line(capsys):
    def middle(self, h):
        if len(h) not in self.ramps:
            self.ramps[len(h)] = torch.arange(len(h))[:, None] / 8
        return h + self.ramps[len(h)]

    assert_matches_the_loop(
        lambda: {"make_model": lambda: Around(middle, ramps={}), "data": table(20)}, "native"
    )
    [line] = capsys.readouterr().err.splitlines()
    assert "until the short batch" in line and "Around.ramps" in line


def test_a_run_that_ends_before_its_state_settles_has_trained_on_eager():
    [run] = short(**around(lambda self, h: self.log.append(0) or h, log=[]), epochs=1, batch_size=24)
    assert run.engine == "eager"


def counted_by_a_computed_name():
    def middle(self, h):
        calls = getattr(self, "calls_" + str(h.dim()))
        return h * (calls.append(0) or min(len(calls) // 5 + 1, 2))

    return {"make_model": lambda: Around(middle, calls_2=[])}


def counted_in_a_thread():
    local = threading.local()
    local.calls = 0
    return scaled_by(lambda: vars(local).update(calls=local.calls + 1) or 1 + local.calls // 5)


def counted_in_a_module():
    settings = types.ModuleType("settings")
    settings.calls = 0

    def middle(self, h):
        self.settings.calls += 1
        return h * (1 + self.settings.calls // 5)

    return around(middle, settings=settings)


def counted_in_a_slot():
    class Clock:
        __slots__ = ("ticks",)

        def __call__(self):
            self.ticks = getattr(self, "ticks", 0) + 1
            return 1 + self.ticks // 5

    return scaled_by(Clock())


def counted_by_order():
    gains = OrderedDict.fromkeys([1, 1.0001, 3])
    return scaled_by(lambda: gains.move_to_end(next(iter(gains))) or next(iter(gains)))


@pytest.mark.parametrize(
    "build",
    [
        counted_by_a_computed_name,
        counted_in_a_thread,
        counted_in_a_module,
        counted_in_a_slot,
        counted_by_order,
    ],
)
def test_state_in_out_of_the_way_places_is_seen(build):
    assert_matches_the_loop(build, "eager")


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_a_hook_that_reorders_a_dict(engine, kind):
    def middle(self, h):
        for function in self.order.values():
            h = function(h)
        return h

    def rotate_order(model):
        first = next(iter(model.order))
        model.order[first] = model.order.pop(first)

    def build():
        return {
            "make_model": lambda: Around(middle, order=kind(a=torch.sin, b=torch.exp)),
            "after_step": rotate_order,
        }

    assert_matches_the_loop(build, engine, engine=engine)


def test_naming_the_global_generator_is_not_sharing_it(capsys):
    choice = random.choice

    def make_model():
        return nn.Sequential(mlp(), choice([nn.Tanh, nn.Tanh])())

    runs = short(make_model, loss=lambda model, x, y: mse(model, x, y) if choice else 0, seeds=range(3))
    assert [run.engine for run in runs] == 3 * ["native"] and capsys.readouterr().err == ""


class DoubleLinear(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (
            func(*args, **kwargs or {}) * 2 if func is nn.functional.linear else func(*args, **kwargs or {})
        )


@pytest.mark.parametrize(
    "mode", [lambda: torch.autocast("cpu", torch.bfloat16), DoubleLinear], ids=["autocast", "mode"]
)
@pytest.mark.parametrize(
    "make_model", [mlp, lambda: Around(lambda self, h: torch.fft.fft(h).real)], ids=["native", "vmap"]
)
def test_a_mode_of_one_run_stays_in_that_run(mode, make_model, capsys):
    def procedure(run, special):
        run.train(1)
        with mode() if special else torch.enable_grad():
            run.train()

    def in_the_mode_after_one_step():
        calls = itertools.count()

        def loss(model, x, y):
            with mode() if next(calls) else torch.enable_grad():
                return mse(model, x, y)

        return loss

    for run in short(
        make_model, procedure=procedure, grid={"lr": 0.01, "special": [0, 1, None]}, seeds=range(8)
    ):
        special = run.config["special"]
        expected = loop(make_model, loss=in_the_mode_after_one_step() if special else mse, seed=run.seed)[1]
        assert_losses(run.losses, expected, 1e-2 if special else 1e-4)
        assert (run.engine == "eager") == bool(special)
    assert "the run changes" in capsys.readouterr().err


def test_a_library_outside_site_packages_is_not_the_users(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__path__", [str(tmp_path / "torch")])
    assert user_code.origin(str(tmp_path / "torch/nn.py")) == user_code.LIBRARY
    assert user_code.origin(str(tmp_path / "study.py")) == user_code.USER


def test_a_large_library_of_the_users_own_is_not_read_to_its_end():
    library = {}
    exec("".join(f"def f{n}(): return f{n + 1}()\n" for n in range(5000)), library)
    assert len(Foreseen(library["f0"]).seen.codes) == 500
