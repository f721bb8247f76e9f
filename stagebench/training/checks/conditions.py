"""A plan stands for one path through the user's Python: the one that the trial step's conditions chose."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.overrides import TorchFunctionMode

from stagebench.user_code import user_line
from stagebench_kernels.compiler.trace.checks import is_condition
from stagebench_kernels.modes import keywords_of

_PATIENCE = 4  # steps; planning costs about as much as these take in PyTorch
_FREE_DEPARTURES = 16


class Departure(BaseException):
    """A condition has another answer, so the step was not taken. The user's `except` must not catch it."""

    def __init__(self, drawn: bool = False) -> None:
        self.drawn = drawn  # the engine's own random numbers may be the cause


class Following(TorchFunctionMode):
    """Notes where PyTorch leaves the path. With `stop` it may not go on, for the guard has seen no other."""

    def __init__(self, answers: Sequence[int], stop: bool = True) -> None:
        super().__init__()
        self.left_at: str | None = None
        self._answers = iter(answers)
        self._stop = stop

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **keywords_of(func, kwargs))
        if is_condition(func, args) and self.left_at is None and result != next(self._answers, None):
            self.left_at = user_line()
            if self._stop:
                raise Departure
        return result


@dataclass
class Departures:
    """The steps of a run that PyTorch has taken in its plan's place."""

    count: int = 0
    where: str = ""
    _latest: int = -1
    _lead: int = 0  # rises by one with each such step, and falls by one, to 0, with each on the plan
    _switches: int = 0

    def note(self, step: int, where: str) -> None:
        if step != self._latest:
            self._lead = max(self._lead - (step - self._latest - 1), 0) + 1
            self.count, self.where, self._latest = self.count + 1, where, step

    @property
    def frequent(self) -> bool:
        return self.count > _FREE_DEPARTURES + self._latest // 3

    @property
    def lasting(self) -> bool:
        """Whether another path has become the usual one. Each switch takes more evidence than the last."""
        return self._lead >= _PATIENCE + 2 * self._switches

    def switch(self) -> None:
        self._lead, self._switches = 0, self._switches + 1
