"""The generated kernels against autograd: on a GPU, or else in Triton's interpreter."""

import functools
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from stagebench.models import Gpt, MlpTiny
from stagebench_kernels.compiler.gpu import chains
from stagebench_kernels.compiler.gpu.plan import Kernel, build_plan
from stagebench_kernels.compiler.trace.recording import Step, record
from tests.attention.conftest import mend_the_interpreter
from tests.native import tables
from tests.native.harness import autograd_step, weighed

RUNS = 2
TABLE = tables.TABLE | {
    "inverse functions": (
        lambda x, y: (x.asinh(), (x * x + 2).acosh(), (x.sin() / 2).asin(), (y.sin() / 2).acos(), x.atan2(y)),
        [(6, 19), (19,)],
    ),
    "signs and remainders": (lambda x, y: (x.copysign(y), x.hypot(y), x.fmod(y * y + 0.5)), [(6, 19), (19,)]),
}
NUMPY_NAMES = {
    "pow": "power",
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "sinh", "cosh", "tan2")},
}


@pytest.fixture
def device(triton_device, monkeypatch):
    if triton_device == "cpu":
        import triton.language as tl
        from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

        from stagebench_kernels.compiler.gpu import program

        class Libdevice:
            """The interpreter has none."""

            def __getattr__(self, name):
                function = getattr(np, NUMPY_NAMES.get(name, name))
                return lambda *x: tl.tensor(
                    TensorHandle(function(*(each.handle.data for each in x)), tl.float32), x[0].type
                )

        def to_bfloat16(builder, x, dtype):
            """The interpreter would cut the bits off."""
            return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

        monkeypatch.setattr(InterpreterBuilder, "create_fp_trunc", to_bfloat16)
        monkeypatch.setattr(program, "libdevice", Libdevice())
        mend_the_interpreter(monkeypatch)
    return triton_device


def recorded(model, loss, data):
    step = Step(lambda batch, _: loss(model, *batch), [*model.parameters()], [*model.buffers()], data)
    return record(step, len(data[0]))


def batches_of(plan, by_run, device):
    """The runs' data end to end, and each run's rows as the second step's."""
    runs, rows = len(by_run), len(by_run[0][0])
    order = torch.arange(runs * rows).view(runs, rows)
    given = {
        plan.batches.cursor: torch.ones(runs, 1, dtype=torch.int64),
        plan.batches.rows: torch.cat([order * 0, order], 1),
    }
    for buffer, *parts in zip(plan.batches.data, *by_run, strict=True):
        given[buffer] = torch.cat(parts).flatten().repeat(runs, 1)
    return {buffer: each.to(device) for buffer, each in given.items()}


def assert_matches_autograd(make_model, loss, make_data, device, precision="fp32", tolerance=3e-5):
    """Each run has weights and data of its own."""
    from stagebench_kernels.compiler.gpu.program import Program

    torch.manual_seed(0)
    runs = [SimpleNamespace(model=make_model(), data=make_data()) for _ in range(RUNS)]
    recordings = [recorded(run.model, loss, run.data) for run in runs]
    plan = build_plan(recordings[0].graph, len(runs[0].data[0]), precision)
    given = {
        view.buffer: torch.stack(tensors).detach().reshape(RUNS, tensors[0].numel()).to(device)
        for (view, *_), *tensors in zip(plan.graph.residents, *(x.tensors for x in recordings), strict=True)
    } | batches_of(plan, [run.data for run in runs], device)
    parameters = plan.graph.residents[: len([*runs[0].model.parameters()])]
    results = [plan.graph.loss, *(each.gradient for each in parameters)]
    for view in filter(None, results):
        given[view.buffer] = torch.full(
            (RUNS, plan.graph.buffers[view.buffer].size), torch.nan, device=device
        )
    Program(plan).run(given)
    for number, run in enumerate(runs):
        value, gradients = autograd_step(deepcopy(run.model), loss, run.data, precision)
        assert given[results[0].buffer][number, results[0].offset].item() == pytest.approx(
            value, tolerance, tolerance
        )
        largest = max(each.abs().max().item() for each in gradients if each is not None)
        for view, expected in zip(results[1:], gradients, strict=True):
            assert (view is None) == (expected is None)
            if view:
                allowed = tolerance * (expected.abs().max().item() + 0.05 * largest) + 1e-7
                torch.testing.assert_close(
                    given[view.buffer][number].cpu(), expected.flatten(), rtol=0, atol=allowed
                )
    return plan


def as_step(function, shapes):
    def loss(model, x):
        first, *others = model
        return weighed(function(x + first, *others))

    return (
        lambda: nn.ParameterList(torch.randn(each) for each in shapes),
        loss,
        lambda: (torch.randn(shapes[0]) / 2,),
    )


