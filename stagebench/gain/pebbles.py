"""The (2, slack) pebble game of Lee and Streinu: keeps every edge set F at |F| <= 2|V(F)| - slack."""

from dataclasses import dataclass

Circuit = frozenset[int]


@dataclass(frozen=True)
class PebbleGame:
    """Each vertex has two pebbles, and spends one on each edge that is directed away from it."""

    slack: int
    outgoing: list[dict[int, int]]  # for each vertex: edge -> the vertex it points to

    @classmethod
    def empty(cls, vertices: int, slack: int) -> "PebbleGame":
        return cls(slack, [{} for _ in range(vertices)])

    def copy(self) -> "PebbleGame":
        return PebbleGame(self.slack, [dict(edges) for edges in self.outgoing])

    def circuit(self, edge: int, u: int, v: int) -> Circuit | None:
        """The one minimal set that `edge` would push over the count, or None if it fits."""
        ends = {u, v}
        if 2 * len(ends) <= self.slack:
            return frozenset([edge])
        while sum(2 - len(self.outgoing[end]) for end in ends) <= self.slack:
            exhausted = self._fetch_pebble(ends)
            if exhausted is not None:
                return frozenset([edge, *(other for vertex in exhausted for other in self.outgoing[vertex])])
        return None

    def add(self, edge: int, u: int, v: int) -> None:
        """Adds an edge for which `circuit` has just returned None, which left a pebble on one of its ends."""
        if len(self.outgoing[u]) == 2:
            u, v = v, u
        self.outgoing[u][edge] = v

    def remove(self, edge: int, u: int, v: int) -> None:
        del self.outgoing[u if edge in self.outgoing[u] else v][edge]

    def _fetch_pebble(self, ends: set[int]) -> list[int] | None:
        """Brings a free pebble to `ends` by reversing a path. If there is none, returns what they reach."""
        reached = list(ends)
        came_from: dict[int, tuple[int, int]] = {}
        for vertex in reached:
            for edge, target in self.outgoing[vertex].items():
                if target in came_from or target in ends:
                    continue
                came_from[target] = vertex, edge
                if len(self.outgoing[target]) < 2:
                    self._reverse_path(target, came_from)
                    return None
                reached.append(target)
        return reached

    def _reverse_path(self, vertex: int, came_from: dict[int, tuple[int, int]]) -> None:
        while vertex in came_from:
            source, edge = came_from[vertex]
            del self.outgoing[source][edge]
            self.outgoing[vertex][edge] = source
            vertex = source
