"""One run to train, and the plain data that is left of it."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stagebench.statistics.wording import config_text
from stagebench.version import __version__
from stagebench_kernels.errors import InputError

NOT_FINITE = "it returned NaN or infinity"
VERSIONS = {"stagebench": __version__, "torch": str(torch.__version__), "numpy": np.__version__}
_CPU = " ".join(
    str(fact)
    for fact in map(torch.cpu.get_capabilities().get, ("cpu_name", "l1d_cache_size", "l2_cache_size"))
)


@dataclass(frozen=True)
class Candidate:
    """An arm at one config, with its source at the source's own. `epochs` is a budget that is being found."""

    arm: str
    config: Mapping[str, Any]
    source: "Candidate | None" = None
    epochs: int | None = None

    def identity(self) -> list[Any]:
        budget = [self.epochs] if self.epochs else []
        return [self.arm, sorted(self.config.items()), self.source and self.source.identity(), *budget]


@dataclass(frozen=True)
class StudyJob:
    candidate: Candidate
    seed: int

    @functools.cached_property
    def key(self) -> str:
        return json.dumps([self.seed, *self.candidate.identity()])

    def __str__(self) -> str:
        return f"seed {self.seed} of arm {self.candidate.arm!r} at {config_text(self.candidate.config)}"


@dataclass(frozen=True)
class Result:
    """All that a report needs from a finished run. It holds only JSON values."""

    value: float | None  # on validation for a run that only tunes, else on test; None if the run diverged
    engine: str
    isa: str
    costs: dict[str, float] = field(default_factory=dict)
    train_curve: list[float] = field(default_factory=list)
    validation_curve: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    measured: dict[str, Any] | None = None
    engine_note: str | None = None
    erased_init: bool = False  # in formats 1 and 2: `copy_init` replaced values that looked deliberate
    versions: dict[str, str] = field(default_factory=dict)  # of the packages that trained it
    trusted: bool = False  # whether only the user's word says that it belongs to this study
    validation_steps: list[int] = field(default_factory=list)  # of the curve's points; older runs lack them
    epoch_steps: int | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)  # the further ones, on test
    model: str | None = None  # its class
    crash: str | None = None  # why an arm's own `run` counts as diverged
    leave_outs: list[float | None] = field(default_factory=list)  # `value` without each block of test rows
    on_shuffled: float | None = None  # `value` with the test targets in a random order
    reseeded: int | None = None  # the seed that an arm's own `run` gave PyTorch, if not the run's
    first_losses: list[float] = field(default_factory=list)  # of a few steps, which rounding hardly moves
    losses_by_step: list[list[float]] = field(default_factory=list)  # a stretch's last step and mean loss
    cpu: str | None = f"{_CPU} {torch.backends.cpu.get_cpu_capability()}"  # what decides PyTorch's rounding

    @property
    def has_crashed(self) -> bool:
        """Unlike a NaN, a crash may have a cause that can be mended."""
        return self.crash not in (None, NOT_FINITE)


def values_of(results: Sequence[Result]) -> list[float | None]:
    return [result.value for result in results]


def plain(figures: Any, what: str) -> dict[str, Any]:
    """A user's dict as it would come back from JSON, so that fresh and saved runs look alike."""
    if not isinstance(figures, Mapping):
        raise InputError(f"{what} must be a dict, not {type(figures).__name__}")

    def convert(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            kind = type(value).__name__
            raise InputError(f"{what} may hold numbers, strings, lists, arrays and tensors, not {kind}")
        return value.tolist()

    return json.loads(json.dumps(dict(figures), default=convert))
