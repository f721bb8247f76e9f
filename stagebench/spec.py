"""What a study is, as checked data: which arms are compared, on which track, at what budget."""

import functools
import numbers
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import torch

from stagebench.grids import MOST_CONFIGS, Grid, checked_grid, listed_configs
from stagebench.options import PROTOCOLS
from stagebench.tracks.track import Splits, Track
from stagebench.training.recipe import check_count, check_takes_model
from stagebench_kernels.errors import InputError, check_choice

DEFAULT_GRID = {"lr": (0.001, 0.003, 0.01)}
MOST_TRIALS = 1000
SWITCHABLE = ("groups", "schedule", "after_step", "procedure")
TRAINING_PARTS = ("model", "loss", "optimizer", *SWITCHABLE, "source", "epochs", "steps")


@dataclass(frozen=True, eq=False)
class Arm:
    """One way to train. What an arm leaves out it takes from the baseline, and the loss from the track.

    model, loss, optimizer, groups, schedule, after_step, procedure: as in `stagebench.train`. Besides the
        grid's keys, these functions may name `seed`, `source` and `data`, the seed's `Splits` without its
        test split. False switches off the baseline's groups, schedule, after_step or procedure.
    grid: values to tune; each key adds to the study's grid or replaces its values there.
    source: an arm to train first on the same seed, at its best config, such as a teacher or a model to
        prune. A function that names `source` gets that finished run. Its training counts as this arm's cost.
    copy_init: if true, start from the baseline's initial parameters wherever name and shape match.
    epochs, steps: a budget of its own, in place of the study's.
    run: in place of all these but the grid, `run(seed, **config)` trains in any way, and returns
        `{"validation": ..., "test": ...}`. Each call has a process of its own.
    """

    name: str
    model: Callable[..., torch.nn.Module] | None = None
    _: KW_ONLY
    loss: Callable[..., torch.Tensor] | None = None
    optimizer: str | Callable[..., Any] | None = None
    groups: Callable[..., Any] | Literal[False] | None = None
    schedule: Callable[..., float] | Literal[False] | None = None
    after_step: Callable[..., Any] | Literal[False] | None = None
    procedure: Callable[..., Any] | Literal[False] | None = None
    grid: Grid = field(default_factory=dict)
    source: "Arm | None" = None
    copy_init: bool | None = None  # None is false, unless `--set copy_init=true` is given
    epochs: int | None = None
    steps: int | None = None
    run: Callable[..., Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise InputError(f'an arm starts with its name, as in Arm("gelu", model), not {self.name!r}')
        if isinstance(self.model, torch.nn.Module):
            raise InputError(
                f"arm {self.name!r} needs a function that builds a new model for each run, not a model: "
                f"write `lambda: {type(self.model).__name__}(...)`"
            )
        for role in ("model", "loss", *SWITCHABLE, "run"):
            part = getattr(self, role)
            if part is not None and not callable(part) and not (part is False and role in SWITCHABLE):
                raise InputError(f"the {role} of arm {self.name!r} must be a function")
        check_takes_model("loss", self.loss)
        if self.source is not None and not isinstance(self.source, Arm):
            raise InputError(f"the source of arm {self.name!r} must be an Arm, not {self.source!r}")
        if self.source is not None and self.source.run is not None:
            raise InputError(f"arm {self.source.name!r} has `run`, so it leaves no model to be a source")
        _check_budget(self, f"arm {self.name!r}")
        if self.run is not None and self.own_parts:
            raise InputError(
                f"arm {self.name!r} trains itself with `run`, so its {self.own_parts[0]} would be ignored"
            )
        object.__setattr__(self, "grid", checked_grid(self.grid, f"arm {self.name!r}"))

    @property
    def own_parts(self) -> list[str]:
        return [part for part in TRAINING_PARTS if getattr(self, part) is not None]

    def script_under(self, baseline: "Arm") -> Callable[..., Mapping[str, Any]] | None:
        """An arm that says nothing of how to train has the baseline's `run`, if there is one."""
        return self.run or (None if self.own_parts else baseline.run)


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
    grid: Grid = field(default_factory=DEFAULT_GRID.copy)
    trials: int | None = None
    epochs: int | None = None
    steps: int | None = None
    select: Literal["best", "last"] | None = None
    batch_size: int = 64
    metric: Callable[..., torch.Tensor | float] | None = None
    metric_name: str | None = None
    higher_is_better: bool | None = None
    margin: float | None = None
    protocol: str = "strict"
    controls: Sequence[Arm] = ()
    signature: Signature | None = None
    math_check: Callable[[], Mapping[str, Any]] | None = None
    model_name: str | None = None
    limitations: str = ""
    eval_every: int | None = None
    metrics: Mapping[str, Callable[..., torch.Tensor | float]] = field(default_factory=dict)
    width: int | None = None

    def __post_init__(self) -> None:
        _check_name("study", self.name)
        if self.track is None:
            object.__setattr__(self, "track", _no_track(self.name, self.higher_is_better))
        if not isinstance(self.track, Track):
            raise InputError(f"a study's track must be a Track, not a {type(self.track).__name__}")
        if type(self.batch_size) is not int or self.batch_size < 1:
            raise InputError(f"batch_size must be a whole number from 1 up, not {self.batch_size!r}")
        _check_budget(self, "the study")
        if self.select is not None:
            check_choice("select", self.select, ("best", "last"))
        if self.margin is not None and (not isinstance(self.margin, int | float) or not 0 < self.margin <= 1):
            raise InputError(
                f"margin must be a share from above 0 to 1, such as 0.05 for 5%, not {self.margin!r}"
            )
        check_choice("protocol", self.protocol, PROTOCOLS)
        for name, kind, wanted in (
            ("metric_name", str | Callable | None, "text"),
            ("model_name", str | Callable | None, "text"),
            ("limitations", str, "text"),
            ("signature", Signature | None, "a Signature(prediction, measure, judge)"),
        ):
            if not isinstance(getattr(self, name), kind):
                raise InputError(f"{name} must be {wanted}, not {getattr(self, name)!r}")
        if self.higher_is_better not in (None, True, False):  # any text would count as true
            raise InputError(f"higher_is_better must be True or False, not {self.higher_is_better!r}")
        if self.metric is not None and self.higher_is_better is None:
            raise InputError("a study with its own metric must say higher_is_better=True or False")
        if self.metric is None and self.prefers_higher != self.track.higher_is_better:
            raise InputError(
                f"higher_is_better={self.higher_is_better} would turn the track's {self.track.metric_name} "
                f"upside down: give the study a `metric` too, or leave it out"
            )
        for name in ("eval_every", "trials", "width"):
            if (count := getattr(self, name)) is not None:
                check_count(name, count)
                object.__setattr__(self, name, int(count))  # JSON takes no NumPy integer
        if (self.trials or 0) > MOST_TRIALS:
            raise InputError(f"{self.trials:,} trials are too many: the limit is {MOST_TRIALS:,}")
        named = isinstance(self.metrics, Mapping) and all(isinstance(name, str) for name in self.metrics)
        if not named or not all(map(callable, self.metrics.values())):
            raise InputError('metrics must be a dict of functions by name, such as {"nll": nll}')
        for metric in (self.metric, *self.metrics.values()):
            check_takes_model("metric", metric)
        object.__setattr__(self, "grid", checked_grid(self.grid, "the study"))
        self._check_arms()
        for arm in self.arms:
            if (configs := listed_configs({**self.grid, **arm.grid})) > MOST_CONFIGS:
                raise InputError(f"arm {arm.name!r} has {configs:,} configs; the limit is {MOST_CONFIGS:,}")

    @property
    def ideas(self) -> tuple[Arm, ...]:
        return tuple(self.idea) if isinstance(self.idea, list | tuple) else (self.idea,)  # type: ignore[return-value]

    @property
    def has_track(self) -> bool:
        return self.track.loss is not _no_loss

    @property
    def prefers_higher(self) -> bool:
        return bool(self.track.higher_is_better if self.higher_is_better is None else self.higher_is_better)

    @property
    def arms(self) -> tuple[Arm, ...]:
        """The baseline, the ideas, the controls, and then whatever else is a source."""
        return tuple(with_sources([self.baseline, *self.ideas, *self.controls]))

    def script_of(self, arm: Arm) -> Callable[..., Mapping[str, Any]] | None:
        return arm.script_under(self.baseline)

    def _check_arms(self) -> None:
        if not self.ideas:
            raise InputError("a study needs at least one idea")
        if not isinstance(self.controls, list | tuple):
            raise InputError("a study's controls are a list of arms")
        for arm in (self.baseline, *self.ideas, *self.controls):
            if not isinstance(arm, Arm):
                raise InputError(f"the baseline, ideas and controls must each be an Arm, not {arm!r}")
        if self.baseline.model is None and self.baseline.run is None:
            raise InputError(f"the baseline {self.baseline.name!r} needs a model, or `run`")
        for arm in self.arms:
            if self.script_of(arm) is None and not self.has_track:
                raise InputError(f"arm {arm.name!r} needs a track to train on, or `run`")
            if self.script_of(arm) is None and arm.model is None and self.baseline.model is None:
                raise InputError(f"arm {arm.name!r} needs a model, since the baseline has none to give")
            if self.script_of(arm) and self.signature and arm in (self.baseline, *self.ideas):
                raise InputError(f"a signature measures models, but arm {arm.name!r} has `run`")
        if not self.has_track and (self.metric or self.metrics or self.eval_every):
            raise InputError("without a track, `run` returns the metrics: leave out metric(s) and eval_every")
        names = [arm.name for arm in self.arms]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"two arms are named {name!r}; each needs its own name")


