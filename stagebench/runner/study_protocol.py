"""The two protocols: which runs a study needs, and which of them are compared.

Nothing here trains. `obtain` returns the results of jobs, whether they are new, saved or from other machines,
and does no job twice. So asking again is free, and a resumed study takes the decisions of an unbroken one.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from stagebench.grids import sampled
from stagebench.options import FIRST_TUNING_SEED, Options
from stagebench.runner import budget, pairing, rungs
from stagebench.runner.blame import blame
from stagebench.runner.inheritance import completed
from stagebench.runner.runs import Result, StudyJob, values_of
from stagebench.runner.search import DEFAULT_TRIALS, searched, trials_for
from stagebench.runner.spaces import Config, Space, spaces_of
from stagebench.runner.tuner import Obtain, Plan, Sweep, Tuner, results_of
from stagebench.runner.worker import Announce, Worker
from stagebench.spec import Arm, StudySpec, with_sources
from stagebench.statistics import LOOKS, Pair, Rule, look_at
from stagebench.statistics.margin import MARGIN, REFERENCE_MARGIN
from stagebench.statistics.power import USUAL_PAIRS, default_pairs

FIRST_SEEDS, MOST_SEEDS = 2, 32  # of a config in the race
STAGE2_SEEDS, STAGE2_EPOCHS = 4, 12


@dataclass(frozen=True)
class Evidence:
    """By arm name. `compared` has the best config's results, one per seed, of all arms but mere sources."""

    tuning_seeds: range
    sweeps: dict[str, Sweep]
    compared: dict[str, list[Result]]
    pairs: list[Pair]  # each idea with the baseline, and then the first idea with each control
    found: budget.Found | None
    budgets: dict[Arm, list[Result]]  # on a ladder, the baseline's at other numbers of steps


def default_seeds(study: StudySpec, tasks: int = 1) -> int:
    """The controls count whether or not they are asked for, since that must change no verdict."""
    return default_pairs(max(len(study.ideas), len(study.controls), tasks))


