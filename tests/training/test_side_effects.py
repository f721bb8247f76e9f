"""Programs whose result depends on more than the step's arithmetic: on other runs, copies or side effects."""

import itertools
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench_kernels.errors import InputError
from tests.training.plain import adam, assert_states, loop, mlp, mse, short, table

FAST = pytest.mark.parametrize("engine", ["native", "vmap"])


def warm_start():
    previous = {}

    def procedure(run):
        if previous:
            run.model.load_state_dict(previous)
        run.train()
        previous.update(run.model.state_dict())

    return {"procedure": procedure}


def setting_that_a_method_reads():
    settings = {}

    class Shrinking(nn.Linear):
        def __init__(self, seed):
            super().__init__(4, 2)
            settings["keep"] = 0.5 / (1 + seed)

        def shrink(self):
            self.weight.data.mul_(settings["keep"])

    return {"make_model": Shrinking, "procedure": lambda run: (run.train(3), run.model.shrink(), run.train())}


def setting_in_the_environment():
    def procedure(run):
        os.environ["SIDE_EFFECT"] = str(0.5 / (1 + run.seed))
        run.train(3)
        run.train(lr_factor=float(os.environ["SIDE_EFFECT"]))

    return {"procedure": procedure}


def shared_iterator():
    factors = itertools.cycle([0.5, 0.9, 1.3])
    return {"procedure": lambda run: [run.train(3, lr_factor=next(factors)) for _ in range(2)]}


def relabelling(data):
    return {"data": data, "procedure": lambda run: (run.train(3), run.data[1].mul_(0.5), run.train())}


def relabelling_shared_data():
    return relabelling(table())


def relabelling_own_data():
    return relabelling(lambda seed: table(seed=seed))


def mask_for_one_stage():
    keep = torch.ones(24, dtype=torch.bool)

    def procedure(run):
        for flag in (True, False, True):
            keep[::2] = flag
            run.train(2)

    def loss(model, x, y, keep):
        return ((model(x) - y).square().sum(1) * keep).mean()

    return {"data": (*table(), keep), "loss": loss, "procedure": procedure, "seeds": [0]}


def hook_that_softens_labels():
    x, y = table()
    return {"data": (x, y), "after_step": lambda model: y.lerp_(model(x), 0.1), "seeds": [0]}


def hook_that_kept_the_losses():
    return {
        "procedure": lambda run: (run.notes.update(losses=run.losses), run.train()),
        "after_step": lambda run: run.model[0].weight.mul_(1 - run.notes["losses"][-1] / 100),
    }


def cache_by_version():
    def procedure(run):
        weight, cache = run.model[0].weight, {}
        for _ in range(3):
            run.train(2)
            cached = cache.setdefault(weight._version, weight.detach().clone())
        weight.data.copy_(cached)

    return {"procedure": procedure}


def assert_as_on_eager(build, engine):
    found, expected = (
        short(**{"seeds": range(3), **build()}, engine=each, threads=2) for each in (engine, "eager")
    )
    for run, plain in zip(found, expected, strict=True):
        assert_states(run.model, plain.model)
    return found


@FAST
@pytest.mark.parametrize(
    "build",
    [
        warm_start,
        setting_that_a_method_reads,
        shared_iterator,
        setting_in_the_environment,
        relabelling_shared_data,
        relabelling_own_data,
        mask_for_one_stage,
        hook_that_softens_labels,
        hook_that_kept_the_losses,
        cache_by_version,
    ],
)
def test_a_fast_engine_trains_as_one_run_after_another(build, engine):
    assert {run.engine for run in assert_as_on_eager(build, engine)} == {engine}


@FAST
def test_a_cache_that_the_first_model_fills_lets_the_runs_take_turns(engine, capsys):
    def make_model():
        return nn.Linear(widths.setdefault("input", 4), 2)

    widths = {}
    short(make_model, seeds=range(3), engine=engine)
    assert not capsys.readouterr().err


def tensor_with_its_own_optimiser():
    scale = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([scale], 0.05)
    return {
        "loss": lambda model, x, y: F.mse_loss(model(x) * scale, y),
        "procedure": lambda run: (run.train(3), optimizer.step(), run.train()),
    }


def patched_activation():
    def procedure(run):
        run.train(2)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(F, "relu", lambda x, inplace: F.gelu(x))
            run.train(2)
        run.train()

    return {"make_model": lambda: nn.Sequential(nn.Linear(4, 2), nn.ReLU()), "procedure": procedure}


