from itertools import combinations
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagebench.gain import Cyclic, Dihedral, GainGraph
from tests.gain.definition import Definition, matrix, orbit_rigidity_rank

CYCLIC = [Cyclic(k) for k in (1, 2, 3, 4, 6)]
ODD_DIHEDRAL = [Dihedral(k) for k in (1, 3, 5)]
GROUPS = [*CYCLIC, *ODD_DIHEDRAL, Dihedral(2), Dihedral(4)]


def draw_edge(rng, n, group, identity_share):
    ends = rng.sample(range(n), 2) if n > 1 and rng.random() < 0.9 else [rng.randrange(n)] * 2
    gain = group.identity if rng.random() < identity_share else group.element(rng.randrange(group.order))
    return *ends, gain


def switch(graph, rng):
    """An equivalent graph: gains conjugated at each vertex, edges reversed and shuffled."""
    group = graph.group
    at = [group.element(rng.randrange(group.order)) for _ in range(graph.n)]
    edges = [(u, v, group.multiply(group.multiply(at[u], g), group.invert(at[v]))) for u, v, g in graph.edges]
    edges = [(v, u, group.invert(g)) if rng.random() < 0.5 else (u, v, g) for u, v, g in edges]
    return GainGraph(graph.n, rng.sample(edges, len(edges)), group)


def borderline_graph(rng, n, group):
    """A sparse graph and one more edge. Identity gains are common, so that balanced sets hide in it."""
    identity_share = rng.choice([0, 0.6, 0.85])
    size = rng.randint(max(0, 2 * n - 5), 2 * n)
    edges = []
    for _ in range(8 * n):
        edge = draw_edge(rng, n, group, identity_share)
        if len(edges) < size and GainGraph(n, [*edges, edge], group).is_sparse():
            edges.append(edge)
    return switch(GainGraph(n, [*edges, draw_edge(rng, n, group, identity_share)], group), rng)


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_oracle_agrees_with_the_definition(group):
    rng, definition, sparse = Random(0), Definition(group), 0
    for _ in range(500):
        graph = borderline_graph(rng, rng.randint(1, 5), group)
        witness = graph.violation()
        if witness is None:
            sparse += 1
            assert definition.is_sparse(graph.edges), graph
        else:
            assert definition.breaks_count([graph.edges[i] for i in witness]), graph
    assert 50 < sparse < 450


@pytest.mark.parametrize("group", CYCLIC + ODD_DIHEDRAL, ids=str)
def test_oracle_agrees_with_the_orbit_rigidity_matrix(group):
    rng, points, sparse = Random(1), np.random.default_rng(1), 0
    for _ in range(40):
        graph = borderline_graph(rng, rng.randint(4, 10), group)
        assert graph.is_sparse() == (orbit_rigidity_rank(graph, points) == len(graph.edges)), graph
        sparse += graph.is_sparse()
    assert 0 < sparse < 40


@given(
    st.sampled_from([Cyclic(4), Dihedral(3), Dihedral(4)]),
    st.integers(5, 24),
    st.randoms(use_true_random=False),
)
def test_a_balanced_circuit_is_found_among_unbalanced_ones(group, n, rng):
    """A wheel is a (2,3)-circuit. The chords keep the graph within the other two counts."""
    wheel = [(0, v, group.identity) for v in range(1, n)]
    wheel += [(v, v % (n - 1) + 1, group.identity) for v in range(1, n)]
    chord_gains = [1] if group.is_cyclic else [(1, 0), (0, 1)]
    chords = [(*rng.sample(range(n), 2), gain) for gain in chord_gains]
    graph = switch(GainGraph(n, wheel + chords, group), rng)
    witness = graph.violation()
    assert len(witness) == len(wheel)
    assert Definition(group).breaks_count([graph.edges[i] for i in witness])


@given(st.sampled_from(GROUPS), st.data())
def test_groups_multiply_like_the_symmetries_they_stand_for(group, data):
    elements = st.integers(0, group.order - 1).map(group.element)
    g, h = data.draw(elements), data.draw(elements)
    assert np.allclose(matrix(group, group.multiply(g, h)), matrix(group, g) @ matrix(group, h))
    assert group.multiply(g, group.invert(g)) == group.identity == group.element(0)
    assert group.element(group.index(g)) == g


def test_balanced_k4_is_not_sparse():
    graph = GainGraph(4, [(u, v, 0) for u, v in combinations(range(4), 2)], Cyclic(4))
    assert not graph.is_sparse()
    assert graph.violation() == [0, 1, 2, 3, 4, 5]


def test_two_loops_in_a_cyclic_group_are_not_sparse():
    assert GainGraph(1, [(0, 0, 1), (0, 0, 2)], Cyclic(5)).violation() == [0, 1]


def test_a_rotation_and_a_reflection_loop_are_tight():
    assert GainGraph(1, [(0, 0, (1, 0)), (0, 0, (0, 1))], Dihedral(3)).is_tight()


def test_tight_needs_both_the_count_and_sparsity():
    triangle = [(0, 1, 0), (1, 2, 0), (2, 0, 0)]
    assert GainGraph(3, triangle, Cyclic(1)).is_tight()
    assert not GainGraph(3, triangle, Cyclic(2)).is_tight()
    assert not GainGraph(3, [*triangle[:2], (1, 0, 0)], Cyclic(1)).is_tight()
