"""A step as instructions over numbered buffers, with the rules that will differentiate them."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from .layout import View

if TYPE_CHECKING:
    from .value import Value


class Instruction(NamedTuple):
    """A C++ operator or one elementwise function. Only the latter takes floats as inputs."""

    op: str
    inputs: tuple[View | float | None, ...]
    outputs: tuple[View | None, ...]
    ints: tuple[int, ...] = ()
    reals: tuple[float, ...] = ()

    @property
    def reads(self) -> list[View]:
        return [view for view in self.inputs if isinstance(view, View)]

    @property
    def writes(self) -> list[View]:
        return [view for view in self.outputs if view is not None]


class Graph:
    """No buffer is written after it has been read, so only the flow of data orders the instructions."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.instructions: list[Instruction] = []
        self.tape: list[tuple[tuple[Value, ...], Callable[..., None]]] = []
        self.tracking = True  # as torch.is_grad_enabled()
        self.residents: dict[int, Tensor] = {}  # buffers that hold a run's own tensors
        self.constants: set[int] = set()  # the residents that no step changes
        self.consulted: list[Tensor] = []  # constants whose values have shaped the instructions
        self.scalars: dict[int, float] = {}  # buffers of one known number
        self.patterns: list[Any] = []
        self.copies: dict[View, Value] = {}  # so that a weight is packed once, however often it is used
        self.random_calls = 0
        self._facts: list[Hashable] = []

    def new_buffer(self, size: int) -> int:
        if size == 0:
            raise NotImplementedError("an empty tensor")
        self.sizes.append(size)
        return len(self.sizes) - 1

    def emit(
        self,
        op: str,
        inputs: "tuple[Value | float | None, ...]",
        outputs: "tuple[Value | None, ...]",
        ints: tuple[int, ...] = (),
        reals: tuple[float, ...] = (),
    ) -> None:
        views = tuple([x if x is None or isinstance(x, float) else x.view for x in inputs])
        self.instructions.append(
            Instruction(op, views, tuple([x.view if x else None for x in outputs]), ints, reals)
        )

    def differentiate_with(
        self,
        rule: Callable[..., None],
        inputs: "tuple[Value | float | None, ...]",
        outputs: "tuple[Value, ...]",
        *settings: Hashable,
    ) -> None:
        """Marks the outputs as tracked if an input is, and keeps `rule(gradients, *output gradients)`.

        `settings` are whatever else the rule depends on that the instructions do not show.
        """
        tracked = tuple([getattr(x, "tracked", False) for x in inputs])
        if self.tracking and any(tracked):
            for output in outputs:
                output.tracked = True
            self.tape.append((outputs, rule))
            self._facts.append((len(self.instructions), rule.__code__, tracked, settings))

    def fingerprint(self) -> Hashable:
        """Equal for two graphs exactly if they compute the same function of their residents."""
        return tuple(self.sizes), tuple(self.instructions), tuple(self._facts), tuple(self.residents)
