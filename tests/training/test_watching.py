"""The guard goes by what a step does, not by all that it could reach."""

import contextvars
import dataclasses
import datetime
import functools
import itertools
import logging
import os
import random
import re
import sys
import threading
import time
import types
import warnings
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from stagebench import user_code
from stagebench.training.guard.reach import Reach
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


def counted_in_a_module_by_a_computed_name():
    settings = types.ModuleType("settings")
    settings.calls_2 = []
    return scaled_by(
        lambda: getattr(settings, "calls_" + str(2)).append(0) or 1 + len(vars(settings)["calls_2"]) // 5
    )


def counted_in_a_cached_list():
    calls = functools.cache(lambda: [])
    return scaled_by(lambda: calls().append(0) or 1 + len(calls()) // 5)


def counted_in_a_context():
    calls = contextvars.ContextVar("calls", default=0)
    tick = scaled_by(lambda: calls.set(calls.get() + 1) and 1 + calls.get() // 5)
    return tick | {"make_model": lambda: calls.set(0) and mlp()}


def counted_on_pytorchs_own_class():
    nn.Bilinear.calls = [0]
    return scaled_by(lambda: nn.Bilinear.calls.append(0) or 1 + len(nn.Bilinear.calls) // 5)


def counted_in_an_array_of_objects():
    calls = np.array([0, None])
    return scaled_by(lambda: calls.__setitem__(0, calls[0] + 1) or 1 + calls[0] // 5)


def counted_through_data_in_a_large_tensor():
    calls = torch.zeros(1 << 19)
    return scaled_by(lambda: 1 + calls.data[9:10].add_(1).sum() // 5)


def counted_in_another_thread():
    calls = []

    def count():
        (thread := threading.Thread(target=lambda: calls.append(0))).start()
        thread.join()
        return 1 + len(calls) // 5

    return scaled_by(count)


def reseeded():
    return scaled_by(lambda: torch.manual_seed(0) and torch.rand(()))


@pytest.mark.parametrize(
    "build",
    [
        counted_by_a_computed_name,
        counted_in_a_thread,
        counted_in_a_module,
        counted_in_a_slot,
        counted_by_order,
        counted_in_a_module_by_a_computed_name,
        counted_in_a_cached_list,
        counted_in_a_context,
        counted_on_pytorchs_own_class,
        counted_in_an_array_of_objects,
        counted_through_data_in_a_large_tensor,
        counted_in_another_thread,
        reseeded,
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


@pytest.mark.parametrize("engine", ["native", "vmap"])
@pytest.mark.parametrize("kind", [np.ones, torch.ones])
def test_a_hook_that_writes_unseen_to_a_large_constant(kind, engine):
    def build():
        table = kind(1 << 19)
        memory = table if kind is np.ones else table.data
        hook = lambda model: memory.__setitem__(7, 0.5 * float(memory[7]))  # noqa: E731
        return scaled_by(lambda: table[7:9].sum()) | {"after_step": hook}

    [run] = short(**build(), engine=engine)
    assert_losses(run.losses, loop(**build())[1])


def test_a_run_sees_its_callers_context(engine):
    (weight := contextvars.ContextVar("weight", default=1)).set(3)
    assert_matches_the_loop(lambda: scaled_by(weight.get), engine, engine=engine)


def test_a_clock_is_read_at_every_step(capsys):
    [run] = short(**scaled_by(lambda: 1 + 0 * time.perf_counter()))
    assert run.engine == "eager" and "the step calls `perf_counter`" in capsys.readouterr().err


def test_the_watch_leaves_modules_and_attributes_as_they_were():
    log = []
    [run] = short(**around(lambda self, h: torch.tanh(h) + 0 * len(sys.argv), log=log))
    assert run.engine == "native" and run.model.log is log
    assert type(torch) is type(sys) is types.ModuleType and sys.getprofile() is None


SCALE = 1.0


def sets_a_global(scale):
    globals()["SCALE"] = scale
    return mlp()


class ByGlobal(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["lr"] = SCALE / 100
        super().step()


@pytest.mark.parametrize(
    "reader",
    [
        {"after_step": lambda model: model[0].bias.add_(SCALE / 100)},
        {"optimizer": ByGlobal},
        {"procedure": lambda run: (run.train(2), run.train(lr_factor=SCALE))},
    ],
    ids=["hook", "optimiser", "procedure"],
)
@pytest.mark.parametrize("engine", ["native", "vmap"])
def test_runs_that_pass_a_setting_through_a_global_train_one_at_a_time(reader, engine, capsys):
    options = {"grid": {"lr": 0.01, "scale": [1.0, 3.0, 5.0]}, "seeds": [0, 1], **reader}
    runs = short(sets_a_global, engine=engine, **options)
    assert "one run at a time: they share `SCALE`" in capsys.readouterr().err
    for run, plain in zip(runs, short(sets_a_global, engine="eager", **options), strict=True):
        assert_states(run.model, plain.model)


@pytest.mark.parametrize("engine", ["native", "vmap"])
def test_a_shared_list_gets_each_result_once_and_in_the_order_of_the_runs(engine, capsys):
    def procedure(run):
        for _ in range(4 - run.seed):  # so the last run is the first to finish
            run.train(1)
        results.append(run.seed)

    results = []
    short(procedure=procedure, seeds=range(4), engine=engine, threads=2)
    assert results == [0, 1, 2, 3] and "they share `results`" in capsys.readouterr().err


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
    "make_model", [mlp, lambda: Around(lambda self, h: h.double().float())], ids=["native", "vmap"]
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
    assert len(Reach([library["f0"]], foresees=True).codes) == 500


@pytest.mark.parametrize("engine", ["native", "vmap"])
def test_a_procedure_empties_a_cache_that_the_first_step_filled(engine):
    def train(engine):
        drawn = functools.cache(lambda: torch.rand(()))

        def procedure(run):
            for seed in range(2):
                run.train(3)
                drawn.cache_clear()
                torch.manual_seed(seed)
                drawn()

        return short(loss=lambda *given: drawn() * mse(*given), procedure=procedure, engine=engine)[0]

    assert_losses(train(engine).losses, train("eager").losses)


@pytest.mark.parametrize("engine", ["native", "vmap"])
def test_a_hook_fills_a_cache_at_a_late_step(engine):
    def train(engine):
        anchor = functools.cache(lambda model: model[0].weight.clone())

        def hook(model, step):
            if step > 5:
                model[0].weight.lerp_(anchor(model), 0.5)

        return short(after_step=hook, epochs=6, engine=engine)[0]

    assert_states(train(engine).model, train("eager").model)


@dataclasses.dataclass
class Settings:
    folder: Path = Path("runs")
    patience: datetime.timedelta = datetime.timedelta(1)
    layers: re.Pattern = re.compile("weight")

    @functools.cached_property
    def gain(self):
        return 2.0


@pytest.mark.filterwarnings("ignore:a remark")
@pytest.mark.parametrize(
    "factor",
    [
        lambda settings=Settings(): settings.gain,  # noqa: B008
        lambda: warnings.warn("a remark", stacklevel=1) or 1,
        lambda: logging.getLogger("step").info("a remark") or 1,
        lambda: float(np.sqrt(np.pi)) * int(os.environ.get("NO_SUCH_NAME", 1)),
        lambda: 1 + torch.backends.cudnn.enabled + torch.jit.is_scripting(),
    ],
    ids=["settings", "warning", "log", "numpy and os", "torch"],
)
def test_everyday_python_is_no_obstacle(factor, capsys):
    assert_matches_the_loop(lambda: scaled_by(factor), "native")
    assert not capsys.readouterr().err
