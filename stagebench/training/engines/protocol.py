"""What the trainer and the audit ask of a fast engine."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from stagebench.training.checks.trial_step import TriedStep
from stagebench.training.run import RunState
from stagebench.training.updates.tape import Tape

Mode = Callable[[], AbstractContextManager[Any]]  # entered around each call of the loss


class Auditor(Protocol):
    """An engine that stacks runs calls these on one of them, with the others beside it. See `Audit`."""

    def before_steps(self, runs: int) -> None: ...

    def before_update(self, factor: float, runs: int) -> None: ...

    def after_steps(self, trained: int, runs: int) -> None: ...


class Mismatch(BaseException):
    """An engine's plan is wrong, and so is every run on it. The user's `except` must not catch it."""


class Unconfirmed(Mismatch):
    """One run cannot be trusted, as when it diverged where PyTorch does not. It starts again on eager."""


class Engine(Protocol):
    name: str

    def admit(self, state: RunState, step: TriedStep) -> Hashable:
        """Raises Unsupported, or returns what is equal for runs that share a plan. Changes no tensor."""

    def differentiated(self, state: RunState) -> list[Tensor]:
        """The parameters that get a gradient. Raises Unsupported if that depends on the batch's size."""

    def admit_tape(self, state: RunState, tape: Tape) -> None:
        """Raises Unsupported if `train` could not take this branch of `state.update`."""

    def train(self, state: RunState, lr_factors: np.ndarray, auditor: Auditor | None = None) -> np.ndarray:
        """Whole steps from `state.step`, which it leaves alone, up to the first loss that is not finite.

        A recorded update must have a tape for each of them. It may take fewer, and ends before a step that
        leaves the plan's path. If that is the first, raises Departure.
        """

    def backward(self, state: RunState, draw: int, auditor: Auditor | None = None) -> Tensor:
        """As `loss.backward()` on the next batch. `draw` counts a step's calls. May raise Departure."""

    def bf16_obstacle(self, state: RunState) -> str:
        """Why bf16 would make this run no faster, or nothing."""

    def steadied(self, state: RunState) -> AbstractContextManager[Mode]:
        """Inside, the engine has no randomness of its own, and PyTorch takes its step under the mode."""