def one_mask_for_two_passes():
    class Central(torch.optim.SGD):
        def step(self, closure):
            bias, losses = self.param_groups[0]["params"][-1].data, []
            for shift in (0.1, -0.2):
                with torch.random.fork_rng(devices=[]):
                    bias += shift
                    losses.append(closure())
            bias += 0.1 - (losses[0] - losses[1])

    return {"make_model": lambda: nn.Sequential(nn.Dropout(), mlp()), "optimizer": Central}


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (tensor_with_its_own_optimiser, "outside the model takes a gradient: `scale`"),
        (patched_activation, "changes a function of torch.nn.functional"),
        (one_mask_for_two_passes, "the optimiser sets the generator"),
    ],
)
def test_what_only_eager_gets_right(build, reason, capsys):
    assert {run.engine for run in assert_as_on_eager(build, "compiled")} == {"eager"}
    assert reason in capsys.readouterr().err
    with pytest.raises(InputError, match=reason):
        short(**build(), engine="vmap")


@pytest.mark.parametrize("seed", [0, 7])
def test_a_hook_that_seeds_the_generator_fixes_the_dropout_mask(seed):
    [run] = short(
        lambda: nn.Sequential(nn.Dropout(), mlp()),
        table(8),
        after_step=lambda model: torch.manual_seed(seed),
        seeds=[0],
        grid={"lr": [0.0]},
        epochs=4,
        shuffle=False,
    )
    assert run.engine == "eager" and len(set(run.losses[1:])) == 1


def test_a_step_that_makes_an_unseeded_generator_is_not_recorded():
    def loss(model, x, y):
        return mse(model, x, y) * (random.Random().random() > 1e-9)

    assert short(loss=loss)[0].engine == "eager"


@pytest.mark.parametrize(
    "is_penalised",
    [
        lambda model, weight: hasattr(weight, "sparse"),
        lambda model, weight: isinstance(weight, nn.Parameter),
        lambda model, weight: id(weight) == model.marked,
    ],
    ids=["attribute", "class", "identity"],
)
def test_vmap_drops_no_penalty_that_is_too_small_for_the_audit(is_penalised):
    def make_model():
        model = mlp()
        model[0].weight.sparse, model.marked = True, id(model[0].weight)
        return model

    def loss(model, x, y):
        penalty = sum(each.abs().sum() for each in model.parameters() if is_penalised(model, each))
        return mse(model, x, y) + 1e-7 * penalty

    with pytest.raises(InputError, match=r"other calls in a stack.*test_side_effects.py"):
        short(make_model, loss=loss, engine="vmap")


def test_one_runs_error_does_not_send_its_stack_down_the_fallback():
    def make_model(seed):
        model = mlp()
        model.register_buffer("singular_at", torch.tensor([[0.4 if seed == 1 else 5.0]]))
        return model

    def loss(model, x, y, progress):
        try:
            torch.linalg.cholesky((model.singular_at - progress).abs() - 0.01)
        except RuntimeError:
            return 3 * mse(model, x, y)
        return mse(model, x, y)

    with pytest.raises(InputError, match="the step catches an error"):
        short(make_model, loss=loss, seeds=range(3), engine="vmap")


@FAST
@pytest.mark.parametrize("make", [adam, lambda model: torch.optim.SGD(model.parameters(), 0.01, 0.9)])
def test_an_optimiser_that_the_user_kept_has_its_state_afterwards(make, engine):
    def optimizer(model):
        model.optimizer = make(model)
        return model.optimizer

    [run], (model, _) = short(optimizer=optimizer, engine=engine), loop(optimizer=optimizer)
    found, expected = (each.optimizer.state_dict()["state"] for each in (run.model, model))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


MASK = torch.eye(8, 4)


def with_hooks():
    """Its buffer is the caller's, so each run gets a copy of the model."""
    model = mlp()
    model.register_buffer("mask", MASK)
    model.gate = nn.Parameter(torch.ones(8))
    model.gate.gain = 2.0
    model[0].weight.register_hook(lambda gradient: gradient * model.mask)
    model[0].bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", -bias.grad))
    model[0].register_forward_hook(lambda *given, gate=model.gate: given[2] * gate * gate.gain)
    inner = model[2].forward
    model[2].forward = lambda h: inner(h).tanh()
    return model


def test_a_copy_of_the_model_keeps_its_hooks_and_closures():
    def procedure(run):
        run.notes["fork"] = run.fork()
        run.notes["fork"].train()
        run.train()

    [run], (model, _) = short(with_hooks, procedure=procedure, engine="eager"), loop(with_hooks)
    assert_states(run.model, model)
    assert_states(run.notes["fork"].model, model)


def test_a_schedule_whose_answers_a_hook_changes_is_refused(engine):
    def hook(model):
        state["factor"] *= 0.9

    state = {"factor": 1.0, "warmup": 2}
    short(after_step=hook, schedule=lambda step, steps: min(step / state["warmup"], 1), engine=engine)
    with pytest.raises(InputError, match="depends on `state`, which training changes"):
        short(after_step=hook, schedule=lambda step, steps: state["factor"], engine=engine)
