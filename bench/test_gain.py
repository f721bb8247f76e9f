"""Seconds to decide and to build gain graphs. The oracle has no peer, so its limits are absolute."""

from random import Random

import pytest

from stagebench.gain import Cyclic, Dihedral, GainGraph


def ring(n, group):
    """A tight graph whose unbalanced cycles are all long, which is what the oracle's search branches on.

    It is a strip of triangles with identity gains, closed into a ring by two or three edges with other gains.
    """
    strip = [(u, v, group.identity) for u in range(n) for v in (u + 1, u + 2) if v < n]
    gains = [1, 1] if group.is_cyclic else [(1, 0), (1, 0), (0, 1)]
    closing = [(n - 1, 0), (n - 2, 1), (n - 1, 1)]
    return GainGraph(n, strip + [(*ends, gain) for ends, gain in zip(closing, gains, strict=False)], group)


def shuffled(graph):
    return GainGraph(graph.n, Random(0).sample(graph.edges, len(graph.edges)), graph.group)


@pytest.mark.parametrize(
    ("name", "group", "vertices"), [("cyclic", Cyclic(4), 256), ("dihedral", Dihedral(3), 64)]
)
def test_oracle_on_a_tight_graph(race, name, group, vertices):
    n = vertices if race.timed else 12
    graphs = {
        "random": shuffled(GainGraph.random(n, group, edges=2 * n - group.is_cyclic)),
        "ring": ring(n, group),
        "shuffled ring": shuffled(ring(n, group)),
    }
    assert all(graph.is_tight() for graph in graphs.values())
    slowest = max(race({shape: graph.is_tight for shape, graph in graphs.items()}, rounds=3).values())
    race.record(f"gain oracle, {name}, {vertices} vertices: seconds", slowest, at_most=1)


def test_builder(race):
    seconds = race({"build": lambda: GainGraph.random(32, Cyclic(4), edges=51)}, rounds=5)
    race.note("gain builder, 51 edges: seconds", seconds["build"])
