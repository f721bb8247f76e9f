"""Which runs an idea gets: a cheap screen, and for the few that pass it a confirmation.

Nothing here trains, and every decision follows from the results alone, as in a study's protocol. The screen
sees only seeds and rows that no confirmation uses, so it may drop any idea without harm to the bound.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from stagebench.campaigns.levels import Grant
from stagebench.grids import first_config
from stagebench.options import FIRST_TUNING_SEED
from stagebench.runner import budget, pairing
from stagebench.runner.runs import Candidate, Result, values_of
from stagebench.runner.search import searched
from stagebench.runner.spaces import Config
from stagebench.runner.study_protocol import MOST_SEEDS, Evidence, Protocol
from stagebench.runner.tuner import Obtain, Plan, Sweep, Tuner, results_of
from stagebench.spec import Arm
from stagebench.statistics import Pair
from stagebench.statistics.across_tasks import Task, overall_test
from stagebench.statistics.comparison import paired_test, wins_and_losses
from stagebench.statistics.noise import noise_of
from stagebench.statistics.power import ALPHA
from stagebench.statistics.summary import as_losses

# Seeds -> the margins and the standard errors by which an idea must lead, to stay in the screen.
SCREEN = {2: (0.4, 0.0), 4: (0.5, 1.0), 8: (0.5, 2.0)}
SCREENING_SEEDS = range(FIRST_TUNING_SEED + MOST_SEEDS, FIRST_TUNING_SEED + MOST_SEEDS + max(SCREEN))
_FEWEST_ROUGH_TRIALS = 4
_LEAD = 0.4  # margins, by which the idea's own config must beat the baseline's
_GLANCE = 4  # seeds, after which a confirmation can be given up, but not won
_HOPELESS = (0.5, 0.2, 0.05)  # the p above which it is given up: at the glance, and at the next looks


@dataclass
class Contest:
    """The baseline and the idea on one task. In `alone`, an arm that changes nothing stands for the idea."""

    protocol: Protocol
    alone: Protocol
    obtain: Obtain
    found: budget.Found | None = None
    sweeps: dict[str, Sweep] = field(default_factory=dict)
    compared: dict[str, list[Result]] = field(default_factory=dict)
    screened: list[Result] = field(default_factory=list)  # the baseline's, on all the screening seeds

    @property
    def baseline(self) -> Arm:
        return self.protocol.study.baseline

    @property
    def idea(self) -> Arm:
        return self.protocol.study.ideas[0]

    @property
    def pair(self) -> Pair:
        both = self.compared[self.baseline.name], self.compared[self.idea.name]
        return pairing.pair_of(*both, self.protocol.rule, self.protocol.constant_prediction(1), levelled=True)

    @property
    def evidence(self) -> Evidence:
        used = max((len(runs) for sweep in self.sweeps.values() for _, runs in sweep.trials), default=0)
        return Evidence(
            self.protocol.plan.seeds[:used], self.sweeps, self.compared, [self.pair], self.found, {}
        )

    def find_budget(self) -> budget.Found:
        """That at which the baseline levels off."""
        alone, name = self.alone, self.baseline.name

        def scores_at(epochs: int) -> budget.Scores:
            best = self._tuned_alone(epochs, narrow=False)[name].best
            values = values_of(results_of([best], alone.plan.seeds[: budget.SEEDS], self.obtain)[name])
            return {arm.name: values for arm in alone.main_arms}

        tests_last = self.protocol.worker.scoring.select == "last"
        return budget.find(alone.worker.budgets, scores_at, name, alone.rule, tests_last)

    def start_from(self, narrower: "Contest") -> None:
        """On a ladder, the searches begin at the baseline's best config on the last width."""
        start = narrower._best(narrower.baseline).config
        self.alone.starts = {self.baseline.name: start}
        self.protocol.starts = {**self.alone.starts}

    def tune_baseline(self) -> None:
        """Asks for the same runs whatever the idea, so only the first idea waits for them."""
        self.sweeps = self._tuned_alone(self._epochs)
        [self.screened] = results_of([self._best(self.baseline)], SCREENING_SEEDS, self.obtain).values()

    def tune_roughly(self) -> None:
        """One seed a config, and half of a search's trials. A near-tie goes to the baseline's config."""
        protocol, idea, start = self.protocol, self.idea, self._start()
        trials = min(max(protocol.plan.trials // 2, _FEWEST_ROUGH_TRIALS), protocol.plan.trials)
        plan = Plan(protocol.plan.seeds[:1], 1, trials=trials)
        spaces = {
            name: searched(space, trials, plan.rounds[0], start if name == idea.name else None)
            for name, space in protocol.spaces.items()
        }
        sweeps = Tuner(spaces, protocol.rule, plan, self.obtain, self._epochs).tune(
            [idea], idea, narrow=False
        )
        leader = sweeps[idea.name].best
        best = replace(leader, config={**leader.config, **self._shared_config()})
        if best != leader and self._first_loss(best) - self._first_loss(leader) > _LEAD * self._margin:
            best = leader
        self.sweeps = sweeps | self.sweeps | {idea.name: replace(sweeps[idea.name], best=best)}

    def tune_both(self) -> None:
        """As in a study of their own, so that a luckier search does not pass for the idea's merit."""
        protocol = self.protocol
        if protocol.starts:
            protocol.starts = {**protocol.starts, self.idea.name: self._best(self.idea).config}
        tuner = Tuner(protocol.spaces, protocol.rule, protocol.plan, self.obtain, self._epochs)
        self.sweeps = tuner.tune(protocol.main_arms, self.baseline)

    def compare_on(self, seeds: range) -> None:
        self.compared = results_of([self._best(self.idea), self._best(self.baseline)], seeds, self.obtain)

    def gains(self) -> np.ndarray:
        """The idea's on each seed, in margins. A diverged run counts as the widest of the other gaps."""
        baseline, idea = (
            np.array(self._losses(self.compared[arm.name])) for arm in (self.baseline, self.idea)
        )
        gains = np.subtract(baseline, idea, out=np.zeros(len(idea)), where=baseline != idea)
        gains /= self._margin
        widest = np.abs(gains[np.isfinite(gains)]).max(initial=1)
        return gains.clip(-widest, widest)

    def is_far_worse(self) -> bool:
        """Whether each run of the idea is worse than all of the baseline's: with two, a chance of 1 in 45."""
        return min(self._losses(self.compared[self.idea.name])) > max(self._losses(self.screened))

    @property
    def _epochs(self) -> int | None:
        return self.found.epochs if self.found else None

    @property
    def _margin(self) -> float:
        rule, finished = self.protocol.rule, [r.value for r in self.screened if r.value is not None]
        return rule.margin * rule.yardstick(finished, ()).size or math.ulp(1)

    def _best(self, arm: Arm) -> Candidate:
        return self.sweeps[arm.name].best

    def _tuned_alone(self, epochs: int | None, narrow: bool = True) -> dict[str, Sweep]:
        alone, baseline = self.alone, self.alone.study.baseline
        return Tuner(alone.spaces, alone.rule, alone.plan, self.obtain, epochs).tune(
            [baseline], baseline, narrow
        )

    def _shared_config(self) -> Config:
        """The baseline's best values, for the keys that the idea looks for in the same place."""
        own, theirs = (self.protocol.spaces[arm.name] for arm in (self.idea, self.baseline))
        return {
            key: value
            for key, value in self._best(self.baseline).config.items()
            if own.grid.get(key) == theirs.grid.get(key) and own.allows(key, value)
        }

    def _start(self) -> Config:
        return {**first_config(self.protocol.spaces[self.idea.name].grid), **self._shared_config()}

    def _first_loss(self, candidate: Candidate) -> float:
        [results] = results_of([candidate], SCREENING_SEEDS[: min(SCREEN)], self.obtain).values()
        return sum(self._losses(results)) / len(results)

    def _losses(self, results: Sequence[Result]) -> list[float]:
        return as_losses(values_of(results), self.protocol.rule.higher_is_better)


@dataclass(frozen=True)
class Ruling:
    """The contests hold the last runs that were compared. `grant` is None for an idea that was dropped."""

    seeds: range
    grant: Grant | None = None
    wins: bool = False
    is_clear_loser: bool = False


def judge(contests: Sequence[Contest], ask_for_grant: Callable[[], Grant]) -> Ruling:
    """Takes contests whose baselines are tuned."""
    for contest in contests:
        contest.tune_roughly()
    for count, (margins, errors) in SCREEN.items():
        for contest in contests:
            contest.compare_on(SCREENING_SEEDS[:count])
        gains = np.sum([contest.gains() for contest in contests], axis=0)
        mean, noise = float(gains.mean()), noise_of(gains.tolist(), None)
        if mean <= max(margins, errors * noise.seeds):
            is_worse = mean < -margins and noise.p_value(mean) < ALPHA
            is_clear = is_worse or all(contest.is_far_worse() for contest in contests)
            return Ruling(SCREENING_SEEDS[:count], is_clear_loser=is_clear)
    for contest in contests:
        contest.tune_both()
    return _confirm(contests, ask_for_grant())


def _confirm(contests: Sequence[Contest], grant: Grant) -> Ruling:
    limits: Mapping[int, float] = dict(zip([_GLANCE, *grant.looks], _HOPELESS, strict=False))
    for count in (_GLANCE, *grant.looks):
        seeds = range(grant.first_seed, grant.first_seed + count)
        for contest in contests:
            contest.compare_on(seeds)
        p = _p_of_a_gain(contests)
        if (p < grant.alpha and count in grant.looks) or p > limits.get(count, 1):
            break
    return Ruling(seeds, grant, wins=p < grant.alpha)


def _p_of_a_gain(contests: Sequence[Contest]) -> float:
    """The two-sided p that the report will give, or 1 where the idea is not ahead or gets no verdict."""
    pairs, rules = [contest.pair for contest in contests], [contest.protocol.rule for contest in contests]
    if len(pairs) > 1:
        tasks = [Task("", *pair[:2], rule, *pair[2:]) for pair, rule in zip(pairs, rules, strict=True)]
        gain, p, _ = overall_test(tasks, same_seeds=True)
        return p if gain > 0 else 1.0
    p, method = paired_test(pair := pairs[0], rules[0])
    wins, losses = wins_and_losses(pair.baseline, pair.idea, rules[0].higher_is_better)
    gain = wins - losses if method == "sign" else float(contests[0].gains().mean())
    return p if gain > 0 and not pair.withheld else 1.0
