"""The two protocols: which runs a study needs, and which config of each arm is compared.

Nothing here trains. `obtain` returns the results of jobs, whether they are new, saved or from other machines,
and does no job twice. So asking again is free, and a resumed study takes the decisions of an unbroken one.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from stagebench.options import FIRST_TUNING_SEED, Options
from stagebench.runner import grids
from stagebench.runner.inheritance import completed
from stagebench.runner.runs import Candidate, Result, StudyJob
from stagebench.spec import Arm, Grid, StudySpec, with_sources
from stagebench.statistics import LOOKS, Pair, Rule, best_index, look_at, mean_of
from stagebench.statistics.comparison import differences
from stagebench.statistics.margin import MARGIN, REFERENCE_MARGIN
from stagebench.statistics.power import half_width
from stagebench.training.interface import expand_grid

TUNING_SEEDS = 4
MOST_TUNING_SEEDS = 32
MOST_EXTENSIONS = 2

Obtain = Callable[[Sequence[StudyJob]], list[Result]]
Trial = tuple[Candidate, list[Result]]  # with a result for each seed


@dataclass(frozen=True)
class Sweep:
    """An arm's configs, each with its results on the tuning seeds. It is empty if there was only one."""

    trials: list[Trial]
    best: Candidate

    def could_prefer(self, rival: Mapping[str, Any]) -> bool:
        """Whether another arm's config differs from the best, yet is within the tuning seeds' noise of it."""

        def agrees(candidate: Candidate) -> bool:
            return all(rival.get(key, value) == value for key, value in candidate.config.items())

        best = next((values_of(results) for candidate, results in self.trials if candidate is self.best), [])
        gaps = [
            differences(best, values_of(results)) for candidate, results in self.trials if agrees(candidate)
        ]
        return not agrees(self.best) and any(gap and abs(fmean(gap)) < half_width(gap) for gap in gaps)


@dataclass(frozen=True)
class Evidence:
    """By arm name. `compared` has the best config's results, one per seed, of all arms but mere sources."""

    tuning_seeds: range
    sweeps: dict[str, Sweep]
    compared: dict[str, list[Result]]


