"""How often a verdict is false, and how often a real effect is found: many small studies, really trained.

    python -m bench.calibration [--null 300] [--planted 100] [--first 0] [--auto]

Each kind of data gets that many studies, each with data and a grid of its own. They take turns in their
model and metric, and in how the arms differ. In a null study the arms are equal in the population: they are
twins that differ in the stream of their initial weights, or mirrors that each see one of two like inputs.
In a planted one, what the idea alone sees is worth more.
"""

import argparse
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from rich import progress
from torch import nn

from stagebench import Arm, Splits, Study, Track
from stagebench.options import Options
from stagebench.report.schema import Report
from stagebench.report.suites import build_suite
from stagebench.runner.ledger import Ledger
from stagebench.runner.progress import Display
from stagebench.runner.provenance import of_call
from stagebench.runner.reporting import study_report
from stagebench.runner.runs import values_of
from stagebench.runner.study_protocol import Evidence, Protocol
from stagebench.runner.tuner import Obtain, results_of
from stagebench.statistics import best_index, mean_of

KINDS = ("fresh data for each seed", "one fixed table", "grouped rows")
MODELS = ("linear, MSE", "network, MSE", "network, accuracy", "network, AUC")
ROWS = 256  # of each split
VISITS = 8  # rows of one subject, where they are grouped
SHARED = 0.7  # of the variance of a subject's inputs and noise
WEIGHT, PLANTED_WEIGHT = 0.5, 0.85  # of an input; the noise has variance 1
SIGNIFICANT = ("helps", "harms", "mixed")


@dataclass(frozen=True)
class Outcome:
    verdict: str
    by_seeds_alone: bool  # whether the permutation test over the seeds is significant
    seeds: int
    gain: float  # of the idea, as a share of the baseline's mean

    @staticmethod
    def of(report: Report) -> "Outcome":
        bench = report.bench_report
        c, sign = bench.comparison, 1 if bench.higher_is_better else -1
        gain = sign * (c.delta_mean or 0) / (bench.baseline.full.mean or 1)
        return Outcome(report.practical_verdict, (c.p_exact or 1) < c.alpha, c.n_pairs, gain)


@dataclass(frozen=True)
class Tuning:
    """One arm's race, against giving every config that it tried all the tuning seeds."""

    loss: float  # of the race's choice on the test split, as a share
    runs: int
    exhaustive_runs: int


class Reading(nn.Linear):
    def __init__(self, columns: slice, outputs: int) -> None:
        super().__init__(len(range(3)[columns]), outputs)
        self.columns = columns

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x[:, self.columns])


