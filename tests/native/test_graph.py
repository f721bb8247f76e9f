"""A graph is its contents: runs share a plan exactly where they compute the same function."""

import itertools
import pickle

import torch
import torch.nn.functional as F

from stagebench_kernels.compiler.trace.recording import Step, record
from tests.training.plain import mlp, table


def graph_of(function, seed=0):
    torch.manual_seed(seed)
    model = mlp()
    step = Step(lambda batch, _: function(model(batch[0])).sum(), list(model.parameters()), [], table())
    return record(step, 8).graph


def test_runs_that_differ_only_in_their_tensors_have_one_graph():
    graph = graph_of(torch.tanh)
    assert len({graph, graph_of(torch.tanh, seed=1), pickle.loads(pickle.dumps(graph))}) == 1


def test_any_difference_in_value_or_gradient_gives_another_graph():
    def without_gradient(h):
        with torch.no_grad():
            factor = h.tanh()
        return h * factor

    functions = [
        lambda h: h * h.tanh(),
        lambda h: h.detach() * h.tanh(),
        without_gradient,
        lambda h: F.layer_norm(h, (2,)),
        lambda h: F.layer_norm(h, (2,), eps=0.1),
        lambda h: h * (h.long() * 2**30),
        lambda h: h * (h.int() * 2**30),
    ]
    assert all(a != b for a, b in itertools.combinations(map(graph_of, functions), 2))
