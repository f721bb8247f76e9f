"""The executor refuses a plan or an argument that would take it outside its memory."""

import contextlib
import copy
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from stagebench_kernels import _native
from stagebench_kernels.compiler.cpu import plan
from stagebench_kernels.compiler.cpu.binding import as_column, as_floats, differentiate
from tests.native.corpus import CORPUS
from tests.native.harness import bound, native_step, weighed
from tests.native.tables import TABLE

NAMES = [
    "gru",
    "bidirectional lstm",
    "gpt by hand, tied",
    "encoder with dropout",
    "mixup",
    "rotary attention",
    "sparse",
    "integers",
]


def as_lists(item):
    return [as_lists(each) for each in item] if isinstance(item, list | tuple) else item


@cache
def real_step(name):
    """The fields of a real plan, and the arguments that it runs with."""
    torch.manual_seed(0)
    if name == "sparse":
        attend, shapes = TABLE["sparse attention, biased"]
        model, data = nn.ParameterList([torch.randn(shapes[1])]), (torch.randn(shapes[0]),)
        loss = lambda model, x: weighed(attend(x, model[0]))  # noqa: E731
    elif name == "integers":
        model, data = nn.Linear(19, 19), (torch.randn(4, 19),)
        loss = lambda model, x: weighed(TABLE["integer reductions"][0](model(x)))  # noqa: E731
    else:
        model, data, loss = CORPUS[name].make_model(), CORPUS[name].data, CORPUS[name].loss
    data = tuple(column[:4] for column in data)
    with mock.patch.object(_native, "Plan", tuple), mock.patch.object(plan, "_WORK_PER_PART", 1.0):
        binding = bound(model, loss, data, slices=2)
    residents = [as_floats(tensor) for tensor in binding.residents]
    return as_lists(binding.plan.native), residents, binding.patterns, list(map(as_column, data))


def run(fields, residents, patterns, columns, rows=range(4), threads=1):
    step = columns, np.array(rows), np.array([len(rows)]), np.zeros(1, np.float32), 0, 0
    return _native.differentiate((_native.Plan(fields), residents, patterns), step, [], threads)


def integer_places(item):
    for index, each in enumerate(item):
        if isinstance(each, list):
            yield from integer_places(each)
        elif type(each) is int:
            yield item, index


@settings(max_examples=300)
@given(
    name=st.sampled_from(NAMES),
    place=st.integers(0, 10**6),
    change=st.integers(0, 7),
    threads=st.sampled_from([1, 1, 2]),
)
def test_a_damaged_plan_is_refused_or_stays_in_bounds(isa, name, place, change, threads):
    """`make sanitize` sees any access outside the workspace. Here, the caller's data must survive."""
    fields, residents, patterns, columns = copy.deepcopy(real_step(name))
    places = list(integer_places(fields[1:]))[2:]
    holder, index = places[place * 7919 % len(places)]
    old = holder[index]
    new = [old + 1, old - 1, 0, -1, old * 2, fields[0] - 1, 2**31, 2**62][change]
    holder[index] = (new + 2**63) % 2**64 - 2**63
    with contextlib.suppress(ValueError, IndexError):
        run(fields, residents, patterns, columns, threads=threads)
    assert all(map(np.array_equal, columns, real_step(name)[3]))


def first_product(fields):
    return next(each for _, stage in fields[2] for each in stage if each[0] == "gemm")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda op, size: op.__setitem__(0, "conv"), "conv is no operator"),
        (lambda op, size: op[1].pop(), "wrong number of operands"),
        (lambda op, size: op[2].append(0), "wrong number of settings"),
        (lambda op, size: op[1].__setitem__(0, None), "wrong rank"),
        (lambda op, size: op[1][0].__setitem__(0, size), "outside the arena"),
        (lambda op, size: op[1][0].__setitem__(1, size), "outside the arena"),
        (lambda op, size: op[1][0][4].__setitem__(1, -1), "outside the arena"),
        (lambda op, size: op[1][0][4].__setitem__(1, 2**62), "outside the arena"),
        (lambda op, size: op[1][0].__setitem__(5, True), "wrong type"),
        (lambda op, size: op[1][0][3].__setitem__(2, 1), "shapes disagree"),
        (lambda op, size: op[1][1][4].__setitem__(2, 0), "adjacent elements"),
    ],
)
def test_a_bad_instruction_is_named(damage, message):
    fields = copy.deepcopy(real_step("gru")[0])
    damage(first_product(fields), fields[0])
    with pytest.raises(ValueError, match=message):
        _native.Plan(fields)


def test_arguments_that_do_not_fit_the_plan_are_refused():
    fields, residents, patterns, columns = real_step("sparse")
    assert np.isfinite(run(fields, residents, patterns, columns))
    for arguments, message in [
        ((residents[:-1], patterns, columns), "number of tensors"),
        (([each.ravel()[1:] for each in residents], patterns, columns), "size differs"),
        ((residents, [], columns), "pattern does not fit"),
        ((residents, [patterns[0][:-1]], columns), "pattern"),
        ((residents, patterns, [columns[0][:, 1:].copy()]), "width differs"),
        ((residents, patterns, columns, [0, 1, 2, 4]), "row index"),
        ((residents, patterns, columns, [0, 1]), "batch of its size"),
        ((residents, patterns, columns, range(4), 0), "threads"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(fields, *arguments)


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_is_an_error(label, isa):
    data = torch.ones(2, 3), torch.tensor([0, label])
    with pytest.raises(IndexError, match="out of range"):
        native_step(nn.Linear(3, 3), lambda model, x, y: F.cross_entropy(model(x), y), data)


@pytest.mark.parametrize("slices", [1, 6])
def test_a_fault_on_any_thread_is_an_error(slices, monkeypatch):
    monkeypatch.setattr(plan, "_WORK_PER_PART", 1.0)
    data = torch.ones(96, 3), torch.tensor([0] * 95 + [3])
    binding = bound(nn.Linear(3, 3), lambda model, x, y: F.cross_entropy(model(x), y), data, slices)
    for _ in range(10):
        with pytest.raises(IndexError, match="out of range"):
            differentiate(binding, list(map(as_column, data)), np.arange(96), 0.0, 0, 0, threads=3)


def test_an_integer_divided_by_zero_is_an_error(isa):
    data = torch.ones(2, 3), torch.tensor([1, 0])
    with pytest.raises(IndexError, match="divided by zero"):
        native_step(nn.Linear(3, 1), lambda model, x, n: (model(x)[:, 0] * (7 // n)).sum(), data)