@dataclass(frozen=True, eq=False)
class SuiteSpec:
    """The fields of a `Suite`, which documents them and adds `run`."""

    name: str
    studies: Sequence[StudySpec]

    def __post_init__(self) -> None:
        _check_name("suite", self.name)
        studies = tuple(self.studies) if isinstance(self.studies, Iterable) else ()
        if not studies or not all(isinstance(study, StudySpec) for study in studies):
            raise InputError("a suite takes a list of studies, as in Suite(name, [first, second])")
        object.__setattr__(self, "studies", studies)
        for name, count in Counter(study.name.casefold() for study in studies).items():
            if count > 1:
                raise InputError(f"two studies of the suite are named {name!r}; each needs its own name")
            if name in ("report.json", "report.html"):
                raise InputError(f"a study of a suite cannot be named {name}: that is the suite's own file")
        first, *others = ([idea.name for idea in study.ideas] for study in studies)
        for study, names in zip(studies[1:], others, strict=True):
            if names != first and max(len(names), len(first)) > 1:
                raise InputError(
                    f"the studies of a suite need the same ideas in the same order, but {studies[0].name!r} "
                    f"has {first} and {study.name!r} has {names}"
                )

    @property
    def is_ladder(self) -> bool:
        """Whether the studies are the same arms at ever greater widths."""
        widths = [study.width or 0 for study in self.studies]
        arms = {tuple(arm.name for arm in study.arms) for study in self.studies}
        return all(widths) and widths == sorted(set(widths)) and len(arms) == 1