class Protocol:
    """The arms of `study` are complete. Those of `given` are as the user wrote them."""

    def __init__(self, given: StudySpec, options: Options, announce: Announce = lambda line: None) -> None:
        self.given, self.options = given, options
        name = options.protocol or given.protocol
        self.strict = name == "strict"
        epochs = given.epochs or (None if self.strict or given.steps else STAGE2_EPOCHS)
        study = completed(replace(given, protocol=name, epochs=epochs))
        self.rescaled = rungs.rescaled(study)
        # To a worker, the baseline at another budget is an arm like any other.
        self.study = replace(study, controls=[*study.controls, *itertools.chain(*self.rescaled)])
        self.worker = Worker(self.study, options, announce)
        # The numbers of seeds at which the comparison may end.
        self.looks = list(LOOKS) if options.seeds == "auto" else [int(options.seeds or default_seeds(study))]
        if self.strict:
            self.rule = Rule(study.prefers_higher, study.margin or MARGIN)
            most = min(max(self.looks[-1], USUAL_PAIRS), MOST_SEEDS)
            self.plan = Plan(range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + most), FIRST_SEEDS)
        else:
            self.rule = Rule(study.prefers_higher, study.margin or REFERENCE_MARGIN, "stage2", reference=True)
            self.plan = Plan(range(min(STAGE2_SEEDS, self.looks[0])), STAGE2_SEEDS, races=False)
        # The ideas come first, since a mistake is most likely in them.
        self.main_arms = [*study.ideas, study.baseline]
        self.controls = list(study.controls) if options.controls else []
        trials = study.trials or trials_for([arm.grid for arm in with_sources(self.main_arms)])
        self.plan = replace(self.plan, trials=trials)
        self.starts: Mapping[str, Config] = {}  # by arm, where its search begins

    @property
    def spaces(self) -> dict[str, Space]:
        plan, first = self.plan, self.plan.rounds[0] or DEFAULT_TRIALS  # the last for a control's range
        return {
            name: searched(space, plan.trials, first, self.starts.get(name))
            for name, space in self._grids.items()
        }

    @functools.cached_property
    def _grids(self) -> dict[str, Space]:
        if not self.strict:
            return {arm.name: Space(arm.grid) for arm in self.study.arms}
        return spaces_of(self.given.ideas, self.study.arms, functools.cache(self.worker.takes_decay))

    def carry_out(self, obtain: Obtain) -> Evidence:
        study, obtain = self.study, functools.partial(_checked, obtain)
        found = self._find_budget(obtain) if self.worker.budgets else None
        tuner = Tuner(self.spaces, self.rule, self.plan, obtain, found and found.epochs)
        sweeps, left = tuner.tune(self.main_arms, study.baseline), found.unlevelled if found else set()
        for seeds in self.looks:
            compared = results_of([sweeps[arm.name].best for arm in self.main_arms], range(seeds), obtain)
            pairs = [
                self._pair(study.baseline, idea, compared, idea.name not in left) for idea in study.ideas
            ]
            if seeds == self.looks[-1] or look_at(pairs, self.rule).clear:
                break

        def rescaled_results(arms: Sequence[Arm]) -> list[list[Result]]:
            candidates = [replace(sweeps[study.baseline.name].best, arm=arm.name) for arm in arms]
            return list(results_of(candidates, range(seeds), obtain).values())

        ideas = [(compared[idea.name], pair) for idea, pair in zip(study.ideas, pairs, strict=True)]
        budgets = rungs.trace_baseline(
            self.rescaled, compared[study.baseline.name], ideas, self.rule, rescaled_results
        )

        # The controls follow, so that asking for them changes nothing about the verdict.
        idea = study.ideas[0]
        sweeps = tuner.tune(self.controls, idea) | sweeps
        compared |= results_of([sweeps[arm.name].best for arm in self.controls], range(seeds), obtain)
        left = self._unlevelled_controls(found, obtain) if found and self.controls else set()
        pairs += [self._pair(control, idea, compared, control.name not in left) for control in self.controls]
        used = max((len(results) for sweep in sweeps.values() for _, results in sweep.trials), default=0)
        return Evidence(self.plan.seeds[:used], sweeps, compared, pairs, found, budgets)

    def planned_runs(self) -> dict[Arm, int]:
        """The fewest runs of each arm: if no range grows, no config is in doubt and one look is enough."""
        arms, first = [*self.main_arms, *self.controls], len(self.plan.seeds[: self.plan.first])
        sizes = {arm: len(self.spaces[arm.name].opening()) for arm in with_sources(arms)}
        runs = {}
        for arm, trials in sizes.items():
            if not self.strict:
                runs[arm] = trials * first * (trials > 1 or arm in arms) + (self.looks[0] - first) * (
                    arm in arms
                )
                continue
            if arm in arms and len(sampled(arm.grid).get("lr", ())) > 1:
                trials = max(trials, *(sizes[each] for each in self.main_arms))
            trials = max(trials, self.plan.trials * (trials > 1))
            tuning = trials * first * (trials > 1)
            if self.worker.budgets and arm in arms:  # two budgets, with more seeds for each one's best
                tuning = 2 * (max(tuning, first) + budget.SEEDS - first)
            runs[arm] = tuning + self.looks[0] * (arm in arms)
        return runs | dict.fromkeys(self.rescaled.shorter[:1], self.looks[0])

    def constant_prediction(self, seeds: int) -> float | None:
        track = self.study.track
        if track.constant is None or self.study.metric is not None:  # its figure is in the track's metric
            return None
        with blame(f"the constant prediction of track {track.name!r}", track.constant):
            return fmean(float(track.constant(self.worker.data(seed))) for seed in range(seeds))

    def _find_budget(self, obtain: Obtain) -> budget.Found:
        scores_at = functools.partial(self._scores_at, obtain, self.main_arms)
        tests_last = self.worker.scoring.select == "last"
        return budget.find(self.worker.budgets, scores_at, self.study.baseline.name, self.rule, tests_last)

    def _unlevelled_controls(self, found: budget.Found, obtain: Obtain) -> set[str]:
        idea = self.study.ideas[0]
        history = [self._scores_at(obtain, [idea, *self.controls], epochs) for epochs in found.tried]
        return budget.unlevelled(history, idea.name, self.rule)

    def _scores_at(self, obtain: Obtain, arms: Sequence[Arm], epochs: int) -> budget.Scores:
        """A rough tuning is enough to tell whether a doubling helps."""
        tuner = Tuner(self.spaces, self.rule, self.plan, obtain, epochs)
        sweeps = tuner.tune(self.main_arms, self.study.baseline, narrow=False)
        sweeps |= tuner.tune(arms, self.study.ideas[0], narrow=False)
        results = results_of([sweeps[arm.name].best for arm in arms], self.plan.seeds[: budget.SEEDS], obtain)
        return {name: values_of(each) for name, each in results.items()}

    def _pair(self, reference: Arm, idea: Arm, compared: Mapping[str, list[Result]], levelled: bool) -> Pair:
        both = compared[reference.name], compared[idea.name]
        if reference.run or idea.run:
            pairing.check_scripts_vary([reference.name, idea.name], *both)
        return pairing.pair_of(*both, self.rule, self.constant_prediction(len(both[0])), levelled)


def _checked(obtain: Obtain, jobs: Sequence[StudyJob]) -> list[Result]:
    """A script that ignores its seed is stopped after its first runs."""
    results = obtain(jobs)
    for candidate, runs in itertools.groupby(zip(jobs, results, strict=True), lambda run: run[0].candidate):
        pairing.check_not_reseeded(candidate.arm, [result for _, result in runs])
    return results
