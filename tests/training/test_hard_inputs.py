"""Programs on which a fast engine could quietly differ from a plain loop, through the public interface."""

import contextlib
import dataclasses
import operator
import queue
import time
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from stagebench import Arm, InputError, Study, track_from_arrays, train
from tests.training.plain import assert_losses, assert_states, loop, mlp, mse, short, table

fast = pytest.mark.parametrize("engine", ["native", "vmap"])


@dataclasses.dataclass
class Settings:
    weight: float


GET_WEIGHT = operator.attrgetter("inner.weight")


def by_match(model):
    match model.settings.inner:
        case Settings(value):
            return value


def by_attrgetter(model):
    return GET_WEIGHT(model.settings)


@dataclasses.dataclass
class Outer:
    inner: Settings


def with_settings(w):
    model = mlp()
    model.settings = Outer(Settings(w))
    return model


def assert_each_as_if_alone(engine, grid, **options):
    for run in short(grid={"lr": [0.01], **grid}, seeds=range(3), engine=engine, epochs=3, **options):
        own = {key: [value] for key, value in run.config.items()}
        [alone] = short(grid=own, seeds=[run.seed], engine="eager", epochs=3, **options)
        assert run.engine == engine
        assert_losses(run.losses, alone.losses)
        assert_states(run.model, alone.model)


@fast
@pytest.mark.parametrize("read", [by_match, by_attrgetter])
def test_a_loss_reads_its_config_without_naming_it(read, engine):
    def loss(model, x, y):
        return read(model) * mse(model, x, y)

    assert_each_as_if_alone(engine, {"w": [1, 5]}, make_model=with_settings, loss=loss)


@fast
@pytest.mark.parametrize("read", [by_match, by_attrgetter])
def test_a_hook_reads_its_config_without_naming_it(read, engine):
    def hook(model):
        model[0].weight.mul_(1 - read(model) / 50)

    assert_each_as_if_alone(engine, {"w": [1, 5]}, make_model=with_settings, after_step=hook)


@fast
def test_two_files_with_the_same_function_and_other_globals(engine, tmp_path):
    losses = {}
    for name, weight in (("light", 1), ("heavy", 5)):
        path = tmp_path / f"{name}.py"
        path.write_text(
            f"WEIGHT = {weight}\ndef loss(model, x, y):\n    return WEIGHT * model(x).square().mean()\n"
        )
        scope = {}
        exec(compile(path.read_text(), str(path), "exec"), scope)
        losses[name] = scope["loss"]
    assert_each_as_if_alone(
        engine, {"pick": list(losses.values())}, loss=lambda model, x, y, pick: pick(model, x, y)
    )


def counter_in_a_large_array():
    counts = np.zeros(100_000)

    def count():
        counts[77] += 1
        return counts[77]

    return count


def counter_in_a_computed_global():
    name = "_".join(["computed", "calls"])
    globals()[name] = 0

    def count():
        globals()[name] += 1
        return globals()[name]

    return count


def counter_in_a_queue():
    calls = queue.SimpleQueue()

    def count():
        calls.put(None)
        return calls.qsize()

    return count


@pytest.mark.parametrize(
    "counter", [counter_in_a_large_array, counter_in_a_computed_global, counter_in_a_queue]
)
def test_a_counter_switches_the_loss_at_step_40(counter):
    def options():
        count = counter()
        return {"loss": lambda model, x, y: mse(model, x, y) * (1 if count() <= 40 else 3), "epochs": 16}

    [run] = short(**options())
    assert_losses(run.losses, loop(**options())[1])


class Wrapper(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


def wraps_by_a_closure(run):
    if run.evaluated is run.model:
        model = run.model
        run.evaluated = Wrapper(lambda x: model(x))


def averages_in_a_plain_tensor(run):
    if run.evaluated is run.model:
        mean = run.notes["mean"] = run.model.weight.detach().clone()
        run.evaluated = Wrapper(lambda x: x @ mean.T)
    run.notes["mean"].lerp_(run.model.weight, 0.5)


@pytest.mark.parametrize("hook", [wraps_by_a_closure, averages_in_a_plain_tensor])
def test_a_study_scores_the_weights_that_the_run_puts_forward(hook):
    x, _ = table(60, 38_500)
    track = track_from_arrays(x, x[:, :2].clone(), task="regression")
    arms = Arm("plain", lambda: nn.Linear(38_500, 2, bias=False)), Arm("other", after_step=hook)
    study = Study("scores", track, *arms, grid={"lr": [1e-5]}, epochs=4, batch_size=16)
    found, expected = (
        study.run(engine=engine, out=None, seeds=2, quiet=True).report["bench_report"]["idea"]["per_seed"]
        for engine in ("native", "eager")
    )
    assert_losses(found, expected, 1e-3)


def test_set_brings_back_a_rate_that_a_scheduler_has_lowered(engine):
    def optimizer(model, lr):
        made = torch.optim.SGD(model.parameters(), lr)
        model.scheduler = torch.optim.lr_scheduler.StepLR(made, 1, 0.1)
        return made

    def procedure(run):
        run.train(2)
        run.model.scheduler.step()
        run.train(2)
        run.set(lr=0.01)
        run.train()

    [run] = short(optimizer=optimizer, procedure=procedure, engine=engine)
    expected, _ = loop(
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01),
        schedule=lambda step, steps: 0.1 if step in (2, 3) else 1,
    )
    assert_states(run.model, expected, 1e-6)


def asks_by_hasattr(model, step):
    if hasattr(step, "bit_length") and step > 20:
        model[0].weight.mul_(0.9)


def asks_for_what_no_number_has(model, step):
    if not hasattr(step, "value") and step > 20:
        model[0].weight.mul_(0.9)


def asks_inside_try(model, step):
    try:
        if (step / 25).is_integer():
            model[0].weight.mul_(0.5)
    except AttributeError:
        pass


def hands_it_to_c_inside_try(model, step):
    with contextlib.suppress(TypeError):
        if int.__sub__(step, 20) > 0:
            model[0].weight.mul_(0.9)


@fast
@pytest.mark.parametrize(
    "hook", [asks_by_hasattr, asks_for_what_no_number_has, asks_inside_try, hands_it_to_c_inside_try]
)
def test_a_hook_takes_a_late_branch_by_the_steps_own_methods(hook, engine):
    [run], steps = short(after_step=hook, epochs=10, engine=engine), iter(range(30))
    assert_states(run.model, loop(after_step=lambda model: hook(model, next(steps)), epochs=10)[0])


@pytest.mark.parametrize("first_padded_row", [0, 20])
def test_the_padding_row_of_an_embedding_stays_zero_in_every_run(first_padded_row):
    def make_model():
        return nn.Sequential(nn.Embedding(5, 4, padding_idx=0), nn.Flatten(), nn.Linear(12, 2))

    tokens = torch.randint(1, 5, (40, 3), generator=torch.Generator().manual_seed(0))
    tokens[first_padded_row, 0] = 0
    data = tokens, table(40)[1]
    for run in short(make_model, data, seeds=range(3), engine="vmap"):
        assert not run.model[0].weight[0].any()
        assert_losses(run.losses, loop(make_model, data, seed=run.seed)[1])


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv1d(1, 3, 3, padding=1), nn.Linear(9, 2)

    def forward(self, x):
        return self.head(self.convolution(x[:, None]).as_strided((len(x), 9), (12, 1)))


def test_as_strided_on_a_convolutions_output():
    with contextlib.suppress(InputError):
        for run in short(Strided, seeds=range(3), engine="vmap"):
            assert_losses(run.losses, loop(Strided, seed=run.seed)[1])
    for run in short(Strided, seeds=range(16)):
        assert_losses(run.losses, loop(Strided, seed=run.seed)[1])


def test_a_step_reads_a_row_of_a_structured_array(engine):
    rows = np.array([(2.0, 1), (3.0, 2)], [("weight", float), ("kind", int)])

    def loss(model, x, y, row=rows[1]):
        return float(row["weight"]) * mse(model, x, y)

    for run in short(loss=loss, seeds=[0, 1], engine=engine):
        assert_losses(run.losses, loop(loss=loss, seed=run.seed)[1])


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize(
    "change", [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), nn.utils.weight_norm]
)
def test_a_fork_after_a_weight_has_become_a_computed_attribute(change):
    def procedure(run):
        run.train(2)
        change(run.model[0])
        run.train(1)
        (fork := run.fork()).train()
        run.notes["fork"] = fork.losses
        run.train()

    [run] = short(procedure=procedure)
    assert_losses(run.notes["fork"], run.losses, 1e-6)
    assert len(run.losses) == 6


def test_a_procedure_catches_an_error_and_trains_on(engine):
    def hook(run):
        if run.step == 4 and not run.notes:
            raise KeyError("enough")

    def procedure(run):
        try:
            run.train()
        except Exception:
            run.notes["stopped at"] = run.step
        run.train()

    [run] = short(after_step=hook, procedure=procedure, engine=engine)
    assert run.notes == {"stopped at": 4}
    assert_losses(run.losses, loop()[1])


def stepping_down(model):
    optimizer = torch.optim.Adam([{"params": [each]} for each in model.parameters()], 1e-4)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 10_000)


def test_a_budget_that_could_never_end_is_refused_at_once():
    start = time.process_time()
    with pytest.raises(InputError, match="of memory"):
        train(mlp, table(), mse, epochs=10**11, optimizer=stepping_down)
    assert time.process_time() - start < 20


def test_the_rates_of_many_groups_over_many_steps_take_a_few_megabytes():
    def peak(steps):
        def make_model():
            return nn.Sequential(nn.Linear(4, 2), *[nn.Linear(2, 2) for _ in range(23)])

        def procedure(run):
            run.train(10)
            tracemalloc.start()
            run.train()

        try:
            [run] = train(
                make_model, table(4), mse, steps=steps, optimizer=stepping_down, procedure=procedure
            )
            assert run.engine == "native" and len(run.losses) == steps
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30_000) < 20e6
