"""Compares per-seed results from anywhere with the paired permutation test."""

import argparse
import json
import math
import sys
from dataclasses import asdict
from functools import cache

from stagebench.command import Parser, command, print_note, printable
from stagebench.statistics import Rule
from stagebench.statistics.comparison import MOST_PAIRS
from stagebench.tables.located import Table
from stagebench.tables.reader import read_table
from stagebench_kernels.errors import InputError

from . import printout
from .arms import find_arms
from .column_roles import Layout, find_layout, with_seeds_from_names
from .directions import find_directions
from .folds import count_folds, folds_of
from .judging import Case, Judgement, judged
from .pairing import paired
from .results import Condition, joined
from .states import finished_runs

_MOST_LINES = 9 * MOST_PAIRS


def _parser() -> Parser:
    parser = Parser("stagebench compare", __doc__)
    add = parser.add_argument

    def repeatable(flag: str, text: str, metavar: str = "COLUMN") -> None:
        add(flag, metavar=metavar, action="append", default=[], help=f"{text}; may be repeated")

    add("files", metavar="FILE", nargs="+", help="CSV, TSV, JSON, JSON Lines, Parquet or Excel")
    add("--baseline", metavar="ARM", help="the arm to beat (default: the one named baseline)")
    repeatable("--idea", "an arm to test", "ARM")
    either = parser.add_mutually_exclusive_group().add_argument
    unless = "needed unless the metric's name tells"
    either("--higher-is-better", dest="rises", action="store_const", const=True, help=unless)
    either("--lower-is-better", dest="rises", action="store_const", const=False, help=unless)
    add("--margin", type=float, default=Rule.margin, help="the share of the baseline too small to matter")
    add("--value", metavar="COLUMN", help="the metric, where a table with an arm column has several")
    repeatable("--seed-column", "what pairs the runs")
    add(
        "--arm-column", metavar="COLUMN", help="what names each row's arm; of several files, it may be `file`"
    )
    add("--task-column", metavar="COLUMN", help="compare on each of its values, and across them")
    add("--folds", type=float, metavar="K", help="the pairs are folds, each tested on one row in K")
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
        raise InputError(f"--margin must be a positive share, such as 0.02, not {options.margin}")
    if bool(options.tune) != (options.select_on is not None):
        raise InputError("--tune names the swept columns and --select-on the validation metric: give both")
    if options.folds is not None and not 1 < options.folds < math.inf:
        raise InputError(f"--folds must be above 1, such as 5 where a fifth is held out, not {options.folds}")
    table, unfinished, layout = _results(options)
    judgements = _judged(table, unfinished, layout, options)
    for note in table.notes:
        print_note(note)
    if options.json:
        objects = {each.case.pairing.idea.name: asdict(each.result) for each in judgements}
        print(json.dumps(objects if len(objects) > 1 else objects.popitem()[1], indent=2, allow_nan=False))
        for each in judgements:
            print_note(f"{each.case.pairing.idea.name}: {' '.join(printout.scope(each.case))}")
    else:
        print(printable("\n\n".join(map(printout.described, judgements))))
    for warning in printout.warnings(judgements, layout):
        print(f"warning: {printable(warning)}", file=sys.stderr if options.json else sys.stdout)
    return 0


def _results(options: argparse.Namespace) -> tuple[Table, Table, Layout]:
    """The rows of the finished runs, those of the others, and their columns' roles."""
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
    table, finished = finished_runs(table, conditions, given)
    table = with_seeds_from_names(table, finished, given)
    results = table.only(finished)
    return results, table.only(~finished), find_layout(results, given)


def _judged(table: Table, unfinished: Table, layout: Layout, options: argparse.Namespace) -> list[Judgement]:
    arms = find_arms(table, unfinished, layout)
    # Only a sweep needs them before the pairs, whose faults are better named first.
    directions = cache(lambda: find_directions(arms, layout, options.rises))
    pairings = paired(arms, unfinished, layout, lambda task: directions()[task])
    rules = {task: Rule(rises, options.margin) for task, rises in directions().items()}
    counts = count_folds([table, unfinished], layout)
    return judged([Case(each, rules, folds_of(each, counts, layout, options.folds)) for each in pairings])


def _refuse_long_file(source: str, lines: int) -> None:
    if lines > _MOST_LINES:
        raise InputError(
            f"{source} has {lines:,} lines: the limit is {MOST_PAIRS:,} pairs, and {_MOST_LINES:,} lines "
            f"unless --where, --idea or --tune picks among them"
        )
