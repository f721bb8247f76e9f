"""How often a verdict is false, and how often a real effect is found: many small studies, really trained.

    python -m bench.calibration [--null 1000] [--planted 100] [--first 0]

Each study has data and a grid of its own. In a null study the arms differ only in the random stream of their
initial weights. In a planted one the baseline is also blind to an input that explains a little of the target.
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


@dataclass(frozen=True)
class Outcome:
    verdict: str
    seeds: int
    same_config: bool
    change: float  # of the idea's mean against the baseline's, as a share

    @staticmethod
    def of(report: Mapping[str, Any]) -> "Outcome":
        baseline, idea = report["bench_report"]["baseline"], report["bench_report"]["idea"]
        change = idea["mean"] / baseline["full"]["mean"] - 1
        return Outcome(
            report["practical_verdict"], idea["n"], idea["best_cfg"] == baseline["best_cfg"], change
        )


class Linear(nn.Linear):
    """Reads only the first `in_features` inputs."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x[:, : self.in_features])


def make_study(number: int, planted: bool) -> Study:
    def stream(*key: int) -> np.random.Generator:
        return np.random.default_rng([planted, number, *key])

    def data(seed: int) -> Splits:
        random = stream(0, seed)
        x = random.standard_normal((3, ROWS, len(WEIGHTS)))
        y = (x @ WEIGHTS)[..., None] + random.standard_normal((3, ROWS, 1))
        return Splits(*zip(x, y, strict=True))

    def arm(name: str, key: int, inputs: int) -> Arm:
        def model(seed: int) -> nn.Module:
            torch.default_generator.manual_seed(int(stream(key, seed).integers(2**32)))
            return Linear(inputs, 1)

        return Arm(name, model, copy_init=False)

    # Every position of the grid against the best rate occurs, and so do near-ties between two configs.
    middle = 0.1 * 3 ** stream(3).random()
    return Study(
        "calibration",
        Track("linear", data, lambda model, x, y: F.mse_loss(model(x), y)),
        arm("baseline", 1, len(WEIGHTS) - planted),
        arm("idea", 2, len(WEIGHTS)),
        grid={"lr": [middle / 3, middle, middle * 3]},
        epochs=1,
        batch_size=32,
        margin=MARGIN,
    )


def outcomes(study: Study) -> dict[str, Outcome]:
    """What `study.run` reports in each mode. The two strict modes share their runs, to halve the time."""
    data, found = data_of(study.track), {}
    ledgers = {name: Ledger(Display(study.name, quiet=True)) for name in ("strict", "stage2")}
    for mode, (name, seeds) in MODES.items():
        options, ledger = Options("native", seeds=seeds, protocol=name, threads=1), ledgers[name]
        protocol = Protocol(study, options)
        worker = Worker(protocol.study, options)
        worker.data = data
        evidence = protocol.carry_out(functools.partial(ledger.obtain, execute=worker.execute))
        report, _ = study_report(protocol, evidence, data, of_call(options), ledger, {})
        found[mode] = Outcome.of(report.to_dict())
    return found


def table(studies: Sequence[Mapping[str, Outcome]]) -> Iterator[str]:
    """Markdown. A share comes with its standard error."""

    def share(found: Sequence[Outcome], *verdicts: str) -> str:
        rate = fmean(outcome.verdict in verdicts for outcome in found)
        return f"{100 * rate:.1f}% ± {100 * math.sqrt(rate * (1 - rate) / len(found)):.1f}"

    def count(found: Sequence[Outcome], same_config: bool) -> str:
        verdicts = [outcome.verdict for outcome in found if outcome.same_config == same_config]
        return f"{sum(verdict in ('helps', 'harms') for verdict in verdicts)} of {len(verdicts)}"

    yield "| mode | helps | harms | either | at one config | at two configs | mean seeds | mean change |"
    yield "|---" * 8 + "|"
    for mode in MODES:
        found = [study[mode] for study in studies]
        cells = [mode, share(found, "helps"), share(found, "harms"), share(found, "helps", "harms")]
        cells += [count(found, True), count(found, False), f"{fmean(o.seeds for o in found):.1f}"]
        yield f"| {' | '.join(cells)} | {fmean(o.change for o in found):+.1%} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--null", type=int, default=1000, metavar="STUDIES")
    parser.add_argument("--planted", type=int, default=100, metavar="STUDIES")
    parser.add_argument(
        "--first", type=int, default=0, metavar="NUMBER", help="another one gives other studies"
    )
    options = parser.parse_args(argv)
    for kind, studies in (("null", options.null), ("planted", options.planted)):
        numbers = progress.track(range(options.first, options.first + studies), kind, transient=True)
        if found := [outcomes(make_study(number, kind == "planted")) for number in numbers]:
            print(f"{studies} {kind} studies", *table(found), sep="\n")


if __name__ == "__main__":
    main()
