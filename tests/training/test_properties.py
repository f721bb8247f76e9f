"""Three properties that the fast engines must have, on generated programs. The examples are seeded."""

import copy
import functools
import operator
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn, optim

from stagebench import Arm, Study, track_from_arrays
from tests.training import plain
from tests.training.plain import assert_losses, assert_states, table

fast = pytest.mark.parametrize("engine", ["native", "vmap"])
short = functools.partial(plain.short, threads=1)
DATA = table(20)


def examples(count):
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, phases=[Phase.generate]
    )


class Box:
    __slots__ = ("content",)
    __match_args__ = ("content",)

    def __init__(self, content):
        self.content = content


def by_match(box):
    match box:
        case Box(content):
            return content


def in_a_module(value):
    vars(module := types.ModuleType("holder"))["held"] = value
    return module


def with_own_globals(value):
    return eval("lambda: HELD", {"HELD": value})


def cached(value):
    (function := functools.cache(lambda: value))()
    return function


# Each is a way to keep a value, and the way to get it back. They nest.
CONTAINERS = [
    (lambda value: [None, value], operator.itemgetter(1)),
    (lambda value: {"key": value}, lambda kept: next(iter(kept.values()))),
    (lambda value: types.SimpleNamespace(field=value), operator.attrgetter("field")),
    (Box, by_match),
    (lambda value: lambda: value, operator.call),
    (lambda value: functools.partial(lambda x: x, value), operator.call),
    (lambda value: type("Made", (), {"held": staticmethod(lambda: value)})(), lambda kept: kept.held()),
    (in_a_module, lambda kept: getattr(kept, "dleh"[::-1])),
    (with_own_globals, operator.call),
    (cached, operator.call),
]
NUMBERS = [
    (float, lambda kept: kept),
    (torch.tensor, lambda kept: kept),
    (lambda value: np.full(3, value), lambda kept: float(kept[1])),
    (lambda value: torch.zeros(int(4 * value)), lambda kept: len(kept) / 4),
]
hiding_places = st.tuples(st.sampled_from(NUMBERS), *[st.sampled_from(CONTAINERS)] * 2)


class Net(nn.Module):
    def __init__(self, width=6, norm=False, read=lambda: 1.0):
        super().__init__()
        self.first, self.last, self.read = nn.Linear(4, width, bias=not norm), nn.Linear(width, 2), read
        self.norm = nn.BatchNorm1d(width) if norm else nn.Identity()

    def forward(self, x):
        return self.last(torch.tanh(self.norm(self.first(x)) * self.read()))


@fast
@examples(30)
@given(
    ways=hiding_places,
    reader=st.sampled_from(["model", "loss", "hook", "scheduler"]),
    values=st.lists(st.sampled_from([0.5, 0.75, 1.25, 2.0]), min_size=2, max_size=3, unique=True),
    norm=st.booleans(),
)
def test_a_config_in_a_grid_equals_that_config_alone_on_eager(engine, ways, reader, values, norm):
    def make_model(value):
        kept = functools.reduce(lambda held, way: way[0](held), ways, value)
        read = functools.partial(functools.reduce, lambda held, way: way[1](held), ways[::-1], kept)
        model = Net(norm=norm, read=read) if reader == "model" else Net(norm=norm)
        model.hidden = read
        return model

    def scheduled(model, lr):
        optimizer = optim.SGD(model.parameters(), lr)
        return optimizer, optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: float(model.hidden()) ** (step % 2)
        )

    options = {
        "model": {},
        "loss": {"loss": lambda model, x, y: F.mse_loss(model(x), y * model.hidden())},
        "hook": {"after_step": lambda model: model.last.bias.add_(model.hidden() / 20)},
        "scheduler": {"optimizer": scheduled},
    }[reader]
    for run in short(
        make_model, DATA, grid={"lr": 0.05, "value": values}, seeds=range(3), engine=engine, **options
    ):
        if run.seed == 2:
            [alone] = short(make_model, DATA, grid=run.config, seeds=[2], engine="eager", **options)
            assert run.engine == engine
            assert_losses(run.losses, alone.losses)
            assert_states(run.model, alone.model)


def average(run):
    if run.evaluated is run.model:
        run.evaluated = copy.deepcopy(run.model)
    for mean, weight in zip(run.evaluated.parameters(), run.model.parameters(), strict=True):
        mean.lerp_(weight, 0.2)


def put_forward_by_a_closure(run):
    if run.evaluated is run.model:
        run.evaluated, model = nn.Module(), run.model
        run.evaluated.forward = lambda x: 0.9 * model(x)


