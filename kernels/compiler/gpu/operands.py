"""Rewrites instructions into what their GPU kernels take.

Norms and attention save less than on the CPU, and recompute the rest. A long sum with a small result, such as
a weight's gradient, is split into parts that run side by side.
"""

from ..ir.graph import Graph, Instruction
from ..ir.strides import View
from ..ops.value import Builder
from .tiling import rows_per_tile

ATTENTION = ("attention", "attention_backward")

_SUMMED = {"gemm": (2, 1), "lookup_backward": (1, 1)}  # that axis of each of the first two inputs
_TERMS_PER_PART = 256
_MOST_PARTS = 64
_SMALL_RESULT = 1 << 16  # a larger one has tiles enough


class _Rewriter(Builder):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.buffers)
        self.last: list[Instruction] = []  # what no instruction waits for
        self._results = graph.results
        self._read = set[int]().union(*(each.needs for each in graph.instructions))
        self._forward: dict[View | float | None, Instruction] = {}  # by what it saves on the CPU

    def rewrite(self, instruction: Instruction) -> None:
        op, inputs, outputs = instruction[:3]
        if op == "normalize":
            self._forward[outputs[1]] = instruction = instruction._replace(outputs=outputs[:1])
        elif op == "normalize_backward":
            return self._normalize_backward(instruction)
        elif op == "attention":
            if any(inputs[3:]):
                raise NotImplementedError("attention with a mask or dropout")
            stats = self.new((*instruction.reads[0].shape[:3], 2)).view
            instruction = instruction._replace(inputs=inputs[:3], outputs=(outputs[0], stats))
            self._forward[outputs[1]] = instruction
        elif op == "attention_backward":
            saved = self._forward[inputs[4]].outputs
            instruction = instruction._replace(inputs=(*inputs[:3], *saved, inputs[5]))
        elif op in _SUMMED and (parts := _parts_of(instruction)) > 1:
            return self._in_parts(instruction, parts)
        self.instructions.append(instruction)

    def _normalize_backward(self, instruction: Instruction) -> None:
        by_x, *sums = (x if x.buffer in self._read | self._results else None for x in instruction.writes)
        rows, columns = instruction.reads[0].shape
        parts = [view and self.new((-(-rows // rows_per_tile(rows, columns)), columns)).view for view in sums]
        settings = self._forward[instruction.inputs[3]].attributes
        self.instructions.append(
            Instruction(instruction.op, instruction.inputs[:3], (by_x, *parts), settings)
        )
        for part, view in zip(parts, sums, strict=True):
            if part and view:
                self._add_up(part, view)

    def _in_parts(self, instruction: Instruction, parts: int) -> None:
        def split(view: View, axis: int) -> View:
            length = view.shape[axis] // parts
            strides = length * view.strides[axis], *view.strides[1:]
            return view.resized(axis, length).resized(0, parts)._replace(strides=strides)

        (result,) = instruction.writes
        inputs = *map(split, instruction.reads, _SUMMED[instruction.op]), *instruction.inputs[2:]
        partial = self.new((parts, *result.shape[1:])).view
        self.instructions.append(instruction._replace(inputs=inputs, outputs=(partial,)))
        self._add_up(partial, result)

    def _add_up(self, parts: View, whole: View) -> None:
        """Both are contiguous."""
        source = parts._replace(shape=(1, parts.shape[0], whole.size), strides=(0, whole.size, 1))
        summed = Instruction(
            "sum_columns", (source,), (whole._replace(shape=(1, whole.size), strides=(0, 1)),)
        )
        (self.instructions if whole.buffer in self._read else self.last).append(summed)


def _parts_of(instruction: Instruction) -> int:
    (result,), terms = instruction.writes, instruction.reads[1].shape[1]
    is_bare = len(instruction.reads) == 2 and ("relu", True) not in instruction.attributes
    if not is_bare or result.shape[0] > 1 or result.size > _SMALL_RESULT or not result.is_contiguous:
        return 1
    most = min(terms // _TERMS_PER_PART, _MOST_PARTS)
    return max((parts for parts in range(1, most + 1) if terms % parts == 0), default=1)


def for_gpu_kernels(graph: Graph) -> Graph:
    """Raises NotImplementedError."""
    rewriter = _Rewriter(graph)
    for instruction in graph.instructions:
        rewriter.rewrite(instruction)
    rewriter.instructions += rewriter.last  # where they share one launch
    return rewriter.into(graph)