def accuracy(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (model(x).sign() == y).float().mean()


def auc(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    scores = model(x)
    return ((scores[y > 0][:, None] - scores[y < 0]).sign().mean() + 1) / 2


def are_twins(number: int) -> bool:
    return number // len(MODELS) % 2 == 0


def make_study(number: int, planted: bool, kind: str) -> Study:
    model_name = MODELS[number % len(MODELS)]
    metric = {"accuracy": accuracy, "AUC": auc}.get(model_name.split()[-1])

    def stream(*key: int) -> np.random.Generator:
        return np.random.default_rng([planted, number, KINDS.index(kind), *key])

    def data(seed: int) -> Splits:
        random = stream(0, seed)
        drawn, groups = random.standard_normal((3, ROWS, 4)), None
        if kind == "grouped rows":
            groups, of_subjects = np.arange(ROWS) // VISITS, random.standard_normal((3, ROWS // VISITS, 4))
            drawn = math.sqrt(1 - SHARED) * drawn + math.sqrt(SHARED) * of_subjects[:, groups]
        x, noise = drawn[..., :3], drawn[..., 3:]
        y = (x @ [WEIGHT, WEIGHT, PLANTED_WEIGHT if planted else WEIGHT])[..., None] + noise
        y = y if model_name.startswith("linear") else y + np.abs(x[..., 1:2]) - math.sqrt(2 / math.pi)
        return Splits(*zip(x, np.sign(y) if metric else y, strict=True), test_groups=groups)

    def arm(name: str, key: int, columns: slice) -> Arm:
        def model(seed: int) -> nn.Module:
            torch.default_generator.manual_seed(int(stream(key, seed).integers(2**32)))
            if model_name.startswith("linear"):
                return Reading(columns, 1)
            return nn.Sequential(Reading(columns, 8), nn.ReLU(), nn.Linear(8, 1))

        return Arm(name, model)

    # Every position of the grid against the best rate occurs, and so do near-ties between two configs.
    middle = (0.1 if model_name.startswith("linear") else 0.04) * 3 ** stream(3).random()
    scored: dict[str, Any] = {"metric": metric, "higher_is_better": True} if metric else {}
    source = data if kind == KINDS[0] else data(0)
    return Study(
        f"kind {KINDS.index(kind)}",
        Track(model_name, source, lambda model, x, y: F.mse_loss(model(x), y), **scored),
        arm("baseline", 1, slice(0, 2)),
        arm("idea", 2, slice(0, 2) if are_twins(number) and not planted else slice(1, 3)),
        grid={"lr": [middle / 3, middle, middle * 3]},
        epochs=2,
        batch_size=64,
    )


def carried_out(study: Study, seeds: str | None) -> tuple[Report, Protocol, Evidence, Obtain]:
    """What `study.run` does, less the checks and the files."""
    options, ledger = Options("native", seeds=seeds, threads=1), Ledger(Display(study.name, quiet=True))
    protocol = Protocol(study, options)
    obtain = functools.partial(ledger.obtain, execute=protocol.worker.execute)
    evidence = protocol.carry_out(obtain)
    return study_report(protocol, evidence, of_call(options), ledger, {})[0], protocol, evidence, obtain


def tunings(protocol: Protocol, evidence: Evidence, obtain: Obtain) -> Iterator[Tuning]:
    higher, seeds = protocol.rule.higher_is_better, protocol.plan.seeds
    for name, sweep in evidence.sweeps.items():
        candidates = [candidate for candidate, _ in sweep.trials]
        means = [mean_of(values_of(results_of([each], seeds, obtain)[name])) for each in candidates]
        compared = evidence.compared[name]
        others = results_of([candidates[best_index(means, higher)]], range(len(compared)), obtain)[name]
        ratio = (mean_of(values_of(compared)) or math.nan) / (mean_of(values_of(others)) or math.nan)
        runs = sum(len(results) for _, results in sweep.trials)
        yield Tuning(1 - ratio if higher else ratio - 1, runs, len(candidates) * len(seeds))


@dataclass
class Tally:
    """By kind of data, and in the order of the studies' numbers."""

    numbers: range
    outcomes: dict[str, list[Outcome]] = dataclasses.field(default_factory=lambda: {k: [] for k in KINDS})
    tunings: dict[str, list[Tuning]] = dataclasses.field(default_factory=lambda: {k: [] for k in KINDS})
    suites: list[str] = dataclasses.field(default_factory=list)  # each of one study of every kind


def measure(numbers: range, planted: bool, seeds: str | None) -> Tally:
    tally = Tally(numbers)
    for number in progress.track(numbers, "planted" if planted else "null", transient=True):
        reports = []
        for kind in KINDS:
            report, *made = carried_out(make_study(number, planted, kind), seeds)
            reports.append(report.bench_report)
            tally.outcomes[kind].append(Outcome.of(report))
            tally.tunings[kind] += tunings(*made) if planted and seeds is None else []
        if seeds is None:
            tally.suites.append(build_suite("calibration", reports, "").practical_verdict)
    return tally


def share(found: Sequence[bool]) -> str:
    """With its standard error."""
    if not found:
        return ""
    rate = fmean(found)
    return f"{100 * rate:.1f}% ± {100 * math.sqrt(rate * (1 - rate) / len(found)):.1f}"


def null_table(tally: Tally) -> Iterator[str]:
    yield "| data | false verdicts | of twins | of mirrors | by the seeds alone | mean seeds |"
    yield "|---" * 6 + "|"
    for kind, outcomes in tally.outcomes.items():
        false = [outcome.verdict in SIGNIFICANT for outcome in outcomes]
        parts = [
            [f for n, f in zip(tally.numbers, false, strict=True) if are_twins(n) == t] for t in (True, False)
        ]
        cells = [share(false), *map(share, parts), share([outcome.by_seeds_alone for outcome in outcomes])]
        yield f"| {kind} | {' | '.join(cells)} | {fmean(outcome.seeds for outcome in outcomes):.1f} |"
    rows = {"a suite of the three": tally.suites} if tally.suites else {}
    for outcomes in tally.outcomes.values():
        for number, outcome in zip(tally.numbers, outcomes, strict=True):
            rows.setdefault(f"all kinds: {MODELS[number % len(MODELS)]}", []).append(outcome.verdict)
    for name, verdicts in rows.items():
        yield f"| {name} | {share([verdict in SIGNIFICANT for verdict in verdicts])} | | | | |"


def planted_table(tally: Tally) -> Iterator[str]:
    yield "| data | mean gain | found | the race's loss against an exhaustive tuner | its share of the runs |"
    yield "|---" * 5 + "|"
    for kind, outcomes in tally.outcomes.items():
        cells = [
            f"{fmean(o.gain for o in outcomes):.1%}",
            share([o.verdict == "helps" for o in outcomes]),
            "",
            "",
        ]
        if losses := [100 * each.loss for each in tally.tunings[kind] if math.isfinite(each.loss)]:
            runs, exhaustive = np.sum(
                [(each.runs, each.exhaustive_runs) for each in tally.tunings[kind]], axis=0
            )
            cells[2:] = (
                f"{fmean(losses):.2f}% ± {stdev(losses) / math.sqrt(len(losses)):.2f}",
                f"{runs / exhaustive:.0%}",
            )
        yield f"| {kind} | {' | '.join(cells)} |"
    if tally.suites:
        yield f"| a suite of the three | | {share([verdict == 'helps' for verdict in tally.suites])} | | |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--null", type=int, default=300, metavar="STUDIES")
    parser.add_argument("--planted", type=int, default=100, metavar="STUDIES")
    parser.add_argument("--first", type=int, default=0, metavar="NUMBER", help="another gives other studies")
    parser.add_argument("--auto", action="store_const", const="auto", help="run them with --seeds auto")
    options = parser.parse_args(argv)
    for name, count, table in (
        ("null", options.null, null_table),
        ("planted", options.planted, planted_table),
    ):
        if count:
            tally = measure(range(options.first, options.first + count), name == "planted", options.auto)
            print(f"{count} {name} studies of each kind", *table(tally), sep="\n", flush=True)


if __name__ == "__main__":
    main()
