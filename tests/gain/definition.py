"""Gain sparsity as defined, over all subsets, with the groups as 2x2 matrices."""

from itertools import combinations

import numpy as np

from stagebench.gain import Dihedral


def matrix(group, gain):
    turns, flip = gain if isinstance(group, Dihedral) else (gain, 0)
    angle = 2 * np.pi * turns / group.k
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return rotation @ np.diag([1, -1 if flip else 1])


class Definition:
    def __init__(self, group):
        self.group = group
        matrices = np.array([matrix(group, group.element(i)) for i in range(group.order)])
        products = matrices[:, None] @ matrices[None]
        distances = np.abs(products[:, :, None] - matrices).sum((-1, -2))
        self.table = distances.argmin(-1).tolist()
        self.inverse = [row.index(0) for row in self.table]
        self.cyclic_subgroups = [self.powers(i) for i in range(group.order)]

    def powers(self, element):
        found, power = {0}, element
        while power not in found:
            found.add(power)
            power = self.table[power][element]
        return found

    def breaks_count(self, edges):
        """Whether these edges are connected and too many. Follows every walk from one vertex."""
        vertices = {vertex for edge in edges for vertex in edge[:2]}
        if len(edges) <= 2 * len(vertices) - 3:
            return False
        steps = {vertex: [] for vertex in vertices}
        for tail, head, gain in edges:
            steps[tail].append((head, self.group.index(gain)))
            steps[head].append((tail, self.inverse[self.group.index(gain)]))
        start = edges[0][0]
        seen, frontier = {(start, 0)}, [(start, 0)]
        while frontier:
            vertex, walked = frontier.pop()
            for state in {(other, self.table[walked][gain]) for other, gain in steps[vertex]} - seen:
                seen.add(state)
                frontier.append(state)
        if {vertex for vertex, _ in seen} != vertices:
            return False
        closed = {walked for vertex, walked in seen if vertex == start}
        slack = 3 if closed == {0} else 1 if closed in self.cyclic_subgroups else 0
        return len(edges) > 2 * len(vertices) - slack

    def is_sparse(self, edges):
        subsets = (subset for size in range(1, len(edges) + 1) for subset in combinations(edges, size))
        return not any(self.breaks_count(subset) for subset in subsets)


def orbit_rigidity_rank(graph, rng):
    """Rank at generic points of the matrix whose rows are the gradients of |p(tail) - gain p(head)|²."""
    points = rng.normal(size=(graph.n, 2))
    rows = np.zeros((len(graph.edges), graph.n, 2))
    for row, (tail, head, gain) in zip(rows, graph.edges, strict=True):
        symmetry = matrix(graph.group, gain)
        row[tail] += points[tail] - symmetry @ points[head]
        row[head] += points[head] - symmetry.T @ points[tail]
    return np.linalg.matrix_rank(rows.reshape(len(rows), -1), tol=1e-9)
