"""Arithmetic on what `item()` gives has Python's bits, and is a fault wherever Python raises an error."""

import itertools
import math

import numpy as np
import pytest
import torch

from stagebench_kernels.compiler.cpu.binding import Binding, evaluate
from stagebench_kernels.compiler.cpu.plan import build_plan
from stagebench_kernels.compiler.ir.graph import Graph
from stagebench_kernels.compiler.ops.python_floats import BITS, FUNCTIONS, python_float
from stagebench_kernels.compiler.ops.value import Builder

NUMBERS = [0.0, -0.0, 0.3, -1.0, -2.5, 7.0, 1e-200, 1e200, math.inf, -math.inf, math.nan]
BINARY = "add sub mul lt le eq ne max min truediv pow hypot require_equal".split()  # noqa: SIM905


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_pythons(isa, name):
    builder, count = Builder(), 1 + (name in BINARY)
    columns, progress = [builder.new((1,), BITS) for _ in range(count)], builder.new(())
    result = python_float(name, columns)
    graph = builder.into(Graph((), (), tuple(x.view for x in columns), progress.view, (), result.view))
    binding = Binding(build_plan(graph, gradients=False), [], [], [])
    for operands in itertools.product(NUMBERS, repeat=count):
        try:
            expected = float(FUNCTIONS[name](*operands))
        except (ArithmeticError, ValueError):
            expected = None
        try:
            found = evaluate(binding, [np.array([[x]]).view(np.float32) for x in operands], np.arange(1))
        except IndexError:  # Python then takes the step
            assert expected is None or not math.isfinite(expected), operands
        else:
            assert found.view(torch.float64).item() == pytest.approx(expected, 3e-16, 0, nan_ok=True), (
                operands
            )
