"""A campaign's studies: how the accepted ideas make up the baseline, and what a new idea takes from it."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stagebench.campaigns.sealing import with_one_test_split
from stagebench.grids import Grid, as_listed
from stagebench.runner.inheritance import inherited_by, takes
from stagebench.runner.spaces import Config
from stagebench.spec import SWITCHABLE, Arm, StudySpec, SuiteSpec, with_sources
from stagebench.study import Study
from stagebench.tracks.track import Track
from stagebench.training.interface import parameters_of
from stagebench_kernels.errors import InputError

_OF_ANY_OPTIMIZER = ("batch_size", "clip")


@dataclass(frozen=True)
class Definition:
    """What a campaign is run on."""

    name: str
    on: Track | Callable[..., SuiteSpec] | None
    baseline: Arm
    keywords: Mapping[str, Any]

    def placed(self, ideas: Sequence[Arm]) -> list[StudySpec]:
        """A study of the ideas against the first baseline, for each task."""
        if not callable(self.on):
            track = self.on and with_one_test_split(self.on)
            return [Study(self.name, track, self.baseline, ideas, **self.keywords)]
        suite = self.on(self.name, baseline=self.baseline, idea=ideas, **self.keywords)
        if not isinstance(suite, SuiteSpec):
            raise InputError(f"a campaign's function must return a Suite, not a {type(suite).__name__}")
        return [replace(study, track=with_one_test_split(study.track)) for study in suite.studies]


@dataclass(frozen=True)
class Lineage:
    """The first baseline and the accepted ideas, in order. `configs` are the last one's best, by task."""

    definition: Definition
    accepted: Sequence[Arm] = ()
    configs: Mapping[str, Config] = field(default_factory=dict)

    def against(self, idea: Arm) -> list[StudySpec]:
        """The idea against today's baseline."""
        current = self._current
        idea = _named_apart(idea, with_sources([self.definition.baseline, current]))
        left_out: dict[str, Any] = dict.fromkeys(inherited_by(idea, current))
        studies = []
        # A suite's function sees whole arms, and sizes its tasks by the first baseline.
        for study in self.definition.placed([current] * bool(self.accepted) + [_stacked(idea, current)]):
            baseline = self._completed(study) if self.accepted else study.baseline
            grid = {**study.ideas[-1].grid, **_carried(idea, baseline)}
            own = replace(study.ideas[-1], **left_out, grid=grid)
            studies.append(replace(study, baseline=baseline, idea=own))
        return studies

    def alone(self) -> list[StudySpec]:
        return self.against(Arm("the same"))

    def against_the_first(self) -> list[StudySpec]:
        """Today's baseline as the idea."""
        return [
            replace(study, idea=self._completed(study)) for study in self.definition.placed([self._current])
        ]

    @functools.cached_property
    def _current(self) -> Arm:
        def after(baseline: Arm, idea: Arm) -> Arm:
            idea = _named_apart(idea, with_sources([self.definition.baseline, baseline]))
            return replace(_stacked(idea, baseline), copy_init=None)

        return functools.reduce(after, self.accepted, self.definition.baseline)

    def _completed(self, study: StudySpec) -> Arm:
        """An accepted idea's own keys stay at their best, or the grid would grow with each idea."""
        arm = _stacked(study.ideas[0], study.baseline)
        added = {key for idea in self.accepted for key in idea.grid}
        still_tuned = {*study.grid, *study.baseline.grid} - added | {"lr"}
        best = {key: value for key, value in self.configs[study.name].items() if key not in still_tuned}
        fixed = {key: [as_listed(arm.grid, key, value)] for key, value in best.items()}
        return replace(arm, grid={**arm.grid, **fixed})


def _stacked(idea: Arm, baseline: Arm) -> Arm:
    """The idea with all that it takes from the baseline, so that it needs none."""
    parts: dict[str, Any] = {part: getattr(baseline, part) for part in inherited_by(idea, baseline)}
    if not idea.script_under(baseline):
        left_out = [part for part in SWITCHABLE if part not in parts and getattr(idea, part) is None]
        parts |= {part: False for part in left_out if getattr(baseline, part) is not None}
    return replace(idea, **parts, grid={**_carried(idea, baseline), **idea.grid})


def _carried(idea: Arm, baseline: Arm) -> Grid:
    """The part of the baseline's grid that goes with what the idea takes from it."""

    def is_named(key: str, functions: Sequence[Any]) -> bool:
        return any(key == each.name for f in functions if callable(f) for each in parameters_of(f))

    def applies(key: str) -> bool:
        if script := idea.script_under(baseline):
            return takes(script, key)
        parts = ("model", "loss", *SWITCHABLE)
        inherited = [getattr(baseline, part) for part in parts if part in inherited_by(idea, baseline)]
        if key in _OF_ANY_OPTIMIZER or is_named(key, [*inherited, *(getattr(idea, part) for part in parts)]):
            return True
        is_the_optimizers = not baseline.run and not is_named(
            key, [getattr(baseline, part) for part in parts]
        )
        return idea.optimizer is None and (is_the_optimizers or is_named(key, [baseline.optimizer]))

    return {key: values for key, values in baseline.grid.items() if key not in idea.grid and applies(key)}


def _named_apart(arm: Arm, others: Sequence[Arm]) -> Arm:
    """A loop may well give every idea the same name."""
    if arm in others:
        return arm
    source = arm.source and _named_apart(arm.source, others)
    name = _unused(arm.name, {each.name for each in others})
    return arm if (name, source) == (arm.name, arm.source) else replace(arm, name=name, source=source)


def _unused(name: str, taken: Collection[str]) -> str:
    names = itertools.chain([name], (f"{name} ({count})" for count in itertools.count(2)))
    return next(each for each in names if each not in taken)
