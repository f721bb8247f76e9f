"""Joins elementwise steps into chains, each of which is one pass through memory."""

from collections.abc import Set
from functools import lru_cache
from itertools import takewhile

from ..ir.graph import Graph, Instruction, uses
from ..ir.strides import Shape, View, merged, merged_shape
from ..ops.elementwise import FUNCTIONS

_MAX_VALUES = 48  # kMaxOperands in plan.h
_MAX_RANK = 6
# These cost less than storing their result and loading it again.
_CHEAP = frozenset({"copy", "add", "sub", "mul", "neg", "abs", "relu", "lt", "le", "eq", "ne"})
_MOST_REPEATED = 3  # steps in a row

Chain = list[Instruction]


def _reshaped(chain: Chain, shape: Shape) -> Chain:
    """Empty if strides cannot express that."""
    steps = []
    for step in chain:
        inputs = [x.reshaped(shape) if isinstance(x, View) else x for x in step.inputs]
        output = step.writes[0].reshaped(shape)
        if None in inputs or not output:
            return []
        steps.append(Instruction(step.op, tuple(inputs), (output,)))
    return steps


@lru_cache(4096)
def _simplest(view: View) -> View:
    """Equal for views of the same elements in the same order."""
    return merged(view)[0]


def _made(chain: Chain) -> set[View]:
    return {_simplest(step.writes[0]) for step in chain}


def _read(chain: Chain) -> set[View]:
    return {_simplest(view) for step in chain for view in step.reads}


def _joined(first: Chain, second: Chain) -> Chain | None:
    """One chain, if each element of the second needs only the same element of the first."""
    made = _made(first)
    buffers = {view.buffer for view in made}
    if any(view.buffer in buffers for view in _read(second) - made):
        return None
    steps = first + second
    outside = {_simplest(x) if isinstance(x, View) else x for step in steps for x in step.inputs}
    if len(outside - made) + len(steps) > _MAX_VALUES:
        return None
    finer, coarser = sorted((first[0].writes[0].shape, second[0].writes[0].shape), key=len, reverse=True)
    if finer == coarser:
        return steps
    return _reshaped(steps, finer) or _reshaped(steps, coarser)


class _Chains:
    """The elementwise steps of a graph, by the position at which their chain runs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._readers, self._writers = uses(graph.instructions)
        self.chains = {position: [x] for position, x in enumerate(graph.instructions) if x.op in FUNCTIONS}
        self._stored = graph.results.union(*[x.needs for x in graph.instructions if x.op not in FUNCTIONS])
        self._moved: dict[int, int] = {}  # from the position of a chain to that of the one which it joined

    def _home(self, position: int) -> int:
        while position in self._moved:
            position = self._moved[position]
        return position

    def _can_wait(self, source: int, position: int) -> bool:
        """Whether nothing in between needs its results, or writes over them."""
        for (view,) in (step.writes for step in self.chains[source]):
            readers = takewhile(position.__gt__, self._readers[view.buffer])
            if any(source != self._home(reader) < position for reader in readers):
                return False
            if len(self._writers[view.buffer]) > 1 and view.size == self._graph.buffers[view.buffer].size:
                return False
        return True

    def _can_hurry(self, source: int, position: int) -> bool:
        """Whether nothing in between writes to its operands."""
        writers = [self._writers[view.buffer] for step in self.chains[source] for view in step.views]
        return not any(len(each) > 1 or position < self._home(each[0]) < source for each in writers if each)

    def _join(self, source: int, position: int) -> None:
        first, second = sorted((source, position))
        if joined := _joined(self.chains[first], self.chains[second]):
            self.chains[position], self._moved[source] = joined, position
            del self.chains[source]

    def join_readers(self) -> None:
        """Moves each step down to its first reader, where that is elementwise too."""
        for position in list(self.chains):
            made = [self._writers[buffer] for buffer in self._graph.instructions[position].needs]
            sources = {self._home(each[0]) for each in made if len(each) == 1}
            for source in sorted(sources & self.chains.keys(), reverse=True):
                if self._can_wait(source, position):
                    self._join(source, position)

    def join_siblings(self) -> None:
        """Joins chains that read the same elements, unless one would then wait for more kernels."""
        depths: dict[int, int] = {}  # by buffer, the most kernels on a path to it
        last_reader: dict[tuple[View, int], int] = {}
        for position, instruction in enumerate(self._graph.instructions):
            depth = max([depths.get(buffer, 0) for buffer in instruction.needs], default=0)
            for buffer in instruction.makes:
                depths[buffer] = max(depths.get(buffer, 0), depth + (instruction.op not in FUNCTIONS))
            if position in self.chains:
                read = [(view, depth) for view in _read(self.chains[position]) if 0 not in view.strides]
                siblings = {self._home(last_reader[x]) for x in read if x in last_reader}
                for source in sorted(siblings, reverse=True):
                    if position in self.chains and self._can_wait(source, position):
                        self._join(source, position)
                    elif position in self.chains and self._can_hurry(position, source):
                        self._join(position, source)
                last_reader.update(dict.fromkeys(read, position))

    def with_repeats(self, chain: Chain) -> Chain:
        """After copies of earlier chains' cheap steps, if those need only what it reads anyway."""
        at_hand, repeats, whole = _read(chain) - _made(chain), list[Instruction](), chain
        for view in sorted(at_hand, key=lambda view: (self._writers[view.buffer][:1], view)):
            steps = None if view.buffer in self._stored else self._steps_to(view, at_hand, _MOST_REPEATED)
            steps = _joined(repeats, steps) if steps and repeats else steps
            if steps and (longer := _joined(steps, chain)):
                at_hand, repeats, whole = at_hand | _made(steps), steps, longer
        return whole

    def _steps_to(self, view: View, at_hand: Set[View], most: int) -> Chain | None:
        writers = self._writers[view.buffer]
        step = self._graph.instructions[writers[0]] if len(writers) == 1 and most else None
        if not step or step.op not in _CHEAP or _simplest(step.writes[0]) != view:
            return None
        chain: Chain | None = [step]
        for x in dict.fromkeys(map(_simplest, step.reads)):
            if chain and x not in at_hand and 0 not in x.strides:
                earlier = self._steps_to(x, at_hand | _made(chain), most - 1)
                chain = earlier and _joined(earlier, chain)
        return chain


def chain_elementwise(graph: Graph, share_reads: bool = False) -> Graph:
    """With `share_reads`, chains that read the same elements join too, and cheap steps are repeated."""
    found = _Chains(graph)
    found.join_readers()
    if share_reads:
        found.join_siblings()
    needed, output = graph.results, []
    for position, instruction in reversed(list(enumerate(graph.instructions))):
        if chain := found.chains.get(position):
            kept = {step.writes[0].buffer for step in chain} & needed
            if not kept:
                continue
            chain = found.with_repeats(chain) if share_reads else chain
            instruction = _as_one(_leading_to(kept, chain), kept)
        elif instruction.op in FUNCTIONS:
            continue
        output.append(instruction)
        needed |= instruction.needs
    return graph._replace(instructions=tuple(reversed(output)))


def _leading_to(kept: Set[int], chain: Chain) -> Chain:
    needed, steps = set(kept), []
    for step in reversed(chain):
        if step.writes[0].buffer in needed:
            needed |= step.needs
            steps.append(step)
    return steps[::-1]


def _as_one(chain: Chain, kept: Set[int]) -> Instruction:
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
