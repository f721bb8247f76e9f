"""Folds elementwise steps into the epilogues of products and of BatchNorm."""

from collections.abc import Set

from ..ir.graph import Graph, Instruction, uses
from ..ir.strides import View
from ..ops.elementwise import FUNCTIONS


def _like(view: View | float | None, kernel: Instruction) -> View | None:
    """The operand of an elementwise step as the epilogue would address it. Only `gemm` takes gaps."""
    reshaped = view.reshaped(kernel.writes[0].shape) if isinstance(view, View) else None
    if reshaped is None or reshaped.is_contiguous:
        return reshaped
    return reshaped if kernel.op == "gemm" and reshaped.has_adjacent_columns else None


def _with_epilogue(kernel: Instruction, step: Instruction, argument: int) -> Instruction | None:
    """An operator with the attribute `relu` adds its last input but one, applies the ReLU, then gates."""
    attributes = dict(kernel.attributes)
    if "relu" not in attributes:
        return None
    (*inputs, addend, gate), (made,) = kernel.inputs, kernel.writes
    output = _like(step.outputs[0], kernel)
    if output is None or _like(step.inputs[argument], kernel) != made.reshaped(made.shape):
        return None
    other = _like(step.inputs[1 - argument], kernel) if len(step.inputs) == 2 else None
    if step.op == "add" and other and not (addend or attributes["relu"] or gate):
        addend = other
    elif step.op == "relu" and not gate:
        attributes["relu"] = True
    elif step.op == "gate" and argument == 0 and other and not gate:
        gate = other
    elif step.op != "copy":
        return None
    return Instruction(kernel.op, (*inputs, addend, gate), (output,), tuple(attributes.items()))


def fuse_epilogues(graph: Graph, from_batch: Set[int]) -> Graph:
    """`from_batch` holds the products that will be summed over slices of the batch, which must stay bare."""
    instructions, results = graph.instructions, graph.results
    readers, writers = uses(instructions)
    fused: dict[int, Instruction] = dict(enumerate(instructions))
    for position, step in enumerate(instructions):
        for argument, view in enumerate(step.inputs if step.op in FUNCTIONS else ()):
            if not isinstance(view, View) or view.buffer in results or view.buffer in from_batch:
                continue
            if len(readers[view.buffer]) != 1 or len(writers[view.buffer]) != 1:
                continue
            (source,) = writers[view.buffer]
            if kernel := _with_epilogue(fused[source], step, argument):
                fused[position] = kernel
                del fused[source]
                break
    return graph._replace(instructions=tuple(fused.values()))