def features_of(function, shapes):
    """The operators and the elementwise functions of its plan, or none if it has no plan."""
    make_model, loss, make_data = as_step(function, shapes)
    try:
        recording = recorded(make_model(), loss, make_data())
        instructions = (
            [] if recording.checked else build_plan(recording.graph, shapes[0][0]).graph.instructions
        )
    except Exception:
        return set()
    steps = {step[0] for each in instructions if each.op == "elementwise" for step in each.attribute("steps")}
    kinds = {
        (each.op, *[bool(x) for x in each.inputs], *[x for x in each.attributes if type(x[1]) in (bool, str)])
        for each in instructions
        if each.op != "elementwise"
    }
    return steps | kinds


@functools.cache
def covering_rows():
    """Rows of the native engine's table, enough to reach all that the whole table does."""
    left, rows = {name: features_of(*row) for name, row in TABLE.items()}, {}
    while any(left.values()):
        name = max(left, key=lambda each: len(left[each]))
        rows[name] = left[name]
        left = {other: features - rows[name] for other, features in left.items()}
    return rows


@pytest.mark.parametrize("share", range(8))
def test_calls_match_autograd(share, device):
    for name in list(covering_rows())[share::8]:
        print(name)
        assert_matches_autograd(*as_step(*TABLE[name]), device)


def test_the_rows_reach_every_function():
    assert not chains._OF_FLOATS.keys() - set().union(*covering_rows().values())


SHAPES = settings(max_examples=5, phases=[Phase.generate])  # each is compiled anew
lengths = st.integers(1, 150)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@SHAPES
@given(m=lengths, k=lengths, n=lengths)
def test_linear_layers_of_any_size(precision, device, m, k, n):
    def layer(x, weight, bias, residual):
        return (F.linear(x.relu(), weight, bias) + residual).relu()

    assert_matches_autograd(*as_step(layer, [(m, k), (n, k), (n,), (m, n)]), device, precision)


@SHAPES
@given(rows=st.integers(1, 300), columns=st.integers(3, 70))
def test_rows_of_any_size(device, rows, columns):
    labels = torch.arange(rows) * 7 % columns

    def layers(x, weight, bias, table):
        x = F.layer_norm(x, (columns,), weight, bias) + F.embedding(labels, table)
        return F.cross_entropy(x, labels, reduction="none"), F.rms_norm(x, (columns,)).softmax(0).cos().sum(1)

    assert_matches_autograd(
        *as_step(layers, [(rows, columns), (columns,), (columns,), (columns, columns)]), device
    )


def test_long_sums_in_parts(device):
    tokens = torch.arange(771) * 7 % 23

    def layers(x, weight, table):
        return F.linear(x * F.embedding(tokens, table), weight.sin()).tanh()

    plan = assert_matches_autograd(*as_step(layers, [(771, 5), (3, 5), (23, 5)]), device)
    in_parts = [each.op for each in plan.graph.instructions if each.writes[0].shape[0] == 3]
    assert sorted(in_parts) == ["gemm", "lookup_backward"]


def test_an_mlp_is_one_kernel(device):
    def loss(model, x, y):
        return F.mse_loss(model(x), y)

    plan = assert_matches_autograd(MlpTiny, loss, lambda: (torch.randn(64, 16), torch.randn(64, 6)), device)
    assert len(plan.launches) == 1


def test_a_transformers_layers_share_their_kernels(device):
    def loss(model, x):
        return F.cross_entropy(model(x[:, :-1]).flatten(0, 1), x[:, 1:].flatten())

    plan = assert_matches_autograd(lambda: Gpt(19, 32), loss, lambda: (torch.randint(19, (5, 41)),), device)
    sources = [each.source for each in plan.launches if isinstance(each, Kernel)]
    assert len(set(sources)) < len(sources)


def test_an_index_out_of_range_reads_nothing_and_gives_nan(device):
    from stagebench_kernels.compiler.gpu.program import Program

    model, tokens = nn.Embedding(5, 3), torch.tensor([[0, 4], [0, 5], [-1, 0], [1 << 40, 0]])
    plan = build_plan(recorded(model, lambda model, x: model(x).sum(), (tokens[0],)).graph, 2)
    (table,), losses = plan.graph.residents, torch.zeros(4, 1, device=device)
    given = {table.view: torch.ones(4, 15), table.gradient: torch.zeros(4, 15)}
    Program(plan).run(
        {view.buffer: each.to(device) for view, each in given.items()}
        | {plan.graph.loss.buffer: losses}
        | batches_of(plan, tokens[:, None], device)
    )
    assert losses[0] == 6 and losses[1:].isnan().all()
