"""Compares per-seed results from anywhere with the paired permutation test."""

import json
import math
import re
import sys
from collections.abc import Iterable
from dataclasses import asdict

from stagebench.command import Parser, command, printable
from stagebench.statistics import Comparison, Rule, compare_family, mean_of
from stagebench.statistics.verdicts import DIRECTIONS
from stagebench.statistics.wording import evidence, figure, next_step, too_few_pairs
from stagebench.tables.arms import PairedArms, paired_arms
from stagebench.tables.reader import read_table
from stagebench_kernels.errors import InputError

_SCORE = re.compile(r"(?<![a-z])(acc|accuracy|auc|auroc|f1|r2|bleu|reward)(?![a-z])", re.IGNORECASE)


def _parser() -> Parser:
    parser = Parser("stagebench compare", __doc__)
    add = parser.add_argument
    add(
        "file",
        metavar="FILE",
        help="CSV, TSV, JSON, Parquet or Excel: a column per arm, or seed, arm and value",
    )
    add("--baseline", metavar="COLUMN", help="the arm to beat (default: the one named baseline)")
    add("--idea", metavar="COLUMN", action="append", default=[], help="an arm to test; may be repeated")
    add("--higher-is-better", action="store_true", help="as for accuracy; the default suits a loss")
    add(
        "--margin",
        type=float,
        default=Rule.margin,
        help="the share of the baseline that is too small to matter",
    )
    add(
        "--value", metavar="COLUMN", help="the column of values, where a table with an arm column has several"
    )
    add(
        "--decimal",
        choices=[".", ","],
        metavar="MARK",
        help="the decimal mark, where the file leaves it open",
    )
    add("--json", action="store_true", help="print the comparison object, or for several ideas one per name")
    return parser


@command
def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    if not 0 < options.margin < math.inf:
        raise InputError(f"--margin must be a positive share, such as 0.05, not {options.margin}")
    table = read_table(options.file, [options.baseline or "baseline"], options.decimal)
    arms = paired_arms(table, options.baseline, options.idea, options.value)
    rule = Rule(options.higher_is_better, options.margin)
    family = compare_family([(arms.baseline, idea) for idea in arms.ideas.values()], rule)
    if any(comparison.delta_mean is None for comparison in family):
        raise InputError(f"the values in {options.file} are too large to subtract")
    comparisons = dict(zip(arms.ideas, family, strict=True))
    for note in (*table.notes, *arms.notes, *_direction_note(table.cells.columns, rule)):
        print(f"note: {printable(note)}", file=sys.stderr)
    if options.json:
        objects = {name: asdict(comparison) for name, comparison in comparisons.items()}
        print(json.dumps(objects if len(objects) > 1 else asdict(family[0]), indent=2, allow_nan=False))
    else:
        print(printable("\n\n".join(_describe(arms, name, c, rule) for name, c in comparisons.items())))
    for warning in _warnings(arms):
        print(f"warning: {printable(warning)}", file=sys.stderr if options.json else sys.stdout)
    return 0


def _direction_note(columns: Iterable[str], rule: Rule) -> list[str]:
    scores = [] if rule.higher_is_better else list(filter(_SCORE.search, columns))
    return [f"lower is taken as better; for {name!r} you may want --higher-is-better" for name in scores[:1]]


def _describe(arms: PairedArms, name: str, comparison: Comparison, rule: Rule) -> str:
    means = f"{figure(mean_of(arms.ideas[name]))} against {figure(mean_of(arms.baseline))}"
    lines = [
        f"{name} against {arms.baseline_name}: {comparison.verdict}",
        f"Mean {means}; {DIRECTIONS[rule.higher_is_better]}.",
        evidence(comparison),
        next_step(comparison),
    ]
    return "\n  ".join(filter(None, lines))


def _warnings(arms: PairedArms) -> list[str]:
    copies = [name for name, values in arms.ideas.items() if values == arms.baseline]
    warnings = [f"{name} and {arms.baseline_name} have the same values" for name in copies]
    return list(filter(None, [too_few_pairs(len(arms.baseline), len(arms.ideas)), *warnings]))


if __name__ == "__main__":
    sys.exit(main())
