"""Lets the CPU's kernels on rows take over a neighbouring instruction, whose result is then never stored.

A sum takes the product before it, a norm's gradient the addition after it, and a log-softmax the lookup of
one entry in each row. After differentiation, and before layout.
"""

from collections.abc import Container
from typing import Any

from ..ir.graph import FLOAT, Graph, Instruction, uses
from ..ir.strides import View, merged, through
from ..ops.elementwise import FUNCTIONS
from ..ops.value import Builder
from .prune import prune

_DOTS = {"sum_rows": "dot_rows", "sum_columns": "dot_columns"}


class _Absorber(Builder):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.buffers)
        self._original, self._results = graph.instructions, graph.results
        self._readers, self._writers = uses(graph.instructions)
        self.changed: dict[int, Instruction | None] = {}  # by position

    def visit(self, position: int, instruction: Instruction) -> None:
        if instruction.op in _DOTS:
            self._dot(position, instruction)
        elif instruction.op == "normalize_backward":
            self._norm_gradient(position, instruction)
        elif instruction.op == "softmax" and instruction.attribute("logarithm"):
            self._pick(position, instruction)

    def _maker(self, view: View, ops: Container[str]) -> Instruction | None:
        makers = (self._original[position] for position in self._writers[view.buffer])
        return next((each for each in makers if each.op in ops), None)

    def _only_reader(self, view: View) -> int | None:
        readers = self._readers[view.buffer]
        return readers[0] if len(readers) == 1 and view.buffer not in self._results else None

    def _alongside(self, view: View, place: View, other: Any) -> View | None:
        """`other` matches the whole buffer `place` element by element. Gives its match for a view of that."""
        if not isinstance(other, View) or self.buffers[other.buffer].dtype != FLOAT:
            return None
        order = place.order
        found = through(view, *merged(place.permuted(order), other.expanded(place.shape).permuted(order)))
        return found if found and found.has_adjacent_columns else None

    def _is_never_stored(self, view: View) -> bool:
        return bool(self._maker(view, FUNCTIONS)) and self._only_reader(view) is not None

    def _dot(self, position: int, total: Instruction) -> None:
        (terms,) = total.reads
        product = self._maker(terms, ["mul"])
        if not product or self._only_reader(terms) is None:
            return
        factors = [self._alongside(terms, product.writes[0], x) for x in product.inputs]
        if None not in factors and not all(map(self._is_never_stored, product.reads)):
            self.changed[position] = Instruction(_DOTS[total.op], tuple(factors), total.outputs)

    def _norm_gradient(self, position: int, norm: Instruction) -> None:
        by_x, *sums = norm.writes
        wanted = [x if self._readers[x.buffer] or x.buffer in self._results else None for x in sums]
        self.changed[position] = norm._replace(outputs=(by_x, *wanted))
        reader = self._only_reader(by_x)
        if reader is None or reader in self.changed or self._original[reader].op != "add":
            return
        if any(position < at <= reader for x in sums for at in self._readers[x.buffer]):
            return
        terms, (total,) = self._original[reader].inputs, self._original[reader].writes
        place, other = terms if isinstance(terms[0], View) and terms[0].buffer == by_x.buffer else terms[::-1]
        if not isinstance(place, View) or place.shape != total.shape or not self.value(place).is_whole:
            return
        addend, output = (self._alongside(by_x, place, x) for x in (other, total))
        if addend and output and output.permuted(by_x.order).is_contiguous:
            inputs, outputs = (*norm.inputs[:-1], addend), (by_x._replace(buffer=total.buffer), *wanted)
            self.changed |= {position: None, reader: norm._replace(inputs=inputs, outputs=outputs)}

    def _pick(self, position: int, softmax: Instruction) -> None:
        """The cross-entropy with class labels, and its gradient."""
        (x,), (log_p,) = softmax.reads, softmax.writes
        rows, classes = log_p.shape
        readers = self._readers[log_p.buffer]
        if log_p.buffer in self._results or len(readers) != 2:
            return
        lookup, gradient = (self._original[reader] for reader in readers)
        if (lookup.op, gradient.op) != ("lookup", "softmax_backward") or gradient.reads[1] != log_p:
            return
        (table, labels), spread = lookup.reads, self._maker(gradient.reads[0], ["lookup_backward"])
        if not spread or spread.reads[1] != labels or labels.shape != (rows, 1):
            return
        tables = table, spread.writes[0]
        if any(each.shape != (rows, classes, 1) for each in tables):
            return
        if not all(each.is_contiguous and self.value(each).is_whole for each in (*tables, gradient.reads[0])):
            return
        by_row = labels, lookup.writes[0], spread.reads[0]
        labels, picked, by_picked = (self.value(each).reshape(rows).view for each in by_row)
        saved = log_p, self.new((rows,)).view
        forward = Instruction("pick_log_softmax", (x, labels), (picked, *saved))
        backward = Instruction("pick_log_softmax_backward", (by_picked, labels, *saved), gradient.outputs)
        self.changed |= {position: None, readers[0]: forward, readers[1]: backward}


def absorb_neighbours(graph: Graph) -> Graph:
    absorber = _Absorber(graph)
    for position, instruction in enumerate(graph.instructions):
        if not instruction.has_empty_operand:
            absorber.visit(position, instruction)
    if not absorber.changed:
        return graph
    changed = (absorber.changed.get(position, each) for position, each in enumerate(graph.instructions))
    absorber.instructions = [each for each in changed if each]
    return prune(absorber.into(graph))