def _check_name(kind: str, name: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+ -]{0,99}", name):
        raise InputError(
            f"a {kind}'s name becomes a folder, so it takes up to 100 letters, digits, spaces and "
            f"the signs _ . + -, not {name!r}"
        )
    if name.casefold() == "index.html":
        raise InputError(f"a {kind} cannot be named index.html: that page lists the folder's studies")


def _check_budget(part: Arm | StudySpec, owner: str) -> None:
    if part.epochs is not None and part.steps is not None:
        raise InputError(f"give {owner} epochs or steps, not both")
    for unit in ("epochs", "steps"):
        if (count := getattr(part, unit)) is not None:
            if not isinstance(count, numbers.Integral) or isinstance(count, bool) or int(count) < 1:
                raise InputError(f"{unit} must be a whole number from 1 up, but {owner} has {count!r}")
            object.__setattr__(part, unit, int(count))  # JSON takes no NumPy integer


def _no_track(name: str, higher_is_better: bool | None) -> Track:
    """Stands in where every arm has `run`, so that saving and sending a study need no second form."""
    if higher_is_better is None:
        raise InputError("a study without a track must say higher_is_better=True or False")
    nothing = Splits(*[(torch.zeros(1),)] * 3)
    return Track(name, nothing, _no_loss, metric_name="metric", higher_is_better=higher_is_better)


def _no_loss(*arguments: Any) -> torch.Tensor:
    raise InputError("this study has no track")


def with_sources(arms: Iterable[Arm]) -> list[Arm]:
    found = list(arms)
    for arm in found:  # the list grows by the sources, and by theirs
        if arm.source is not None and arm.source not in found:
            found.append(arm.source)
    return found


def with_arms(study: StudySpec, change: Callable[[Arm], Arm], **fields: Any) -> StudySpec:
    """The study with `change` applied to each arm and source, and with other fields."""

    @functools.cache  # an arm that is also another's source must stay one object
    def changed(arm: Arm) -> Arm:
        arm = change(arm)
        return replace(arm, source=arm.source and changed(arm.source))

    ideas, controls = list(map(changed, study.ideas)), list(map(changed, study.controls))
    return replace(study, baseline=changed(study.baseline), idea=ideas, controls=controls, **fields)
