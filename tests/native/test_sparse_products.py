"""Products with a constant sparse matrix, and messages along edges, against autograd on the dense matrix."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from stagebench.training.engines.native.engine import step_of
from stagebench_kernels.compiler.trace.recording import record
from tests.native.harness import assert_function_matches, state_of
from tests.training.plain import assert_losses, assert_states, loop, short, table

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
NODES = 260


def scattered(rows, columns, density, seed=0):
    generator = torch.Generator().manual_seed(seed)
    present = torch.rand(rows, columns, generator=generator) < density
    present[-1, 0] = True
    return present * torch.randn(rows, columns, generator=generator)


def listed_twice(matrix):
    half = (matrix / 2).to_sparse()
    places, values = half.indices().repeat(1, 2), half.values().repeat(2)
    return torch.sparse_coo_tensor(places, values, matrix.shape, check_invariants=True)


PRODUCTS = {
    "sparse.mm": torch.sparse.mm,
    "@": lambda matrix, x: matrix @ x,
    "on the right": lambda matrix, x: x.T @ matrix.t(),
    "mv": lambda matrix, x: torch.mv(matrix, x[:, 0].contiguous()),
    "linear": lambda matrix, x: F.linear(matrix, x.T),
    "addmm": lambda matrix, x: torch.addmm(x[:1] * 2, matrix, x, beta=0.5, alpha=3),
}


@pytest.mark.parametrize("layout", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, listed_twice])
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_product_with_each_layout(name, layout, isa):
    matrix = layout(scattered(9, 7, 0.3))
    assert_function_matches(lambda x: PRODUCTS[name](matrix, x).sin(), [(7, 19)])


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 40), st.floats(0, 1), st.booleans())
def test_messages_of_any_shape(isa, targets, sources, width, density, weighted):
    matrix = scattered(targets, sources, density).to_sparse()
    (head, tail), weights = matrix.indices(), matrix.values()[:, None]

    def passed(x):
        messages = x[tail] * weights if weighted else x[tail]
        return x.new_zeros(targets, width).index_add(0, head, messages).sin()

    assert_function_matches(passed, [(sources, width)])


@pytest.mark.parametrize("name", ["@", "mv", "linear"])
@pytest.mark.parametrize("density", [0.01, 0.2])
def test_a_large_dense_constant_is_listed_where_it_is_mostly_zeros(name, density, isa):
    matrix = scattered(NODES, NODES + 3, density).T
    assert_function_matches(lambda x: PRODUCTS[name](matrix, x).sin(), [(NODES, 5)])

    def loss(model, x):
        return PRODUCTS[name](matrix, model.weight).sum() * x.sum()

    graph = record(step_of(state_of(nn.Embedding(NODES, 5), loss, (torch.ones(2),))), 2).graph
    assert any(each.op == "lookup" for each in graph.instructions) == (density < 0.1)


class Propagating(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("adjacency", scattered(NODES, NODES, 0.01))
        self.nodes = nn.Linear(NODES, 4)

    def forward(self, x):
        return x @ self.nodes(self.adjacency).T[:, :2]


def test_a_hook_may_fill_in_the_zeros():
    def fill(model):
        model.adjacency[:2] += 0.1

    [run] = short(Propagating, table(), engine="native", seeds=[0], after_step=lambda run: fill(run.model))
    model, losses = loop(Propagating, after_step=fill)
    assert_losses(run.losses, losses)
    assert_states(run.model, model)
