"""What the trainer and the audit ask of an engine."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.inspection import StepProfile
from stagebench.training.state import RunState
from stagebench.training.updates.tape import Tape

Mode = Callable[[], AbstractContextManager[Any]]  # entered around each call of the loss


class Examined(NamedTuple):
    """What the guard found out about a step."""

    snapshot: Snapshot
    outline: Hashable
    profile: StepProfile
    templates: dict[Hashable, Any]  # what the native engine keeps for the runs of this outline


class Engine(Protocol):
    name: str

    def admit(self, state: RunState, step: Examined) -> Hashable:
        """Raises Unsupported, or returns what is equal for runs that share a plan. Changes no tensor."""

    def differentiated(self, state: RunState) -> list[Tensor]:
        """The parameters that get a gradient. Raises Unsupported if that depends on the batch's size."""

    def admit_tape(self, state: RunState, tape: Tape) -> None:
        """Raises Unsupported if `train` could not take this branch of `state.update`."""

    def train(self, state: RunState, lr_factors: np.ndarray) -> np.ndarray:
        """Whole steps from `state.step`, which it leaves alone, up to the first loss that is not finite.

        A recorded update must have a tape for each of them. They end before a step that leaves the plan's
        path. If that is the first, raises Departure.
        """

    def backward(self, state: RunState, draw: int) -> Tensor:
        """As `loss.backward()` on the next batch. `draw` counts a step's calls. May raise Departure."""

    def bf16_obstacle(self, state: RunState) -> str:
        """Why bf16 would make this run no faster, or nothing."""

    def steadied(self, state: RunState) -> AbstractContextManager[Mode]:
        """Inside, the engine has no randomness of its own, and PyTorch takes its step under the mode."""
