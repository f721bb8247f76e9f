"""GainGraph: its sparsity, its attention pattern, its lift, and the random builder."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING, Any

from stagebench.gain.groups import Cyclic, Edge, Group, whole_number
from stagebench.gain.oracle import Oracle
from stagebench_kernels.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from stagebench_kernels.attention import Pattern

# On a few vertices a simple graph can run out of free pairs before it is full; the builder then starts over.
BUILD_ATTEMPTS = 100


@dataclass(frozen=True)
class GainGraph:
    """A graph on the vertices 0 to n - 1 with edges (tail, head, gain). Loops and parallel edges are allowed.

    `refused` is the number of candidates that the oracle turned down, in a graph made by `random`.
    """

    n: int
    edges: Sequence[Edge]
    group: Group
    refused: int = field(default=0, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole_number(self.n, "the number of vertices", least=1))
        if not isinstance(self.group, Group):
            raise InputError(f"the group must be Cyclic(k) or Dihedral(k), not {self.group!r}")
        if not isinstance(self.edges, Iterable):
            raise InputError(f"the edges must be a list of (tail, head, gain), not {self.edges!r}")
        object.__setattr__(self, "edges", tuple(self._checked(*item) for item in enumerate(self.edges)))

    def _checked(self, index: int, edge: Any) -> Edge:
        try:
            tail, head, gain = edge
        except (TypeError, ValueError):
            raise InputError(f"edge {index} must be (tail, head, gain), not {edge!r}") from None
        try:
            for vertex in (tail, head):
                if not 0 <= whole_number(vertex, "a vertex") < self.n:
                    raise InputError(f"vertex {vertex} is outside 0 to {self.n - 1}")
            return int(tail), int(head), self.group.reduce(gain)
        except InputError as error:
            raise InputError(f"edge {index}: {error}") from None

    def violation(self) -> list[int] | None:
        """The indices of a connected set of edges that breaks its count, or None if the graph is sparse."""
        oracle = Oracle(self.n, self.group)
        for edge in self.edges:
            if witness := oracle.offer(edge):
                return sorted(witness)
        return None

    def is_sparse(self) -> bool:
        """Whether each connected F has 2|V(F)| edges at most: one less if cyclic, three if balanced."""
        return self.violation() is None

    def is_tight(self) -> bool:
        """Whether the graph is sparse and has as many edges as its group allows."""
        return len(self.edges) == _tight_size(self.n, self.group) and self.is_sparse()

    def lift(self) -> GainGraph:
        """The covering graph, over the trivial group: an edge (u, v, gain) joins each (u, g) to (v, g·gain).

        Vertex (v, g) is numbered `group.index(g) * n + v`.
        """
        group, n = self.group, self.n
        edges = [
            (sheet * n + tail, group.index(group.multiply(group.element(sheet), gain)) * n + head, 0)
            for sheet in range(group.order)
            for tail, head, gain in self.edges
        ]
        return GainGraph(n * group.order, edges, Cyclic(1))

    def pattern(self) -> Pattern:
        """The attention pattern in which a vertex attends to itself and along its edges, both ways."""
        from stagebench_kernels.attention import Pattern

        queries, keys, _ = zip(*self._directed(), strict=True)
        return Pattern([queries, keys], (self.n, self.n))

    def pair_gains(self) -> Tensor:
        """For each of `pattern().pairs`, the index in the group of the gain from its query to its key."""
        import torch

        gains: dict[tuple[int, int], int] = {}
        for query, key, gain in self._directed():
            if gains.setdefault((query, key), self.group.index(gain)) != self.group.index(gain):
                raise InputError(
                    f"a loop or parallel edge gives the pair ({query}, {key}) more than one gain"
                )
        return torch.tensor([gains[pair] for pair in sorted(gains)])

    def _directed(self) -> Iterator[Edge]:
        yield from ((vertex, vertex, self.group.identity) for vertex in range(self.n))
        yield from self.edges
        yield from ((head, tail, self.group.invert(gain)) for tail, head, gain in self.edges)

    @classmethod
    def random(cls, n: int, group: Group, edges: int = 51, seed: int = 0) -> GainGraph:
        """A connected, simple, sparse graph: the path 0, 1, 2, ..., then candidates that keep it sparse."""
        n = cls(n, (), group).n
        edges = whole_number(edges, "the number of edges")
        most = max(0, min(_tight_size(n, group), n * (n - 1) // 2))
        if edges > most:
            raise InputError(
                f"{edges} edges are too many for a simple sparse graph on {n} vertices over {group}: "
                f"{most} at most"
            )
        if edges < n - 1:
            raise InputError(f"a connected graph on {n} vertices has {n - 1} edges at least, not {edges}")
        rng = Random(whole_number(seed, "the seed", least=0))
        refused = 0
        for _ in range(BUILD_ATTEMPTS):
            oracle = Oracle(n, group)
            candidates = _candidates(oracle, n, rng)
            while len(oracle.edges) < edges and (candidate := next(candidates, None)):
                refused += oracle.offer(candidate) is not None
            if len(oracle.edges) == edges:
                return cls(n, oracle.edges, group, refused=refused)
        raise InputError(f"found no simple sparse graph with {edges} edges on {n} vertices over {group}")


def _tight_size(n: int, group: Group) -> int:
    if group.order == 1:
        return 2 * n - 3
    return 2 * n - 1 if group.is_cyclic else 2 * n


def _candidates(oracle: Oracle, n: int, rng: Random) -> Iterator[Edge]:
    """The path, then in random order each edge between two vertices that are not yet joined."""
    group = oracle.group
    for vertex in range(n - 1):
        yield vertex, vertex + 1, group.element(rng.randrange(group.order))
    tried: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
    closed: set[tuple[int, int]] = set()  # pairs that are joined, or were refused with every gain
    while len(closed) < (n - 1) * (n - 2) // 2:
        tail, head = sorted(rng.sample(range(n), 2))
        index = rng.randrange(group.order)
        if head - tail == 1 or (tail, head) in closed or index in tried[tail, head]:
            continue
        tried[tail, head].add(index)
        yield tail, head, group.element(index)
        if oracle.edges[-1][:2] == (tail, head) or len(tried[tail, head]) == group.order:
            closed.add((tail, head))
