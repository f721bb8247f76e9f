"""The graph. It holds no tensor and none of the user's code, so equal graphs compute the same thing."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from .strides import View

FLOAT = torch.float32


class Buffer(NamedTuple):
    size: int
    dtype: torch.dtype

    @property
    def floats_each(self) -> int:
        """The room that an element takes in the arena."""
        return 2 if is_wide(self.dtype) else 1


class Instruction(NamedTuple):
    """Only elementwise operators and `assemble` take numbers as inputs. None is an absent operand."""

    op: str
    inputs: tuple[View | float | None, ...]
    outputs: tuple[View | None, ...]
    attributes: tuple[tuple[str, Any], ...] = ()
    flows: tuple[bool, ...] = ()  # whether a gradient flows to each input; empty if to none

    @property
    def reads(self) -> list[View]:
        return [view for view in self.inputs if isinstance(view, View)]

    @property
    def writes(self) -> list[View]:
        return [view for view in self.outputs if view is not None]

    @property
    def views(self) -> list[View]:
        return self.reads + self.writes

    @property
    def needs(self) -> set[int]:
        """The buffers that it reads."""
        return {x.buffer for x in self.inputs if isinstance(x, View)}

    @property
    def makes(self) -> set[int]:
        """The buffers that it writes."""
        return {view.buffer for view in self.outputs if view}

    @property
    def has_empty_operand(self) -> bool:
        return any(0 in view.shape for view in self.views)

    def attribute(self, name: str) -> Any:
        return dict(self.attributes)[name]


# A step may write its state. An outsider is a constant that wants a gradient, and must not get one.
Role = Literal["parameter", "state", "constant", "outsider"]


class Resident(NamedTuple):
    """A buffer that each run fills from a tensor of its own."""

    view: View
    role: Role
    update: View | None = None  # its contents from the next step on
    gradient: View | None = None


class Graph(NamedTuple):
    """No buffer is written after it has been read, so only the flow of data orders the instructions.

    Until the layout pass, each instruction also makes its own buffers, and writes them whole.
    """

    buffers: tuple[Buffer, ...]
    instructions: tuple[Instruction, ...]
    columns: tuple[View, ...]  # the batch
    progress: View
    residents: tuple[Resident, ...]  # the parameters first
    loss: View

    @property
    def batch_size(self) -> int:
        return self.columns[0].shape[0]

    @property
    def results(self) -> set[int]:
        """The buffers that outlive the instructions."""
        views = [view for each in self.residents for view in (each.update, each.gradient) if view]
        return {view.buffer for view in (self.loss, *views)}


def uses(instructions: Sequence[Instruction]) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
    """By buffer, the positions of its readers and of its writers."""
    readers, writers = defaultdict(list), defaultdict(list)
    for position, instruction in enumerate(instructions):
        for view in instruction.reads:
            readers[view.buffer].append(position)
        for view in instruction.writes:
            writers[view.buffer].append(position)
    return readers, writers


def is_wide(dtype: torch.dtype) -> bool:
    """Whether a float32 cannot hold all its values. Kernels keep those as int64, and all else as floats."""
    return not dtype.is_floating_point and dtype.itemsize > 2


def is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool
