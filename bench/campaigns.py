"""False wins, power and runs of a campaign, beside other ways to judge a hundred ideas, on simulated runs.

    python -m bench.campaigns [--campaigns 200] [--ideas 100] [--first 0]

Only the values are made up: the tuner, the screen, the tests and the levels are the product's own. A tenth of
the ideas lower the loss by 1% to 5%. The others do nothing, which is the hardest case for the bound.
Whatever a method calls a win becomes the baseline. Each arm tunes three rates.
"""

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

import numpy as np

from stagebench import Arm, Study
from stagebench.campaigns import levels
from stagebench.campaigns.referee import Contest, judge
from stagebench.options import FIRST_TUNING_SEED, Options
from stagebench.runner.blocks import BLOCKS
from stagebench.runner.runs import Result, StudyJob
from stagebench.runner.study_protocol import Protocol
from stagebench.statistics import mean_of
from stagebench.statistics.comparison import paired_test

FDR, REAL, EFFECTS = 0.1, 0.1, (0.01, 0.05)
# Standard deviations, as shares of the loss: of what a seed does to all arms, and of each run.
SEED_LUCK, RUN_LUCK = 0.01, 0.01
# And of the luck that an idea has on a whole split. Half of that variance is common to all ideas.
KINDS = {"fresh data for each seed": 0.0, "shared rows": 0.005}
BEST_RATE, CURVATURE = 0.003, 0.03  # a rate that is 3 times off costs about so much


@dataclass
class Method:
    """A simulated arm. Its luck has a row of blocks for the rows that tune, and one for those that judge."""

    log_loss: float
    luck: np.ndarray
    runs: dict[tuple[int, float], Result] = field(default_factory=dict)


class World:
    """One campaign's ideas. `share` is how much of a split the rows that judge are."""

    def __init__(self, seed: int, rows_luck: float, share: float = 1.0) -> None:
        self._ideas, self._noise = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1])
        self._of_a_block = rows_luck * math.sqrt(BLOCKS / share / 2)
        self._common = self._ideas.normal(size=(2, BLOCKS))
        self._luck_of = functools.cache(lambda seed: SEED_LUCK * self._noise.normal())
        self.arms = {"baseline": Method(0.0, np.zeros((2, BLOCKS)))}
        self.runs = 0

    def propose(self, is_real: bool) -> None:
        baseline, effect = self.arms["baseline"], self._ideas.uniform(*EFFECTS)
        luck = self._of_a_block * (self._common + self._ideas.normal(size=(2, BLOCKS)))
        self.arms["idea"] = Method(baseline.log_loss + is_real * math.log1p(-effect), baseline.luck + luck)

    def obtain(self, jobs: Sequence[StudyJob]) -> list[Result]:
        return [self.result(job.candidate.arm, job.seed, job.candidate.config["lr"]) for job in jobs]

    def result(self, arm: str, seed: int, rate: float) -> Result:
        method = self.arms[arm]
        if (seed, rate) not in method.runs:
            self.runs += 1
            luck = self._luck_of(seed) + RUN_LUCK * self._noise.normal()
            level = math.exp(method.log_loss + CURVATURE * math.log(rate / BEST_RATE, 3) ** 2 + luck)
            blocks = level * (1 + method.luck[int(is_judged := seed < FIRST_TUNING_SEED)])
            without = (blocks.sum() - blocks) / (BLOCKS - 1) if is_judged and self._of_a_block else blocks[:0]
            method.runs[seed, rate] = Result(float(blocks.mean()), "script", "", leave_outs=without.tolist())
        return method.runs[seed, rate]


@functools.cache
def protocol() -> Protocol:
    def run(seed: int, lr: float) -> dict[str, float]:
        raise NotImplementedError("the world gives the results")

    arms = Arm("baseline", run=run), Arm("idea")
    return Protocol(Study("simulated", None, *arms, higher_is_better=False), Options())


def fallback(wins: Sequence[bool]) -> float:
    return levels.level_after(wins.count(False), FDR)


def lord(wins: Sequence[bool]) -> float:
    """LORD++ (Ramdas et al., 2017) on the same shares, with half of the bound as its first wealth."""
    times = [time for time, won in enumerate(wins, 1) if won]
    earned = [FDR / 2, FDR / 2, *[FDR] * len(times)]
    return sum(
        levels.level_after(len(wins) - time, wealth)
        for time, wealth in zip([0, *times], earned, strict=False)
    )


def as_a_campaign(level: Callable[[Sequence[bool]], float], world: World, confirmed: list[bool]) -> bool:
    contest = Contest(protocol(), protocol(), world.obtain)
    contest.tune_baseline()
    ruling = judge([contest], lambda: levels.grant(len(confirmed), level(confirmed)))
    confirmed += [ruling.wins] * bool(ruling.grant)
    return ruling.wins


def as_a_study(world: World, confirmed: list[bool]) -> bool:
    """It trains the baseline again, whose runs come out as before."""
    asked = set()

    def obtain(jobs: Sequence[StudyJob]) -> list[Result]:
        asked.update((job.candidate.arm, job.seed, job.candidate.config["lr"]) for job in jobs)
        return world.obtain(jobs)

    before = world.runs
    [pair], rule = protocol().carry_out(obtain).pairs, protocol().rule
    world.runs = before + len(asked)
    return paired_test(pair, rule)[0] < rule.alpha and mean_of(pair.idea) < mean_of(pair.baseline)


def on_one_run(world: World, confirmed: list[bool]) -> bool:
    baseline, idea = (world.result(arm, FIRST_TUNING_SEED, BEST_RATE).value for arm in ("baseline", "idea"))
    return idea < baseline


# Each with the share of a split on which it judges.
METHODS = {
    "campaign": (functools.partial(as_a_campaign, fallback), 0.5),
    "campaign, with LORD++'s levels": (functools.partial(as_a_campaign, lord), 0.5),
    "separate studies": (as_a_study, 1.0),
    "better on one run": (on_one_run, 1.0),
}


@dataclass(frozen=True)
class Outcome:
    false_wins: int
    true_wins: int
    real: int
    runs: int
    runs_of_a_null: float  # with those of the baseline that it caused


def simulate(method: str, rows_luck: float, seed: int, ideas: int) -> Outcome:
    decide, share = METHODS[method]
    world, confirmed, wins, costs = World(seed, rows_luck, share), [], [], []
    are_real = np.random.default_rng([seed, 2]).permutation(ideas) < round(REAL * ideas)
    for is_real in are_real:
        world.propose(is_real)
        before = world.runs
        wins.append(decide(world, confirmed))
        costs.append(world.runs - before)
        if wins[-1]:
            world.arms["baseline"] = world.arms["idea"]
    won, spent = np.array(wins), np.array(costs)
    counts = (won & ~are_real).sum(), (won & are_real).sum(), are_real.sum(), spent.sum()
    return Outcome(*map(int, counts), float(spent[~are_real].mean()))


def summary(outcomes: Sequence[Outcome]) -> list[str]:
    shares = [each.false_wins / max(each.false_wins + each.true_wins, 1) for each in outcomes]
    return [
        f"{fmean(shares):.1%} ± {stdev(shares) / math.sqrt(len(shares)):.1%}",
        f"{fmean(each.false_wins > 0 for each in outcomes):.1%}",
        f"{sum(each.true_wins for each in outcomes) / sum(each.real for each in outcomes):.1%}",
        f"{fmean(each.runs for each in outcomes):,.0f}",
        f"{fmean(each.runs_of_a_null for each in outcomes):.1f}",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--campaigns", type=int, default=200)
    parser.add_argument("--ideas", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first campaign's seed")
    flags = parser.parse_args(argv)
    print("| data | method | share of false wins | any false win | power | runs | runs of a null idea |")
    print("|---" * 7 + "|")
    for kind, rows_luck in KINDS.items():
        for method in METHODS:
            seeds = range(flags.first, flags.first + flags.campaigns)
            outcomes = [simulate(method, rows_luck, seed, flags.ideas) for seed in seeds]
            print(f"| {' | '.join([kind, method, *summary(outcomes)])} |", flush=True)


if __name__ == "__main__":
    main()
