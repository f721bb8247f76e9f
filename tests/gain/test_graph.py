import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from stagebench.gain import Cyclic, Dihedral, GainGraph
from tests.gain.definition import orbit_rigidity_rank


def components(graph):
    tails, heads, _ = zip(*graph.edges, strict=True)
    return connected_components(coo_array((np.ones(len(tails)), (tails, heads)), shape=(graph.n, graph.n)))[0]


@given(
    st.sampled_from([(Cyclic(1), 3), (Cyclic(2), 1), (Cyclic(4), 1), (Dihedral(3), 0)]),
    st.integers(5, 20),
    st.integers(0, 3),
    st.integers(0, 1000),
)
def test_builder_gives_connected_simple_independent_graphs(group_and_slack, n, below_tight, seed):
    group, slack = group_and_slack
    size = 2 * n - slack - below_tight
    graph = GainGraph.random(n, group, edges=size, seed=seed)
    assert (
        len({frozenset(edge[:2]) for edge in graph.edges if edge[0] != edge[1]}) == len(graph.edges) == size
    )
    assert [edge[:2] for edge in graph.edges[: n - 1]] == [(v, v + 1) for v in range(n - 1)]
    assert orbit_rigidity_rank(graph, np.random.default_rng(seed)) == size
    assert graph.is_tight() == (below_tight == 0)


def test_builder_depends_on_its_seed_alone():
    assert GainGraph.random(32, Cyclic(4), seed=3) == GainGraph.random(32, Cyclic(4), seed=np.int64(3))
    assert GainGraph.random(32, Cyclic(4), seed=3) != GainGraph.random(32, Cyclic(4), seed=4)


def test_the_count_binds_near_a_tight_graph_and_hardly_at_51_edges():
    def refused(edges):
        return sum(GainGraph.random(32, Cyclic(4), edges, seed).refused for seed in range(20))

    assert refused(51) <= 1
    assert refused(63) > 20


def test_the_builder_never_lists_a_groups_elements():
    assert GainGraph.random(16, Cyclic(10**12), edges=31).is_tight()


def test_smallest_graphs():
    assert GainGraph.random(1, Cyclic(1), edges=0).pattern().pairs.tolist() == [[0], [0]]
    assert GainGraph(3, [], Dihedral(2)).is_sparse()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GainGraph.random(32, Cyclic(4), edges=64), "63 at most"),
        (lambda: GainGraph.random(32, Dihedral(3), edges=65), "64 at most"),
        (lambda: GainGraph.random(4, Cyclic(4), edges=7), "6 at most"),
        (lambda: GainGraph.random(32, Cyclic(4), edges=30), "31 edges at least"),
        (lambda: GainGraph.random(32, 4), r"Cyclic\(k\) or Dihedral\(k\)"),
        (lambda: GainGraph(0, [], Cyclic(2)), "vertices must be at least 1"),
        (lambda: GainGraph(2, [(0, 1, 0), (0, 2, 0)], Cyclic(2)), "edge 1: vertex 2 is outside"),
        (lambda: GainGraph(2, [(-1, 1, 0)], Cyclic(2)), "vertex -1 is outside"),
        (lambda: GainGraph(2, [(0, 1)], Cyclic(2)), r"edge 0 must be \(tail, head, gain\)"),
        (lambda: GainGraph(2, [(0, 1, 0.5)], Cyclic(2)), "whole number, not 0.5"),
        (lambda: GainGraph(2, [(0, 1, 1)], Dihedral(3)), r"must be \(a, f\)"),
        (lambda: GainGraph(2, [(0, 1, (0, 2))], Dihedral(3)), r"must be \(a, f\)"),
        (lambda: GainGraph(2, [(0, 1, 0), (0, 1, 1)], Cyclic(2)).pair_gains(), "more than one gain"),
        (lambda: Cyclic(0), "at least 1"),
        (lambda: Dihedral(2.5), "whole number"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_pattern_has_self_pairs_and_both_directions_with_inverse_gains():
    graph = GainGraph(3, [(0, 1, 1), (2, 1, -2)], Cyclic(4))
    assert graph.pattern().pairs.tolist() == [[0, 0, 1, 1, 1, 2, 2], [0, 1, 0, 1, 2, 1, 2]]
    assert graph.pair_gains().tolist() == [0, 1, 3, 0, 2, 2, 0]


def test_a_loop_lifts_to_a_cycle():
    lift = GainGraph(1, [(0, 0, 1)], Cyclic(5)).lift()
    assert lift == GainGraph(5, [(v, (v + 1) % 5, 0) for v in range(5)], Cyclic(1))


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([(1, 0), (0, 1), (1, 1)], 6),  # r·s·rs = 1, though in the opposite order it is not
        ([(0, 1), (1, 0), (1, 1)], 2),
        ([(0, 0), (0, 0), (2, 1)], 3),
    ],
)
def test_lift_has_a_component_for_each_coset_of_the_closed_walks(gains, expected):
    triangle = GainGraph(3, [(v, (v + 1) % 3, gain) for v, gain in enumerate(gains)], Dihedral(3))
    assert components(triangle.lift()) == expected


def test_lift_keeps_each_vertex_degree():
    graph = GainGraph.random(32, Dihedral(4), edges=60)
    degrees = graph.pattern().pairs[0].bincount()
    assert graph.lift().pattern().pairs[0].bincount().tolist() == degrees.tolist() * 8