class Protocol:
    """The arms of `study` are complete. Those of `given` are as the user wrote them."""

    def __init__(self, given: StudySpec, options: Options) -> None:
        self.given, self.options = given, options
        self.study = study = completed(replace(given, protocol=options.protocol or given.protocol))
        self.strict = study.protocol == "strict"
        margin = study.margin or (MARGIN if self.strict else REFERENCE_MARGIN)
        self.rule = Rule(
            study.prefers_higher, margin, "exact" if self.strict else "stage2", reference=not self.strict
        )
        # The numbers of seeds at which the comparison may end.
        self.looks = list(LOOKS) if options.seeds == "auto" else [int(options.seeds)]
        apart = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + TUNING_SEEDS)
        self.first_tuning_seeds = apart if self.strict else range(min(TUNING_SEEDS, self.looks[0]))
        # The ideas come first, since a mistake is most likely in them.
        self.main_arms = [*study.ideas, study.baseline]
        self.controls = list(study.controls) if options.controls else []

    def carry_out(self, obtain: Obtain) -> Evidence:
        tuned, tuning = self._opening_grids(), self.first_tuning_seeds
        extensions: list[set[int]] = []
        while True:
            sweeps = self._sweep(self.main_arms, tuned, tuning, obtain)
            if self.strict and len(extensions) < MOST_EXTENSIONS and (edges := _edges(tuned, sweeps)):
                extensions.append(edges)
                tuned = grids.equalised({name: grids.extended(grid, edges) for name, grid in tuned.items()})
            elif len(tuning) < min(2 * self.looks[-1], MOST_TUNING_SEEDS) and self.split_by_luck(sweeps):
                tuning = range(tuning.start, tuning.start + 2 * len(tuning))
            else:
                break

        for seeds in self.looks:
            compared = _compare(self.main_arms, sweeps, seeds, obtain)
            *ideas, baseline = map(values_of, compared.values())
            if seeds == self.looks[-1] or look_at([Pair(baseline, idea) for idea in ideas], self.rule).clear:
                break

        # The controls follow, so that asking for them changes nothing about the verdict.
        more = self._sweep(self.controls, tuned | self._control_grids(tuned, extensions), tuning, obtain)
        sweeps |= {arm.name: more[arm.name] for arm in self.controls}
        tuning = tuning if any(sweep.trials for sweep in sweeps.values()) else range(0)
        return Evidence(tuning, sweeps, compared | _compare(self.controls, sweeps, seeds, obtain))

    def split_by_luck(self, sweeps: Mapping[str, Sweep]) -> bool:
        """Whether chance may have given the arms different configs, whose gap would pass for the idea's."""
        baseline = sweeps[self.study.baseline.name]
        return self.strict and any(
            baseline.could_prefer(idea.best.config) or idea.could_prefer(baseline.best.config)
            for idea in (sweeps[arm.name] for arm in self.study.ideas)
        )

    def planned_runs(self) -> dict[Arm, int]:
        """The runs of each arm if no grid is extended and the first look is the last."""
        planned = self._opening_grids()
        planned |= self._control_grids(planned, [])
        tuning = len(self.first_tuning_seeds)
        further = self.looks[0] - (0 if self.strict else tuning)
        arms = [*self.main_arms, *self.controls]
        runs = {}
        for arm in with_sources(arms):
            trials = grids.trial_count(planned.get(arm.name, arm.grid))
            runs[arm] = trials * tuning * self._is_swept(trials, arm in arms) + further * (arm in arms)
        return runs

    def _is_swept(self, trials: int, is_compared: bool) -> bool:
        """A single config needs no tuning runs, but under stage2 the comparison reuses them."""
        return trials > 1 or (is_compared and not self.strict)

    def _opening_grids(self) -> dict[str, Grid]:
        opening = {arm.name: arm.grid for arm in self.main_arms}
        return grids.equalised(opening) if self.strict else opening

    def _control_grids(self, tuned: Mapping[str, Grid], extensions: list[set[int]]) -> dict[str, Grid]:
        """Under strict, a control gets the extensions that the idea got, and at least as many trials."""
        trials = grids.trial_count(tuned[self.study.ideas[0].name]) if self.strict else 0
        grown = {arm.name: functools.reduce(grids.extended, extensions, arm.grid) for arm in self.controls}
        return {name: grids.filled(grid, trials) for name, grid in grown.items()}

    def _sweep(
        self, arms: Sequence[Arm], tuned: Mapping[str, Grid], seeds: range, obtain: Obtain
    ) -> dict[str, Sweep]:
        """Tunes the arms, each after its source. Arms that are ready together share one request."""
        sweeps: dict[str, Sweep] = {}
        waiting = with_sources(arms)
        while waiting:
            ready = [arm for arm in waiting if arm.source not in waiting]
            swept: list[Candidate] = []
            for arm in ready:
                source = sweeps[arm.source.name].best if arm.source else None
                candidates = [
                    Candidate(arm.name, c, source) for c in expand_grid(tuned.get(arm.name, arm.grid))
                ]
                if self._is_swept(len(candidates), arm.name in tuned):
                    swept += candidates
                else:
                    sweeps[arm.name] = Sweep([], candidates[0])
            for name, trials in _trials(swept, seeds, obtain).items():
                means = [mean_of(values_of(results)) for _, results in trials]
                sweeps[name] = Sweep(trials, trials[best_index(means, self.rule.higher_is_better)][0])
            waiting = [arm for arm in waiting if arm not in ready]
        return sweeps


def values_of(results: Sequence[Result]) -> list[float | None]:
    return [result.value for result in results]


def _edges(tuned: Mapping[str, Grid], sweeps: Mapping[str, Sweep]) -> set[int]:
    edges = (grids.edge_of(grid, sweeps[name].best.config) for name, grid in tuned.items())
    return {edge for edge in edges if edge is not None}


def _compare(
    arms: list[Arm], sweeps: Mapping[str, Sweep], seeds: int, obtain: Obtain
) -> dict[str, list[Result]]:
    trials = _trials([sweeps[arm.name].best for arm in arms], range(seeds), obtain)
    return {name: results for name, [(_, results)] in trials.items()}


def _trials(candidates: Sequence[Candidate], seeds: range, obtain: Obtain) -> dict[str, list[Trial]]:
    """By arm name, from one request."""
    results = iter(obtain([StudyJob(candidate, seed) for candidate in candidates for seed in seeds]))
    trials: dict[str, list[Trial]] = {}
    for candidate in candidates:
        trials.setdefault(candidate.arm, []).append((candidate, [next(results) for _ in seeds]))
    return trials
