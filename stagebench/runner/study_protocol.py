"""The two protocols: which runs a study needs, and which config of each arm is compared.

Nothing here trains. `obtain` returns the results of jobs, whether they are new, saved or from other machines,
and does no job twice. So asking again is free, and a resumed study takes the decisions of an unbroken one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from stagebench.options import Options
from stagebench.runner import grids
from stagebench.runner.inheritance import source_of
from stagebench.runner.runs import FIRST_TUNING_SEED, Candidate, Result, StudyJob
from stagebench.spec import Arm, Grid, StudySpec
from stagebench.statistics import LOOKS, Rule, best_index, is_clear, mean_of
from stagebench.statistics.comparison import differences
from stagebench.statistics.precision import half_width
from stagebench.training.recipe import expand_grid

TUNING_SEEDS = 4
MOST_TUNING_SEEDS = 32
MOST_EXTENSIONS = 2

Obtain = Callable[[Sequence[StudyJob]], list[Result]]


@dataclass(frozen=True)
class Sweep:
    """An arm's configs, each with its results on the tuning seeds."""

    trials: list[tuple[Candidate, list[Result]]]
    best: Candidate

    def could_prefer(self, rival: Mapping[str, Any]) -> bool:
        """Whether another arm's config differs from the best, yet is within the tuning seeds' noise of it."""

        def agrees(candidate: Candidate) -> bool:
            return all(rival.get(key, value) == value for key, value in candidate.config.items())

        best = next(values_of(results) for candidate, results in self.trials if candidate is self.best)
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


@dataclass(frozen=True)
class Protocol:
    study: StudySpec
    options: Options

    @staticmethod
    def of(study: StudySpec, options: Options) -> "Protocol":
        return Protocol(replace(study, protocol=options.protocol or study.protocol), options)

    @property
    def strict(self) -> bool:
        return self.study.protocol == "strict"

    @property
    def rule(self) -> Rule:
        return Rule(self.study.prefers_higher, self.study.margin, "exact" if self.strict else "stage2")

    @property
    def looks(self) -> list[int]:
        """The numbers of seeds at which the comparison may end."""
        return list(LOOKS) if self.options.seeds == "auto" else [int(self.options.seeds)]

    @property
    def first_tuning_seeds(self) -> range:
        if self.strict:
            return range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + TUNING_SEEDS)
        return range(min(TUNING_SEEDS, self.looks[0]))

    @property
    def main_arms(self) -> list[Arm]:
        """The ideas come first, since a mistake is most likely in them."""
        return [*self.study.ideas, self.study.baseline]

    @property
    def controls(self) -> list[Arm]:
        return list(self.study.controls) if self.options.controls else []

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
            if seeds == self.looks[-1] or self._is_clear(compared):
                break

        # The controls follow, so that asking for them changes nothing about the verdict.
        more = self._sweep(self.controls, tuned | self._control_grids(tuned, extensions), tuning, obtain)
        sweeps |= {arm.name: more[arm.name] for arm in self.controls}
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
        tuning, compared = len(self.first_tuning_seeds), self.looks[0]
        runs = {}
        for arm in [*self.main_arms, *self.controls]:
            runs[arm] = (
                grids.trial_count(planned[arm.name]) * tuning + compared - (0 if self.strict else tuning)
            )
        for arm in self._with_sources(list(runs)):
            trials = grids.trial_count(grids.grid_of(self.study, arm))
            runs.setdefault(arm, trials * tuning if trials > 1 else 0)
        return runs

    def _opening_grids(self) -> dict[str, Grid]:
        opening = {arm.name: grids.grid_of(self.study, arm) for arm in self.main_arms}
        return grids.equalised(opening) if self.strict else opening

    def _control_grids(self, tuned: Mapping[str, Grid], extensions: list[set[int]]) -> dict[str, Grid]:
        """Under strict, a control gets the extensions that the idea got, and at least as many trials."""
        trials = grids.trial_count(tuned[self.study.ideas[0].name]) if self.strict else 0
        result = {}
        for arm in self.controls:
            grid = grids.grid_of(self.study, arm)
            for edges in extensions:
                grid = grids.extended(grid, edges)
            result[arm.name] = grids.filled(grid, trials)
        return result

    def _with_sources(self, arms: Sequence[Arm]) -> list[Arm]:
        arms = list(arms)
        for arm in arms:
            if (source := source_of(self.study, arm)) is not None and source not in arms:
                arms.append(source)
        return arms

    def _sweep(
        self, arms: Sequence[Arm], tuned: Mapping[str, Grid], seeds: range, obtain: Obtain
    ) -> dict[str, Sweep]:
        """Tunes the arms, each after its source. Arms that are ready together share one request."""
        sweeps: dict[str, Sweep] = {}
        waiting = self._with_sources(arms)
        while waiting:
            ready = [arm for arm in waiting if source_of(self.study, arm) not in waiting]
            jobs = {}
            for arm in ready:
                source = source_of(self.study, arm)
                configs = expand_grid(tuned.get(arm.name, grids.grid_of(self.study, arm)))
                candidates = [
                    Candidate(arm.name, c, sweeps[source.name].best if source else None) for c in configs
                ]
                if arm.name not in tuned and len(candidates) == 1:  # a source with nothing to choose
                    sweeps[arm.name] = Sweep([], candidates[0])
                else:
                    jobs[arm.name] = [[StudyJob(c, seed) for seed in seeds] for c in candidates]
            obtain([job for trials in jobs.values() for trial in trials for job in trial])
            for name, trials in jobs.items():
                scored = [(trial[0].candidate, obtain(trial)) for trial in trials]
                means = [mean_of(values_of(results)) for _, results in scored]
                sweeps[name] = Sweep(scored, scored[best_index(means, self.rule.higher_is_better)][0])
            waiting = [arm for arm in waiting if arm not in ready]
        return sweeps

    def _is_clear(self, compared: Mapping[str, list[Result]]) -> bool:
        ideas = [values_of(compared[arm.name]) for arm in self.study.ideas]
        return is_clear(values_of(compared[self.study.baseline.name]), ideas, self.rule)


def values_of(results: Sequence[Result]) -> list[float | None]:
    return [result.value for result in results]


def _edges(tuned: Mapping[str, Grid], sweeps: Mapping[str, Sweep]) -> set[int]:
    edges = (grids.edge_of(grid, sweeps[name].best.config) for name, grid in tuned.items())
    return {edge for edge in edges if edge is not None}


def _compare(
    arms: list[Arm], sweeps: Mapping[str, Sweep], seeds: int, obtain: Obtain
) -> dict[str, list[Result]]:
    jobs = {arm.name: [StudyJob(sweeps[arm.name].best, seed) for seed in range(seeds)] for arm in arms}
    obtain([job for of_arm in jobs.values() for job in of_arm])
    return {name: obtain(of_arm) for name, of_arm in jobs.items()}
