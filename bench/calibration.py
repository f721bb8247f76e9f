"""How often a verdict is false, and how often a real effect is found: many small suites, really trained.

    python -m bench.calibration [--null 1000] [--planted 100] [--first 0] [--strict-only]

A suite has one study of each kind, and each study has data and a grid of its own. In a null study the arms
differ only in the random stream of their initial weights. In a planted one the baseline is also blind to an
input that explains a little of the target.
"""

import argparse
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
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
from stagebench.runner.seeding import data_of
from stagebench.runner.study_protocol import Protocol
from stagebench.runner.worker import Worker

ROWS = 256  # of each split
MARGIN = 0.1  # at 5%, most of these noisy studies go on to 64 seeds, and take twice the time
WEIGHTS = (0.5, -0.5, math.sqrt(MARGIN))  # the noise has variance 1, so the last input is worth the margin
MODES = {"strict": ("strict", 8), "strict, --seeds auto": ("strict", "auto"), "stage2": ("stage2", 8)}
SIGNIFICANT = ("helps", "harms", "mixed")
KINDS = ("linear", "nonlinear", "classifier")


@dataclass(frozen=True)
class Outcome:
    verdict: str
    seeds: int
    same_config: bool
    doubted: bool  # whether the report says that luck may have chosen the configs
    change: float  # of the idea's mean against the baseline's, as a share

    @staticmethod
    def of(report: Mapping[str, Any]) -> "Outcome":
        baseline, idea = report["bench_report"]["baseline"], report["bench_report"]["idea"]
        return Outcome(
            report["practical_verdict"],
            idea["n"],
            idea["best_cfg"] == baseline["best_cfg"],
            "could not tell apart" in report["limitations"],
            idea["mean"] / baseline["full"]["mean"] - 1,
        )


class Linear(nn.Linear):
    """Reads only the first `in_features` inputs."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x[:, : self.in_features])


def accuracy(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (model(x).sign() == y).float().mean()


def make_study(number: int, planted: bool, kind: str) -> Study:
    def stream(*key: int) -> np.random.Generator:
        return np.random.default_rng([planted, number, KINDS.index(kind), *key])

    def data(seed: int) -> Splits:
        random = stream(0, seed)
        x = random.standard_normal((3, ROWS, len(WEIGHTS)))
        y = (x @ WEIGHTS)[..., None] + random.standard_normal((3, ROWS, 1))
        y = y if kind == "linear" else y + np.abs(x[..., :1]) - math.sqrt(2 / math.pi)
        return Splits(*zip(x, np.sign(y) if kind == "classifier" else y, strict=True))

    def arm(name: str, key: int, inputs: int) -> Arm:
        def model(seed: int) -> nn.Module:
            torch.default_generator.manual_seed(int(stream(key, seed).integers(2**32)))
            if kind == "linear":
                return Linear(inputs, 1)
            return nn.Sequential(Linear(inputs, 8), nn.ReLU(), nn.Linear(8, 1))

        return Arm(name, model, copy_init=False)

    # Every position of the grid against the best rate occurs, and so do near-ties between two configs.
    middle = (0.1 if kind == "linear" else 0.04) * 3 ** stream(3).random()
    scored: dict[str, Any] = {"metric": accuracy, "higher_is_better": True} if kind == "classifier" else {}
    return Study(
        kind,
        Track(kind, data, lambda model, x, y: F.mse_loss(model(x), y), **scored),
        arm("baseline", 1, len(WEIGHTS) - planted),
        arm("idea", 2, len(WEIGHTS)),
        grid={"lr": [middle / 3, middle, middle * 3]},
        epochs=1,
        batch_size=32,
        margin=MARGIN,
    )


def reports(study: Study, modes: Sequence[str]) -> dict[str, Report]:
    """What `study.run` reports in each mode. The two strict modes share their runs, to halve the time."""
    data, found = data_of(study.track), {}
    ledgers = {name: Ledger(Display(study.name, quiet=True)) for name in ("strict", "stage2")}
    for mode in modes:
        name, seeds = MODES[mode]
        options, ledger = Options("native", seeds=seeds, protocol=name, threads=1), ledgers[name]
        protocol = Protocol(study, options)
        worker = Worker(protocol.study, options)
        worker.data = data
        evidence = protocol.carry_out(functools.partial(ledger.obtain, execute=worker.execute))
        found[mode], _ = study_report(protocol, evidence, data, of_call(options), ledger, {})
    return found


def trial(number: int, planted: bool, modes: Sequence[str]) -> tuple[str, dict[str, Outcome]]:
    """The suite's verdict under strict, and its studies' outcomes by the name of their row."""
    found = {kind: reports(make_study(number, planted, kind), modes) for kind in KINDS}
    suite = build_suite("calibration", [each["strict"].bench_report for each in found.values()], "")
    rows = {f"{kind}, {mode}": Outcome.of(found[kind][mode].to_dict()) for mode in modes for kind in KINDS}
    return suite.practical_verdict, rows


def table(trials: Sequence[tuple[str, Mapping[str, Outcome]]]) -> Iterator[str]:
    """Markdown. A share comes with its standard error."""

    def shares(verdicts: Sequence[str]) -> Iterator[str]:
        for counted in (("helps",), ("harms",), SIGNIFICANT):
            rate = fmean(verdict in counted for verdict in verdicts)
            yield f"{100 * rate:.1f}% ± {100 * math.sqrt(rate * (1 - rate) / len(verdicts)):.1f}"

    def count(found: Sequence[Outcome]) -> str:
        return f"{sum(outcome.verdict in SIGNIFICANT for outcome in found)} of {len(found)}"

    yield "| | helps | harms | any | at one config | at two | of these, doubted | mean seeds | mean change |"
    yield "|---" * 9 + "|"
    for row in trials[0][1]:
        found = [outcomes[row] for _, outcomes in trials]
        cells = [row, *shares([outcome.verdict for outcome in found])]
        cells += [count([o for o in found if o.same_config == same]) for same in (True, False)]
        cells += [count([o for o in found if o.doubted]), f"{fmean(o.seeds for o in found):.1f}"]
        yield f"| {' | '.join(cells)} | {fmean(o.change for o in found):+.1%} |"
    yield f"| the suite, strict | {' | '.join(shares([verdict for verdict, _ in trials]))} |" + " |" * 5


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--null", type=int, default=1000, metavar="SUITES")
    parser.add_argument("--planted", type=int, default=100, metavar="SUITES")
    parser.add_argument(
        "--first", type=int, default=0, metavar="NUMBER", help="another one gives other suites"
    )
    parser.add_argument("--strict-only", action="store_true", help="leave out --seeds auto and stage2")
    options = parser.parse_args(argv)
    modes = list(MODES)[: 1 if options.strict_only else None]
    for kind, suites in (("null", options.null), ("planted", options.planted)):
        numbers = progress.track(range(options.first, options.first + suites), kind, transient=True)
        if found := [trial(number, kind == "planted", modes) for number in numbers]:
            print(f"{suites} {kind} suites", *table(found), sep="\n", flush=True)


if __name__ == "__main__":
    main()
