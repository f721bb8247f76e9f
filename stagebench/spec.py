"""What a study is, as checked data: which arms are compared, on which track, at what budget."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from stagebench.options import PROTOCOLS
from stagebench.tracks.track import Track
from stagebench.training.recipe import check_takes_model
from stagebench_kernels.errors import InputError, check_choice

Grid = Mapping[str, Sequence[Any]]
MOST_CONFIGS = 100_000  # of an arm


@dataclass(frozen=True, eq=False)
class Arm:
    """One way to train. What an arm leaves out it takes from the baseline, and the loss from the track.

    model, loss, optimizer, groups, schedule, after_step, procedure: as in `stagebench.train`. Besides the
        grid's keys, these functions may name `seed`, `data` (the seed's `Splits`) and `source`.
    grid: values to tune; each key adds to the study's grid or replaces its values there.
    source: an arm to train first on the same seed, at its best config, such as a teacher or a model to
        prune. A function that names `source` gets that finished run. Its training counts as this arm's cost.
    copy_init: start from the baseline's initial parameters wherever name and shape match. An idea about
        initialisation turns this off.
    """

    name: str
    model: Callable[..., torch.nn.Module] | None = None
    _: KW_ONLY
    loss: Callable[..., torch.Tensor] | None = None
    optimizer: str | Callable[..., Any] | None = None
    groups: Callable[..., Any] | None = None
    schedule: Callable[..., float] | None = None
    after_step: Callable[..., Any] | None = None
    procedure: Callable[..., Any] | None = None
    grid: Grid = field(default_factory=dict)
    source: "Arm | None" = None
    copy_init: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise InputError(f'an arm starts with its name, as in Arm("gelu", model), not {self.name!r}')
        if isinstance(self.model, torch.nn.Module):
            raise InputError(
                f"arm {self.name!r} needs a function that builds a new model for each run, not a model: "
                f"write `lambda: {type(self.model).__name__}(...)`"
            )
        for role in ("model", "loss", "groups", "schedule", "after_step", "procedure"):
            if getattr(self, role) is not None and not callable(getattr(self, role)):
                raise InputError(f"the {role} of arm {self.name!r} must be a function")
        check_takes_model("loss", self.loss)
        if self.source is not None and not isinstance(self.source, Arm):
            raise InputError(f"the source of arm {self.name!r} must be an Arm, not {self.source!r}")
        object.__setattr__(self, "grid", _checked_grid(self.grid, f"arm {self.name!r}"))


@dataclass(frozen=True)
class Signature:
    """What the idea's mechanism predicts about the trained models, stated beforehand.

    measure: `measure(run, data)` for one finished run (`.model`, `.notes`, `.seed`, `.config`) of the
        baseline or of an idea, and its seed's `Splits`. It returns a dict of numbers, strings and lists of
        them; tensors and arrays become lists. Gradients are enabled, and the model is in evaluation mode.
    judge: `judge(baseline, idea)`, each a list of those dicts in seed order, without the seeds on which an
        arm diverged. It returns the figures to report, as a dict, and whether they confirm the prediction.
    """

    prediction: str
    measure: Callable[..., Mapping[str, Any]]
    judge: Callable[[list[dict[str, Any]], list[dict[str, Any]]], tuple[Mapping[str, Any], bool]]


@dataclass(frozen=True, eq=False)
class StudySpec:
    """The fields of a `Study`, which documents them and adds `run`."""

    name: str
    track: Track
    baseline: Arm
    idea: Arm | Sequence[Arm]
    _: KW_ONLY
    grid: Grid = field(default_factory=lambda: {"lr": (0.001, 0.003, 0.01)})
    epochs: int = 12
    batch_size: int = 64
    metric: Callable[..., torch.Tensor | float] | None = None
    metric_name: str | None = None
    higher_is_better: bool | None = None
    margin: float = 0.05
    protocol: str = "strict"
    controls: Sequence[Arm] = ()
    signature: Signature | None = None
    math_check: Callable[[], Mapping[str, Any]] | None = None
    model_name: str | None = None
    limitations: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.+ -]{0,99}", self.name):
            raise InputError(
                f"a study's name becomes a folder, so it takes up to 100 letters, digits, spaces and "
                f"the signs _ . + -, not {self.name!r}"
            )
        if self.name.casefold() == "index.html":
            raise InputError("a study cannot be named index.html: that page lists the folder's studies")
        if not isinstance(self.track, Track):
            raise InputError(f"a study's track must be a Track, not a {type(self.track).__name__}")
        for count in ("epochs", "batch_size"):
            if type(getattr(self, count)) is not int or getattr(self, count) < 1:
                raise InputError(f"{count} must be a whole number from 1 up, not {getattr(self, count)!r}")
        if not isinstance(self.margin, int | float) or not 0 < self.margin <= 1:
            raise InputError(
                f"margin must be a share from above 0 to 1, such as 0.05 for 5%, not {self.margin!r}"
            )
        check_choice("protocol", self.protocol, PROTOCOLS)
        if self.metric is not None and self.higher_is_better is None:
            raise InputError("a study with its own metric must say higher_is_better=True or False")
        if self.metric is None and self.prefers_higher != self.track.higher_is_better:
            raise InputError(
                f"higher_is_better={self.higher_is_better} would turn the track's {self.track.metric_name} "
                f"upside down: give the study a `metric` too, or leave it out"
            )
        check_takes_model("metric", self.metric)
        object.__setattr__(self, "grid", _checked_grid(self.grid, "the study"))
        self._check_arms()
        for arm in self.arms:
            if (configs := math.prod(map(len, {**self.grid, **arm.grid}.values()))) > MOST_CONFIGS:
                raise InputError(f"arm {arm.name!r} has {configs:,} configs; the limit is {MOST_CONFIGS:,}")

    @property
    def ideas(self) -> tuple[Arm, ...]:
        return tuple(self.idea) if isinstance(self.idea, list | tuple) else (self.idea,)  # type: ignore[return-value]

    @property
    def prefers_higher(self) -> bool:
        return bool(self.track.higher_is_better if self.higher_is_better is None else self.higher_is_better)

    @property
    def arms(self) -> tuple[Arm, ...]:
        """The baseline, the ideas, the controls, and then whatever else is a source."""
        return tuple(with_sources([self.baseline, *self.ideas, *self.controls]))

    def _check_arms(self) -> None:
        if not self.ideas:
            raise InputError("a study needs at least one idea")
        if not isinstance(self.controls, list | tuple):
            raise InputError("a study's controls are a list of arms")
        for arm in (self.baseline, *self.ideas, *self.controls):
            if not isinstance(arm, Arm):
                raise InputError(f"the baseline, ideas and controls must each be an Arm, not {arm!r}")
        if self.baseline.model is None:
            raise InputError(f"the baseline {self.baseline.name!r} needs a model")
        names = [arm.name for arm in self.arms]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"two arms are named {name!r}; each needs its own name")


def with_sources(arms: Iterable[Arm]) -> list[Arm]:
    found = list(arms)
    for arm in found:  # the list grows by the sources, and by theirs
        if arm.source is not None and arm.source not in found:
            found.append(arm.source)
    return found


def _checked_grid(grid: Any, owner: str) -> dict[str, tuple[Any, ...]]:
    if not isinstance(grid, Mapping):
        raise InputError(f'the grid of {owner} must be a dict of lists, such as {{"lr": [0.001, 0.01]}}')
    checked = {}
    for key, given in grid.items():
        values = given.tolist() if hasattr(given, "tolist") else given
        values = values if isinstance(values, list | tuple | range) else [values]
        if values[MOST_CONFIGS : MOST_CONFIGS + 1]:
            raise InputError(f"the grid of {owner} has over {MOST_CONFIGS:,} values for {key!r}")
        values = tuple(value.item() if hasattr(value, "item") else value for value in values)
        if not values:
            raise InputError(f"the grid of {owner} has no values for {key!r}")
        for value in values:
            if not _fits_a_report(value):
                raise InputError(
                    f"the grid of {owner} has {value!r} for {key!r}; a report can hold only finite numbers, "
                    f"strings, booleans, None and tuples of these, so give a name and look the object up in "
                    f"your function"
                )
        for value, count in Counter(map(_hashable, values)).items():
            if count > 1:
                raise InputError(f"the grid of {owner} has {value!r} twice for {key!r}")
        checked[key] = values
    return checked


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, tuple | list) else value


def _fits_a_report(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_fits_a_report, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str | None)
