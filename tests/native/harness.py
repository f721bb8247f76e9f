"""Runs one step's plan directly, without the engine's own check, and holds it against autograd."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from stagebench.training.engines.native.engine import step_of
from stagebench.training.run import BatchOrder, BuiltinOptimizer, Loss, RunState
from stagebench_kernels.compiler.cpu.binding import Binding, as_column, differentiate
from stagebench_kernels.compiler.cpu.plan import build_plan
from stagebench_kernels.compiler.trace.recording import record
from stagebench_kernels.precision import rounding

ALWAYS = [True] * 100  # what Python's conditions are taken to come to
ROUNDING = 2e-5  # of a tensor's largest element: some 170 roundings of fp32


def state_of(model, loss, data):
    order = BatchOrder(len(data[0]), len(data[0]), None)
    return RunState(0, 0, model, data, Loss(loss), order, BuiltinOptimizer("adam"), steps=1)


def bound(model, loss, data, slices=None, **options):
    """`slices` overrides the planner's choice, so that small cases reach the sliced paths."""
    run = state_of(model, loss, data)
    recording = record(replace(step_of(run), answers=dict.fromkeys([len(data[0])], ALWAYS)), len(data[0]))
    return Binding.of(build_plan(recording.graph, slices, **options), recording)


def native_step(model, loss, data, slices=None, key=0, precision="fp32"):
    binding = bound(model, loss, data, slices, precision=precision)
    return differentiate(binding, list(map(as_column, data)), np.arange(len(data[0])), 0.0, key, 0)


def autograd_step(model, loss, data, precision="fp32"):
    with rounding(precision):
        value = loss(model, *(column.clone() for column in data))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return value.item(), torch.autograd.grad(value, trained, allow_unused=True)


def assert_matches_autograd(
    model, loss, data, slices=None, in_double=False, tolerance=ROUNDING, precision="fp32"
):
    reference = deepcopy(model).double() if in_double else deepcopy(model)
    columns = [c.double() if in_double and c.is_floating_point() else c for c in data]
    wanted_loss, wanted = autograd_step(reference, loss, columns, precision)
    our_loss, ours = native_step(model, loss, data, slices, precision=precision)
    # A gradient that is zero in theory, as for attention's key bias, carries the others' rounding.
    largest = max((g.abs().max().item() for g in wanted if g is not None), default=0.0)
    assert abs(our_loss - wanted_loss) <= tolerance * max(abs(wanted_loss), 1.0)
    for got, expected in zip(ours, wanted, strict=True):
        assert (got is None) == (expected is None)
        if expected is not None:
            allowed = tolerance * (expected.abs().max().item() + 0.05 * largest) + 1e-7
            torch.testing.assert_close(got, expected.float(), rtol=0, atol=allowed)
    for got, expected in zip(model.buffers(), reference.buffers(), strict=True):
        torch.testing.assert_close(got, expected.to(got.dtype), rtol=tolerance, atol=tolerance)


def weighed(result):
    """A scalar that gives each element of each result a weight of its own."""
    parts = result if isinstance(result, tuple) else (result,)
    return sum(
        (x * torch.arange(1.0, x.numel() + 1).cos().reshape(x.shape)).sum() / x.numel() ** 0.5 for x in parts
    )


def assert_function_matches(function, shapes, slices=None, tolerance=ROUNDING, precision="fp32"):
    """Each argument gets a gradient. The first varies with the batch, along its first axis."""
    torch.manual_seed(0)
    model = nn.ParameterList(nn.Parameter(torch.randn(shape)) for shape in shapes)
    batch = 0.5 * torch.randn(shapes[0])

    def loss(model, x):
        first, *others = model
        return weighed(function(x + first, *others))

    assert_matches_autograd(model, loss, (batch,), slices, tolerance=tolerance, precision=precision)
