"""Models that a recording would get wrong. Under `compiled`, each must give the plain loop's result."""

import functools
import itertools
import random
import types
import warnings
from collections import deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench_kernels.errors import InputError
from tests.training.plain import assert_losses, assert_states, line_of, loop, mlp, mse, short, table

TRAPS = {}
CALLS = 0
HISTORY = []


def trap(build):
    """`build()` returns new arguments for a training, with all state at its start."""
    TRAPS[build.__name__] = build
    return build


class Around(nn.Module):
    """An MLP whose hidden layer passes through `middle(self, h)`."""

    def __init__(self, middle, **attributes):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(4, 8), nn.Linear(8, 2), middle
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def around(middle, **attributes):
    return {"make_model": lambda: Around(middle, **attributes)}


def scaled_by(factor):
    return {"loss": lambda model, x, y: factor() * mse(model, x, y)}


def prepared(prepare):
    def make_model():
        model = mlp()
        prepare(model)
        return model

    return {"make_model": make_model}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class ClippedOnceLarge(torch.autograd.Function):
    """Its backward pass is the identity on the first batches, so no check of one gradient would tell."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1, 1)


def late_outliers():
    x, y = table(400)
    x[-1], y[-1] = 30, 500
    return {"data": (x, y), "batch_size": 100}


@trap
def custom_backward():
    return around(lambda self, h: Reversed.apply(h))


@trap
def custom_backward_that_acts_late():
    return around(lambda self, h: ClippedOnceLarge.apply(h)) | late_outliers()


@trap
def tensor_hook():
    def middle(self, h):
        h.register_hook(lambda gradient: gradient.clamp(-1, 1))
        return h

    return around(middle) | late_outliers()


@trap
def parameter_hook():
    return prepared(lambda model: model[0].weight.register_hook(lambda gradient: -gradient))


@trap
def module_backward_hook():
    return prepared(lambda model: model[2].register_full_backward_hook(lambda _, into, out: (-into[0],)))


@trap
def forward_hook_that_remembers():
    means = []

    def hook(module, inputs, output):
        means.append(output.detach().mean())
        return output - means[len(means) // 2]

    return prepared(lambda model: model[0].register_forward_hook(hook))


@trap
def attribute_counter():
    def middle(self, h):
        self.calls += 1  # the counter
        return h * min(self.calls / 4, 1)

    return around(middle, calls=0)


@trap
def attribute_made_on_first_use():
    def middle(self, h):
        if not hasattr(self, "centre"):
            self.centre = h.detach().mean(0)
        return h - self.centre

    return around(middle)


@trap
def attribute_that_carries_a_tensor():
    def middle(self, h):
        self.mean = 0.5 * self.mean + 0.5 * h.detach().mean(0)
        return h - self.mean

    return around(middle, mean=torch.zeros(8))


@trap
def buffer_rebound():
    def middle(self, h):
        self.mean = 0.5 * self.mean + 0.5 * h.detach().mean(0)
        return h - self.mean

    return {"make_model": lambda: Around(middle, mean=nn.Buffer(torch.zeros(8)))}


@trap
def buffer_counter_that_branches():
    def middle(self, h):
        self.calls += 1
        return h.relu() if self.calls > 3 else h

    return {"make_model": lambda: Around(middle, calls=nn.Buffer(torch.tensor(0)))}


@trap
def class_counter():
    class Clock:
        ticks = 0

    def tick():
        Clock.ticks += 1
        return Clock.ticks

    return scaled_by(tick)


@trap
def closure_counter():
    calls = 0

    def tick():
        nonlocal calls
        calls += 1
        return 1 if calls < 5 else 3

    return scaled_by(tick)


@trap
def global_counter():
    global CALLS
    CALLS = 0

    def tick():
        global CALLS
        CALLS += 1
        return CALLS

    return scaled_by(tick)


@trap
def global_list():
    HISTORY.clear()
    return scaled_by(lambda: HISTORY.append(0) or len(HISTORY))


@trap
def mutable_default():
    return scaled_by(lambda seen=[]: seen.append(0) or len(seen))


@trap
def namespace_counter():
    state = types.SimpleNamespace(inner={"calls": 0})
    return scaled_by(lambda: state.inner.update(calls=state.inner["calls"] + 1) or state.inner["calls"])


@trap
def rotating_queue():
    weights = deque([1, 2, 3])
    return scaled_by(lambda: weights.rotate() or weights[0])


@trap
def iterator():
    return scaled_by(functools.partial(next, itertools.count(1)))


@trap
def python_generator():
    ramp = (1 + step // 4 for step in range(100))
    return scaled_by(lambda: next(ramp))


@trap
def numpy_counter():
    calls = np.zeros(1)
    return scaled_by(lambda: float(np.add(calls, 1, out=calls)[0]))


@trap
def tensor_counter():
    calls = torch.zeros(())
    return scaled_by(lambda: calls.add_(1).clone())


@trap
def own_random_generator():
    generator = random.Random(1)
    return scaled_by(lambda: 1 + (generator.random() > 0.8))


@trap
def own_numpy_generator():
    generator = np.random.default_rng(1)
    return scaled_by(lambda: generator.beta(2, 2))


@trap
def own_torch_generator():
    generator = torch.Generator().manual_seed(1)
    return scaled_by(lambda: torch.rand((), generator=generator))


@trap
def draw_that_branches():
    return around(lambda self, h: h.relu() if torch.rand(()) < 0.5 else h)


@trap
def branch_on_data():
    return around(lambda self, h: h / 10 if h.abs().max() > 10 else h) | late_outliers()


@trap
def branch_on_progress():
    return {"loss": lambda model, x, y, progress: mse(model, x, y) * (2 if progress > 0.5 else 1)}


@trap
def number_from_data():
    return around(lambda self, h: h / h.detach().std().item())


@trap
def detour_through_numpy():
    return around(lambda self, h: h - torch.from_numpy(np.median(h.detach().numpy(), 0)))


@trap
def shape_from_data():
    return {"loss": lambda model, x, y: (model(x) - y)[y > -1].square().mean()}


@trap
def caught_refusal():
    def middle(self, h):
        try:
            return h / max(float(h.detach().abs().max()), 10) * 10
        except Exception:
            return h

    return around(middle) | late_outliers()


@trap
def weights_changed_in_the_forward_pass():
    def middle(self, h):
        self.last.weight.data.mul_(0.9)
        return h

    return around(middle)


@trap
def gradient_penalty():
    def loss(model, x, y):
        out = model(x.requires_grad_())
        [slope] = torch.autograd.grad(out.sum(), x, create_graph=True)
        return F.mse_loss(out, y) + slope.square().mean()

    return {"loss": loss}


@trap
def last_steps_gradient():
    def middle(self, h):
        return h if self.last.bias.grad is None else h * 2

    return around(middle)


@trap
def autocast():
    def loss(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return F.mse_loss(model(x).float(), y)

    return {"loss": loss}


@trap
def checkpointing():
    return around(lambda self, h: torch.utils.checkpoint.checkpoint(torch.tanh, h, use_reentrant=False))


@trap
def spectral_norm():
    return prepared(lambda model: nn.utils.parametrizations.spectral_norm(model[0]))


@trap
def spectral_norm_as_a_hook():
    return prepared(lambda model: nn.utils.spectral_norm(model[0]))


@trap
def cumulative_batch_statistics():
    return prepared(lambda model: model.insert(0, nn.BatchNorm1d(4, momentum=None)))


@trap
def state_only_in_the_short_batch():
    def middle(self, h):
        if len(h) < 8:
            self.epoch += 1
        return h * self.epoch

    return around(middle, epoch=1) | {"data": table(20)}


@trap
def branch_only_in_the_short_batch():
    return around(lambda self, h: h / h.detach().std().item() if len(h) < 8 else h) | {"data": table(20)}


@trap
def parameter_used_only_in_the_short_batch():
    def make_model():
        return Around(lambda self, h: h + self.shift if len(h) < 8 else h, shift=nn.Parameter(torch.ones(8)))

    return {"make_model": make_model, "data": table(20)}


@trap
def hook_that_anneals():
    def cool(model):
        model.temperature *= 0.8

    return around(lambda self, h: (h / self.temperature).tanh(), temperature=1.0) | {
        "after_step": cool,
        "epochs": 5,
    }


@trap
def hook_that_anneals_a_shared_tensor():
    weight = torch.ones(())
    return scaled_by(lambda: weight) | {"after_step": lambda model: weight.mul_(0.9)}


@trap
def hook_that_prunes_a_buffer():
    def prune(model):
        model.mask[int(model.mask.sum()) - 1] = 0

    def make_model():
        return Around(lambda self, h: h * self.mask, mask=nn.Buffer(torch.ones(8)))

    return {"make_model": make_model, "after_step": prune}


@trap
def constant_drawn_per_seed():
    return {
        "make_model": lambda: Around(
            lambda self, h: h * self.a + self.b, a=torch.rand(8), b=torch.rand(()).item()
        )
    }


@trap
def weights_kept_in_a_list():
    def make_model():
        model = Around(lambda self, h: h * self.kept[0].sum())
        model.kept = [model.last.bias]
        return model

    return {"make_model": make_model}


@trap
def parameters_that_share_memory():
    def tie(model):
        model[2].bias = nn.Parameter(model[0].bias.data[3:5])

    return prepared(tie)


@trap
def buffer_that_follows_a_weight():
    def make_model():
        model = Around(lambda self, h: h * self.gain)
        model.gain = nn.Buffer(model.first.bias.detach())
        return model

    return {"make_model": make_model}


@trap
def attribute_that_follows_a_weight():
    def make_model():
        model = Around(lambda self, h: h * self.gain)
        model.gain = model.last.weight.data[1]
        return model

    return {"make_model": make_model}


@trap
def array_that_follows_a_weight():
    def make_model():
        model = Around(lambda self, h: h * float(self.gain[0]))
        model.gain = model.first.bias.detach().numpy()
        return model

    return {"make_model": make_model}


@trap
def global_set_by_each_model():
    setting = {}

    def make_model():
        setting["scale"] = 1 + torch.rand(()).item()
        return mlp()

    return {"make_model": make_model} | scaled_by(lambda: setting["scale"])


@trap
def hook_that_thaws_a_layer():
    frozen = prepared(lambda model: model[0].requires_grad_(False))
    return frozen | {"after_step": lambda model: model.requires_grad_(True)}


@trap
def hook_that_reads_gradients_through_the_model():
    class Regrowing(nn.Linear):
        def regrow(self):
            if self.weight.grad is not None:
                self.weight.sub_(0.1 * self.weight.grad.sign())

    return {"make_model": lambda: Regrowing(4, 2), "after_step": lambda model: model.regrow()}


@trap
def teacher_updated_in_the_loss():
    def add_teacher(model):
        model[1].teacher = nn.Parameter(model[2].bias.detach().clone(), requires_grad=False)

    def loss(model, x, y):
        with torch.no_grad():
            model[1].teacher.lerp_(model[2].bias, 0.2)
        return mse(model, x, y + model[1].teacher)

    return prepared(add_teacher) | {"loss": loss}


@trap
def fill_value_from_the_batch():
    def loss(model, x, y, progress):
        return mse(model, x, torch.where(progress > 0.7, torch.full_like(y, y.mean()), y))

    return {"loss": loss}


@trap
def fill_value_from_a_buffer():
    def make_model():
        model = Around(lambda self, h: h / h.new_full((8,), self.temperature))
        model.register_buffer("temperature", torch.tensor(1.0))
        return model

    return {"make_model": make_model, "after_step": lambda model: model.temperature.mul_(0.7)}


def largest_weights(weight: torch.Tensor) -> torch.Tensor:
    return (weight.abs() > weight.abs().mean()).float()


@trap
def scripted_mask_of_the_weights():
    with warnings.catch_warnings(action="ignore"):
        mask = torch.jit.script(largest_weights)
    return around(lambda self, h: h * mask(self.first.weight).sum(1))


@trap
def old_style_detach_behind_a_closed_gate():
    def middle(self, h):
        return h + self.gate * torch.autograd.Variable(h * h)

    return {"make_model": lambda: Around(middle, gate=nn.Parameter(torch.zeros(())))}


@trap
def state_on_a_tensor():
    def decay(model):
        model.first.bias.gain *= 0.7

    def make_model():
        model = Around(lambda self, h: h * self.first.bias.gain)
        model.first.bias.gain = 1.0
        return model

    return {"make_model": make_model, "after_step": decay}


@trap
def state_on_a_dict_subclass():
    class Settings(dict):
        gain = 1.0

    def middle(self, h):
        self.settings.gain *= 0.9
        return h * self.settings.gain

    return {"make_model": lambda: Around(middle, settings=Settings())}


@pytest.mark.parametrize("name", TRAPS)
def test_compiled_gives_the_plain_loops_result(name):
    runs, arguments = short(**TRAPS[name](), seeds=[0, 1]), TRAPS[name]()
    for run in runs:
        model, losses = loop(**arguments, seed=run.seed)
        assert_losses(run.losses, losses)
        assert_states(run.model, model)


@pytest.mark.parametrize("name", TRAPS)
def test_vmap_gives_the_plain_loops_result_or_refuses(name):
    try:
        runs = short(**TRAPS[name](), seeds=[0, 1], engine="vmap")
    except InputError as refusal:
        assert "the vmap engine cannot run this" in str(refusal)
        return
    arguments = TRAPS[name]()
    for run in runs:
        assert_losses(run.losses, loop(**arguments, seed=run.seed)[1])


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: np.random.rand()], ids=["random", "numpy"])
def test_draws_from_the_global_generators_depend_on_the_seed_alone(draw):
    options = scaled_by(draw) | {"grid": {"lr": 0}, "batch_size": 24, "epochs": 4}
    runs = short(**options, seeds=[0, 1])
    assert [run.engine for run in runs] == ["eager", "eager"]
    assert len(set(runs[1].losses)) == 4
    assert runs[1].losses == short(**options, seeds=[1], engine="eager")[0].losses


def test_one_line_names_the_state_and_the_users_line(capsys):
    short(**attribute_counter(), seeds=range(3))
    [line] = capsys.readouterr().err.splitlines()
    assert "training on eager" in line and "Around.calls" in line and line_of(__file__, "the counter") in line


def test_one_line_names_the_call_that_ruled_native_out(capsys):
    def loss(model, x, y):
        return (model(x) - y).double().abs().mean().float()  # the call

    assert [run.engine for run in short(loss=loss, seeds=range(12))] == ["vmap"] * 12
    [line] = capsys.readouterr().err.splitlines()
    assert (
        "training on vmap: not native" in line and "double" in line and line_of(__file__, "the call") in line
    )


@pytest.mark.parametrize("engine", ["vmap", "native"])
def test_an_engine_asked_for_by_name_refuses(engine):
    with pytest.raises(InputError, match=rf"the {engine} engine cannot run this: .*Around.calls"):
        short(**attribute_counter(), engine=engine)