def widen_half_way(run):
    run.train(run.steps // 2)
    wider = Net(9)
    wider.last.bias.data.copy_(run.model.last.bias)
    run.replace(wider)
    run.train()


def decaying(model, lr, steps):
    optimizer = optim.AdamW(model.parameters(), lr)
    return optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def in_numpy(model, x, y):
    return float(np.abs(model(x).numpy() - y.numpy()).mean())


def with_halved_weights(model, x, y):
    halved = copy.deepcopy(model)
    for weight in halved.parameters():
        weight.mul_(0.5)
    return F.mse_loss(halved(x), y) + F.mse_loss(model(x), y)


ideas = st.fixed_dictionaries(
    {},
    optional={
        "model": st.sampled_from([functools.partial(Net, 4), functools.partial(Net, norm=True)]),
        "optimizer": st.sampled_from(["sgd", optim.RMSprop, decaying]),
        "after_step": st.sampled_from([average, put_forward_by_a_closure]),
        "procedure": st.just(widen_half_way),
    },
).filter(lambda idea: idea and not {"after_step", "procedure"} <= idea.keys())


@fast
@examples(6)
@given(
    idea=ideas, metric=st.sampled_from([None, in_numpy, with_halved_weights]), every=st.sampled_from([1, 4])
)
def test_a_studys_scores_equal_eagers(engine, idea, metric, every):
    x, noise = table(90)
    track = track_from_arrays(x, x[:, :2].tanh() + noise / 10, task="regression")
    scoring = {"metric": metric, "higher_is_better": False} if metric else {}
    arms = Arm("plain", Net), Arm("idea", **idea)
    study = Study(
        "scores", track, *arms, grid={"lr": [0.02]}, epochs=3, batch_size=16, eval_every=every, **scoring
    )
    found, expected = (
        study.run(engine=each, out=None, seeds=2, threads=1, quiet=True).report["bench_report"]
        for each in (engine, "eager")
    )
    assert_losses(found["baseline"]["full"]["per_seed"], expected["baseline"]["full"]["per_seed"], 1e-3)
    assert_losses(found["idea"]["per_seed"], expected["idea"]["per_seed"], 1e-3)


OPTIMIZERS = {
    "adamw": lambda model, lr, wd: optim.AdamW(model.parameters(), lr, weight_decay=wd),
    "class": lambda model, lr, wd: optim.Adam(model.parameters(), lr, weight_decay=wd),
    "recorded": lambda model, lr, wd: optim.NAdam(model.parameters(), lr, weight_decay=wd),
}
trains = st.tuples(st.just("train"), st.integers(1, 5), st.sampled_from([1.0, 0.5]))
changes = st.one_of(
    st.tuples(st.just("set"), st.sampled_from(["lr", "wd", "clip", "weight"]), st.sampled_from([0.01, 0.05])),
    st.tuples(st.just("replace"), st.sampled_from([1.0, 0.8])),
    st.tuples(st.just("edit"), st.sampled_from([0.5, 2.0])),
)
stages = st.lists(st.tuples(changes, trains), min_size=1, max_size=3).map(lambda pairs: sum(pairs, ()))
programs = st.tuples(trains, stages, st.tuples(st.just("fork"), stages), trains, stages).map(
    lambda parts: (parts[0], *parts[1], parts[2], parts[3], *parts[4])
)


def weighted(model, x, y, weight=1.0):
    return F.mse_loss(model(x), y) + weight * model.last.weight.square().mean()


def scaled_copy(model, factor):
    other = copy.deepcopy(model)
    other.first.weight.data.mul_(factor)
    return other


def by_the_handle(run, program, forks):
    for action, *details in program:
        if action == "train":
            run.train(details[0], lr_factor=details[1])
        elif action == "set":
            run.set(**{details[0]: details[1]})
        elif action == "replace":
            run.replace(scaled_copy(run.model, details[0]))
        elif action == "edit":
            run.model.read = functools.partial(float, details[0])
        else:
            by_the_handle(fork := run.fork(), details[0], forks)
            forks += fork.losses


def by_a_loop(model, optimizer, values, losses, program, forks):
    batches = list(zip(*(column.split(8) for column in DATA), strict=True))
    for action, *details in program:
        if action == "train":
            optimizer.param_groups[0].update(lr=values["lr"] * details[1], weight_decay=values["wd"])
            for _ in range(details[0]):
                optimizer.zero_grad()
                (loss := weighted(model, *batches[len(losses) % 3], values["weight"])).backward()
                nn.utils.clip_grad_norm_(model.parameters(), values["clip"])
                optimizer.step()
                losses.append(loss.item())
        elif action == "set":
            values[details[0]] = details[1]
        elif action == "replace":
            model.first.weight.data.mul_(details[0])
        elif action == "edit":
            model.read = functools.partial(float, details[0])
        else:
            by_a_loop(*copy.deepcopy((model, optimizer, values)), forked := [*losses], details[0], forks)
            forks += forked


@fast
@examples(15)
@given(program=programs, name=st.sampled_from(list(OPTIMIZERS)), norm=st.booleans())
def test_a_procedure_of_fork_replace_and_set_equals_its_plain_loop(engine, program, name, norm):
    values = {"lr": 0.01, "wd": 0.01, "clip": 10.0, "weight": 1.0}
    runs = short(
        lambda: Net(norm=norm),
        DATA,
        weighted,
        grid=values,
        optimizer="adamw" if name == "adamw" else OPTIMIZERS[name],
        procedure=lambda run: by_the_handle(run, program, run.notes.setdefault("forks", [])),
        seeds=[0, 1],
        engine=engine,
    )
    for run in runs:
        torch.manual_seed(run.seed)
        model, losses, forks = Net(norm=norm), [], []
        by_a_loop(model, OPTIMIZERS[name](model, 0.01, 0.01), dict(values), losses, program, forks)
        assert run.engine == engine
        assert_losses(run.losses + run.notes["forks"], losses + forks, 1e-3)
        assert_states(run.model, model, 1e-3)
