"""Folds elementwise steps into the epilogues of products and of BatchNorm, and chains the rest."""

from collections import defaultdict
from collections.abc import Sequence, Set

from ..ir.graph import Graph, Instruction
from ..ir.strides import Shape, View, merged, merged_shape
from ..ops.elementwise import FUNCTIONS

_MAX_VALUES = 48  # kMaxValues in elementwise.cpp
_MAX_RANK = 6


def _uses(instructions: Sequence[Instruction]) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
    """By buffer, the positions of its readers and of its writers."""
    readers, writers = defaultdict(list), defaultdict(list)
    for position, instruction in enumerate(instructions):
        for view in instruction.reads:
            readers[view.buffer].append(position)
        for view in instruction.writes:
            writers[view.buffer].append(position)
    return readers, writers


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
    readers, writers = _uses(instructions)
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


def _reshaped(chain: list[Instruction], shape: Shape) -> list[Instruction]:
    """Empty if strides cannot express that."""
    steps = []
    for step in chain:
        inputs = [x.reshaped(shape) if isinstance(x, View) else x for x in step.inputs]
        output = step.writes[0].reshaped(shape)
        if None in inputs or not output:
            return []
        steps.append(Instruction(step.op, tuple(inputs), (output,)))
    return steps


def _simplest(view: View) -> View:
    """Equal for views of the same elements in the same order."""
    return merged(view)[0]


def _joined(first: list[Instruction], second: list[Instruction]) -> list[Instruction] | None:
    """One chain, if each element of the second needs only the same element of the first."""
    made = {view.buffer: _simplest(view) for step in first for view in step.writes}
    if any(
        made[view.buffer] != _simplest(view) for step in second for view in step.reads if view.buffer in made
    ):
        return None
    steps = first + second
    outside = {_simplest(x) if isinstance(x, View) else x for step in steps for x in step.inputs}
    if len(outside - set(made.values())) + 2 * len(steps) > _MAX_VALUES:
        return None
    finer, coarser = sorted((first[0].writes[0].shape, second[0].writes[0].shape), key=len, reverse=True)
    return _reshaped(steps, finer) or _reshaped(steps, coarser)


def chain_elementwise(graph: Graph) -> Graph:
    """Moves each elementwise step down to its first reader, where that is elementwise too."""
    instructions, results = graph.instructions, graph.results
    readers, writers = _uses(instructions)
    chains = {position: [step] for position, step in enumerate(instructions) if step.op in FUNCTIONS}
    moved: dict[int, int] = {}  # from the position of a chain to that of the one which it joined

    def home(position: int) -> int:
        return home(moved[position]) if position in moved else position

    def made_by(position: int) -> list[int]:
        return [step.writes[0].buffer for step in chains[position]]

    def can_move(source: int, position: int) -> bool:
        buffers = made_by(source)
        waiting = (home(reader) for buffer in buffers for reader in readers[buffer])
        whole = all(len(writers[buffer]) == 1 for buffer in buffers)
        return whole and all(at == source or at >= position for at in waiting)

    for position in list(chains):
        made = [writers[buffer] for buffer in instructions[position].needs]
        sources = {home(each[0]) for each in made if len(each) == 1}
        for source in sorted(sources & chains.keys(), reverse=True):
            if can_move(source, position) and (joined := _joined(chains[source], chains[position])):
                chains[position], moved[source] = joined, position
                del chains[source]

    def escapes(buffer: int, position: int) -> bool:
        return buffer in results or any(home(reader) != position for reader in readers[buffer])

    output = []
    for position, instruction in enumerate(instructions):
        if position in chains:
            kept = {buffer for buffer in made_by(position) if escapes(buffer, position)}
            output.append(_as_one(chains[position], kept))
        elif instruction.op not in FUNCTIONS:
            output.append(instruction)
    return graph._replace(instructions=tuple(output))


def _as_one(chain: list[Instruction], kept: Set[int]) -> Instruction:
    """Each step is (function, arguments, output or None). Arguments count the inputs, then the steps."""
    shape = merged_shape(*[view for step in chain for view in step.views])
    if len(shape) > _MAX_RANK:
        raise NotImplementedError(f"a tensor of more than {_MAX_RANK} axes")
    steps = _reshaped(chain, shape)
    made = [step.writes[0] for step in steps]
    inputs = list(dict.fromkeys(view for step in steps for view in step.reads if view not in made))
    reals = list(dict.fromkeys(x for step in steps for x in step.inputs if isinstance(x, float)))
    outputs = [view for view in made if view.buffer in kept]
    numbers: dict[object, int] = {value: number for number, value in enumerate((*inputs, *reals, *made))}
    places = [outputs.index(view) if view in outputs else None for view in made]
    program = [
        (step.op, tuple([numbers[x] for x in step.inputs]), place)
        for step, place in zip(steps, places, strict=True)
    ]
    return Instruction("elementwise", (*inputs, *reals), tuple(outputs), (("steps", tuple(program)),))
