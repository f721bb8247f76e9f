"""The exact (2,3,1,0) gain-sparsity oracle, one edge at a time.

A set that breaks a count contains a circuit of that count's matroid, and a connected subset of a balanced or
cyclic set is again balanced or cyclic. So a graph is sparse exactly if it has no (2,0)-circuit, no cyclic
(2,1)-circuit and no balanced (2,3)-circuit.
"""

from collections import defaultdict
from collections.abc import Iterator

from stagebench.gain.groups import Edge, Gain, Group
from stagebench.gain.pebbles import Circuit, PebbleGame

ANY, CYCLIC, BALANCED = 0, 1, 3  # how far below 2|V(F)| each kind of set must stay


class Oracle:
    """A gain-sparse graph that grows, and refuses the edges that would break a count."""

    def __init__(self, vertices: int, group: Group) -> None:
        self.group = group
        self.edges: list[Edge] = []
        self._games = {slack: PebbleGame.empty(vertices, slack) for slack in (ANY, CYCLIC, BALANCED)}
        self._surplus: dict[int, Circuit] = {}  # edges outside the (2,3) game, with their circuits in it

    def offer(self, edge: Edge) -> Circuit | None:
        """Adds the edge, or leaves it out and returns the indices of a set that it would make too dense."""
        new = len(self.edges)
        self.edges.append(edge)
        circuits: dict[int, Circuit] = {}
        for slack, game in self._games.items():
            circuit = game.circuit(new, *edge[:2])
            if circuit is None:
                continue
            if violation := self._violation(slack, new, circuit):
                self.edges.pop()
                return violation
            circuits[slack] = circuit
        for slack, game in self._games.items():
            if slack not in circuits:
                game.add(new, *edge[:2])
        if BALANCED in circuits:
            self._surplus[new] = circuits[BALANCED]
        return None

    def _violation(self, slack: int, new: int, circuit: Circuit) -> Circuit | None:
        if slack == BALANCED:
            return self._balanced_circuit(new, self._games[BALANCED], {**self._surplus, new: circuit})
        # The (2,1)-circuits of a (2,0)-sparse graph are disjoint, so this is the only new one.
        if slack == ANY or self.group.generate_cyclic_group(gain for gain, _ in self._cycles(circuit)):
            return circuit
        return None

    def _balanced_circuit(self, new: int, game: PebbleGame, surplus: dict[int, Circuit]) -> Circuit | None:
        """Searches the (2,3)-circuits through `new` for a balanced one.

        A balanced circuit lacks some edge of each unbalanced cycle, so each edge of one such cycle in turn is
        exchanged for a surplus edge. A component of the (2,3) matroid has three surplus edges at most, `new`
        among them, so the recursion is two deep.
        """
        cycles = self._cycles(surplus[new])
        unbalanced = next((cycle for gain, cycle in cycles if gain != self.group.identity), None)
        if unbalanced is None:
            return surplus[new]
        for dropped in unbalanced - {new}:
            affected = [edge for edge, circuit in surplus.items() if dropped in circuit]
            substitute = next((edge for edge in affected if edge != new), None)
            if substitute is None:
                continue  # every circuit through `new` needs this edge
            exchanged = game.copy()
            exchanged.remove(dropped, *self.edges[dropped][:2])
            remaining = dict(surplus)
            for edge in sorted(affected, key=lambda edge: edge != substitute):
                if circuit := exchanged.circuit(edge, *self.edges[edge][:2]):
                    remaining[edge] = circuit
                else:
                    exchanged.add(edge, *self.edges[edge][:2])
                    del remaining[edge]
            if found := self._balanced_circuit(new, exchanged, remaining):
                return found
        return None

    def _cycles(self, connected: Circuit) -> Iterator[tuple[Gain, frozenset[int]]]:
        """The fundamental cycles of a breadth-first tree, as (gain of the walk from its root, edges)."""
        multiply, invert = self.group.multiply, self.group.invert
        incident = defaultdict(list)
        for edge in connected:
            tail, head, gain = self.edges[edge]
            incident[tail].append((edge, head, gain))
            incident[head].append((edge, tail, invert(gain)))
        order = [next(iter(incident))]
        potential: dict[int, Gain] = {order[0]: self.group.identity}
        path: dict[int, frozenset[int]] = {order[0]: frozenset()}
        walked = set()
        for vertex in order:
            for edge, other, gain in incident[vertex]:
                if edge in walked:
                    continue
                walked.add(edge)
                arrival = multiply(potential[vertex], gain)
                if other in potential:
                    yield multiply(arrival, invert(potential[other])), path[vertex] ^ path[other] | {edge}
                else:
                    potential[other], path[other] = arrival, path[vertex] | {edge}
                    order.append(other)
