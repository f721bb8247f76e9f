"""Compares per-seed results from anywhere with the paired permutation test."""

import argparse
import json
import math
import sys
from dataclasses import asdict

from stagebench.command import Parser, command, print_note, printable
from stagebench.statistics import Rule
from stagebench.statistics.comparison import MOST_PAIRS
from stagebench.tables.located import Table
from stagebench.tables.reader import read_table
from stagebench_kernels.errors import InputError

from . import judging
from .arms import paired_arms
from .column_roles import Layout, find_layout
from .results import Condition, filtered, joined

_MOST_LINES = 9 * MOST_PAIRS


def _parser() -> Parser:
    parser = Parser("stagebench compare", __doc__)
    add = parser.add_argument

    def repeatable(flag: str, text: str, metavar: str = "COLUMN") -> None:
        add(flag, metavar=metavar, action="append", default=[], help=f"{text}; may be repeated")

    add("files", metavar="FILE", nargs="+", help="CSV, TSV, JSON, JSON Lines, Parquet or Excel")
    add("--baseline", metavar="ARM", help="the arm to beat (default: the one named baseline)")
    repeatable("--idea", "an arm to test", "ARM")
    add("--higher-is-better", action="store_true", help="as for accuracy; the default suits a loss")
    add("--margin", type=float, default=Rule.margin, help="the share of the baseline too small to matter")
    add("--value", metavar="COLUMN", help="the metric, where a table with an arm column has several")
    repeatable("--seed-column", "what pairs the runs")
    add(
        "--arm-column", metavar="COLUMN", help="what names each row's arm; of several files, it may be `file`"
    )
    add("--task-column", metavar="COLUMN", help="compare on each of its values, and across them")
    repeatable("--where", "keep only these rows, or with != leave them out", "COLUMN=VALUE")
    repeatable("--tune", "a setting that was swept: each arm is compared at its best")
    add("--select-on", metavar="COLUMN", help="the validation metric by which --tune chooses")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, where a file leaves it open")
    add("--json", action="store_true", help="print the comparison object, or for several ideas one per name")
    return parser


@command
def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    if not 0 < options.margin < math.inf:
        raise InputError(f"--margin must be a positive share, such as 0.05, not {options.margin}")
    if bool(options.tune) != (options.select_on is not None):
        raise InputError("--tune names the swept columns and --select-on the validation metric: give both")
    table, layout = _results(options)
    rule = Rule(options.higher_is_better, options.margin)
    arms = paired_arms(table, layout, rule.higher_is_better)
    judgements, baseline = judging.judged(arms, rule, table.source), arms.baseline.name
    for note in (*table.notes, *judging.direction_notes(layout.value or baseline, rule)):
        print_note(note)
    if options.json:
        objects = {each.idea: asdict(each.result) for each in judgements}
        shown = objects if len(objects) > 1 else objects[judgements[0].idea]
        print(json.dumps(shown, indent=2, allow_nan=False))
    else:
        print(printable("\n\n".join(judging.described(each, baseline, rule) for each in judgements)))
    for warning in judging.warnings(arms, judgements, layout, rule):
        print(f"warning: {printable(warning)}", file=sys.stderr if options.json else sys.stdout)
    return 0


def _results(options: argparse.Namespace) -> tuple[Table, Layout]:
    conditions = list(map(Condition.parse, options.where))
    check = None if conditions or options.idea or options.tune else _refuse_long_file
    expected = [options.arm_column or options.baseline or "baseline"]
    table = joined([read_table(file, expected, options.decimal, check_lines=check) for file in options.files])
    given = Layout(
        options.seed_column,
        options.arm_column,
        options.task_column,
        options.value,
        options.tune,
        options.select_on,
        [condition.column for condition in conditions if condition.equal],
        options.baseline,
        options.idea,
    )
    return find_layout(filtered(table, conditions), given)


def _refuse_long_file(source: str, lines: int) -> None:
    if lines > _MOST_LINES:
        raise InputError(
            f"{source} has {lines:,} lines: the limit is {MOST_PAIRS:,} pairs, and {_MOST_LINES:,} lines "
            f"unless --where, --idea or --tune picks among them"
        )
