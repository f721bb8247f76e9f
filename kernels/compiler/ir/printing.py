"""A graph as text, one instruction a line."""

from typing import Any

from .graph import Graph, Instruction
from .strides import View


def _operand(graph: Graph, operand: Any, typed: bool = False) -> str:
    """%3[8, 4] is all of buffer 3 in that shape. Any other view adds its offset and strides: %3[8]@1:(4)."""
    if not isinstance(operand, View):
        return "_" if operand is None else repr(operand)
    size, dtype = graph.buffers[operand.buffer]
    text = f"%{operand.buffer}{list(operand.shape)}"
    if operand.size != size or not operand.is_contiguous:
        text += f"@{operand.offset}:({', '.join(map(str, operand.strides))})"
    return f"{text} {str(dtype).removeprefix('torch.')}" if typed else text


def _line(graph: Graph, instruction: Instruction) -> str:
    outputs = ", ".join(_operand(graph, view, typed=True) for view in instruction.outputs)
    arguments = [_operand(graph, operand) for operand in instruction.inputs]
    arguments += [f"{name}={value}" for name, value in instruction.attributes]
    return f"{outputs} = {instruction.op}({', '.join(arguments)})"


def as_text(graph: Graph) -> str:
    read = {view.buffer for instruction in graph.instructions for view in instruction.reads}
    inputs = [*(("batch", view) for view in graph.columns), ("progress", graph.progress)]
    inputs += [(each.role, each.view) for each in graph.residents]
    lines = [f"{_operand(graph, view, typed=True)} = {role}" for role, view in inputs if view.buffer in read]
    lines += [_line(graph, instruction) for instruction in graph.instructions]
    if graph.loss != graph.progress:  # an update has none
        lines.append(f"loss = {_operand(graph, graph.loss)}")
    for each in graph.residents:
        for name, view in (("gradient", each.gradient), ("update", each.update)):
            lines += [f"{name} of %{each.view.buffer} = {_operand(graph, view)}"] if view else []
    return "\n".join(lines)
