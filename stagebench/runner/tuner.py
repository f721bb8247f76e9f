"""Picks each arm's config. Every decision follows from the results alone, so a resumed study decides alike.

Each round is one request for all arms' runs, since on a GPU a large request costs what a small one does.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from stagebench.runner.race import Entry, Race, give
from stagebench.runner.runs import Candidate, Result, StudyJob
from stagebench.runner.spaces import Config, Space
from stagebench.spec import Arm, with_sources
from stagebench.statistics import Rule

Obtain = Callable[[Sequence[StudyJob]], list[Result]]
Trial = tuple[Candidate, list[Result]]  # with a result for each seed that it got

_FEWEST_FIRST = 4  # trials, from which a model of the losses can start
_ROUNDS = 3  # after the first; a long search has more


@dataclass(frozen=True)
class Sweep:
    """An arm's configs, each with its results on the first tuning seeds. Empty if there was only one."""

    trials: list[Trial]
    best: Candidate


@dataclass(frozen=True)
class Plan:
    """Every config gets the `first` of the `seeds`. Without `races`, the openings are taken as they are.

    Each arm gets `trials` configs, or more if some arm's best lies at an edge.
    """

    seeds: range
    first: int
    races: bool = True
    trials: int = 0

    @property
    def rounds(self) -> list[int]:
        """How many configs an arm has after each round: a third at first, and then two or more at a time."""
        first = (
            min(max(_FEWEST_FIRST, math.ceil(self.trials / 3)), self.trials) if self.races else self.trials
        )
        later = max(1, min(max(_ROUNDS, self.trials // 8), (self.trials - first) // 2))
        return [first + math.ceil((self.trials - first) * done / later) for done in range(later + 1)]


class Tuner:
    """For one budget: `epochs` where it was found, and None where the study gives it."""

    def __init__(
        self, spaces: Mapping[str, Space], rule: Rule, plan: Plan, obtain: Obtain, epochs: int | None = None
    ) -> None:
        self._spaces, self._rule, self._plan, self._obtain, self._epochs = spaces, rule, plan, obtain, epochs
        self._races: dict[Arm, Race] = {}  # a source comes before its heirs
        self._settled: set[Arm] = set()

    def tune(self, arms: Sequence[Arm], anchor: Arm, narrow: bool = True) -> dict[str, Sweep]:
        """The sweeps of the arms and of their sources. Arms of earlier calls keep their configs.

        The arms get as many trials as the `anchor` that they are compared with, and its config where luck
        alone would part them. Without `narrow`, no config gets more than the first seeds.
        """
        waiting = [arm for arm in with_sources(arms) if arm not in self._races]
        equal = list(dict.fromkeys([anchor, *arms]))
        while waiting:
            ready = [arm for arm in waiting if arm.source not in waiting]
            waiting = [arm for arm in waiting if arm not in ready]
            self._races |= {arm: Race(self._spaces[arm.name], self._rule, self._plan.first) for arm in ready}
            self._measure(equal)
            while self._plan.races and (
                self._widen(equal) or (narrow and self._narrow(equal)) or self._cross(equal)
            ):
                self._measure(equal)
        self._settled |= self._races.keys()
        return {arm.name: self._sweep(arm) for arm in with_sources(arms)}

    @property
    def _open(self) -> dict[Arm, Race]:
        return {arm: race for arm, race in self._races.items() if arm not in self._settled}

    def _measure(self, equal: Sequence[Arm]) -> None:
        """Obtains what the races want, and chooses anew. A source's new choice starts its heirs again."""
        sources = None
        while sources != (sources := [self._source_of(arm) for arm in self._races]):
            wanted = [
                (race, entry, self._jobs(arm, entry))
                for arm, race in self._races.items()
                # A single config needs no tuning runs, but stage2 reports them.
                if len(race.entries) > 1 or (arm in equal and not self._plan.races)
                for entry in race.entries
            ]
            results = iter(self._obtain([job for _, _, jobs in wanted for job in jobs]))
            for race, entry, jobs in wanted:
                race.record(entry, [next(results) for _ in jobs])
            for race in self._open.values():
                race.choice = race.leader(inner_ties=self._plan.races)
            for race, anchor in self._followers(equal) if self._plan.races else ():
                if tie := race.tie_with(anchor):
                    race.choice = tie.choice

    def _followers(self, equal: Sequence[Arm]) -> list[tuple[Race, Race]]:
        anchor = self._races.get(equal[0])
        return [(race, anchor) for arm, race in self._open.items() if anchor and arm in equal[1:]]

    def _widen(self, equal: Sequence[Arm]) -> bool:
        """Each arm goes past its own edges. Those that have none to pass get their next trials."""
        races, anchor = self._open, self._races.get(equal[0])
        grown = []
        for arm, race in races.items():
            wanted = race.space.beyond(race.configs, race.choice.config)
            if anchor is not None and arm in equal[1:]:
                wanted += race.space.borrowed(race.configs, race.choice.config, anchor.choice.config)
            grown += [arm] * race.add(wanted)
        trials = max(
            len(self._races[arm].entries if arm in self._races else self._spaces[arm.name].opening())
            for arm in equal
        )
        # The last trials are left for `_cross`.
        own_trials = self._plan.trials - min(len(equal) - 1, self._plan.trials // 4)
        for arm, race in [(arm, race) for arm, race in races.items() if arm not in grown]:
            count, most = len(race.entries), own_trials if arm in equal else self._plan.trials
            due = min([most, *(each for each in self._plan.rounds if each > count)])
            goal = due if due > count else trials * (arm in equal)
            grown += [arm] * race.add(self._spare(arm, equal), up_to=goal)
        return bool(grown)

    def _cross(self, equal: Sequence[Arm]) -> bool:
        """The last trials go to what the other arm likes best, so that a search's luck is no arm's merit."""
        if not self._plan.trials or any(arm not in self._races for arm in equal):
            return False
        anchor, *others = (self._races[arm] for arm in equal)
        grown = []
        for arm in [arm for arm in equal if arm in self._open]:
            race = self._races[arm]
            in_turn = itertools.zip_longest(*map(race.liked_by, others if race is anchor else [anchor]))
            liked = (config for configs in in_turn for config in configs if config is not None)
            grown += [race.add(itertools.chain(liked, self._spare(arm, equal)), up_to=self._plan.trials)]
        return any(grown)

    def _spare(self, arm: Arm, equal: Sequence[Arm]) -> Iterator[Config]:
        race, anchor = self._races[arm], self._races.get(equal[0])
        # A weight decay that the anchor never tried would pass for the arm's own merit.
        decay = arm is equal[0] or (anchor is not None and len({c.get("wd") for c in anchor.configs}) > 1)
        return race.space.spare(race.tried, decay)

    def _narrow(self, equal: Sequence[Arm]) -> bool:
        most = len(self._plan.seeds)
        ties = [
            tie for race, anchor in self._followers(equal) if (tie := race.tie_with(anchor)) and tie.matters
        ]
        raced = [race.narrow(most) for race in self._open.values() if len(race.entries) > 1]
        return any([*raced, *[give(min(2 * tie.seeds, most), tie.entries) for tie in ties]])

    def _jobs(self, arm: Arm, entry: Entry) -> list[StudyJob]:
        candidate = self._candidate(arm, entry.config)
        return [StudyJob(candidate, seed) for seed in self._plan.seeds[: entry.seeds]]

    def _candidate(self, arm: Arm, config: Mapping[str, object]) -> Candidate:
        takes_budget = arm.run is None and not arm.epochs and not arm.steps
        return Candidate(arm.name, config, self._source_of(arm), self._epochs if takes_budget else None)

    def _source_of(self, arm: Arm) -> Candidate | None:
        return self._candidate(arm.source, self._races[arm.source].choice.config) if arm.source else None

    def _sweep(self, arm: Arm) -> Sweep:
        race = self._races[arm]
        trials = [
            (self._candidate(arm, entry.config), entry.results) for entry in race.entries if entry.results
        ]
        return Sweep(trials, self._candidate(arm, race.choice.config))


def results_of(candidates: Sequence[Candidate], seeds: range, obtain: Obtain) -> dict[str, list[Result]]:
    """By arm name, from one request."""
    results = iter(obtain([StudyJob(candidate, seed) for candidate in candidates for seed in seeds]))
    return {candidate.arm: [next(results) for _ in seeds] for candidate in candidates}
