"""Tells the rows of one arm apart: by task, by seed, and in a sweep by config."""

import polars as pl

from stagebench.tables.cells import is_number, parse_numbers
from stagebench.tables.located import Table, listed
from stagebench_kernels.errors import InputError

from . import names
from .column_roles import Layout


def row_keys(table: Table, layout: Layout, whose: str) -> pl.DataFrame:
    """`task`, `seed` and `config` as text, and `index`. No two rows have the same three."""
    keys = pair_keys(table, layout).with_columns(
        config=_joined([settings(table, name) for name in layout.tune] or [_blank(table)], "\n")
    )
    if len(repeats := (~keys.select(pl.struct(pl.all()).is_first_distinct()).to_series()).arg_true()):
        task, seed, config = keys.row(again := repeats[0])
        first = ((keys["task"] == task) & (keys["seed"] == seed) & (keys["config"] == config)).arg_true()[0]
        earlier = table.place(first).removeprefix(f"{table.source}, ")
        raise InputError(
            f"{table.place(again)}: {pair_name(task, seed)} is repeated{whose}; it is also in {earlier}"
            f"{_way_out(table, layout, first, again)}"
        )
    return keys.with_row_index()


def pair_keys(table: Table, layout: Layout) -> pl.DataFrame:
    """`task` and `seed`, as text."""
    tasks = table.labels(layout.task) if layout.task else _blank(table)
    seeds = [_seed_keys(table, name) for name in layout.seeds]
    keys = pl.DataFrame({"task": tasks, "seed": _joined(seeds or [_blank(table)], "/")})
    if layout.arm is None and (not seeds or _has_repeated_folds(layout, keys)):
        return keys.with_columns(seed=pl.int_range(1, pl.len() + 1).cast(pl.String))
    return keys


def task_keys(table: Table, layout: Layout) -> pl.Series:
    return table[layout.task] if layout.task else _blank(table)


def pair_name(task: str, seed: str) -> str:
    return " of ".join(filter(None, [seed and f"seed {seed}", task and f"task {task!r}"]))


def on_task(task: str) -> str:
    return task and f"on {task}, "


def settings(table: Table, name: str) -> pl.Series:
    """1e-3 and 0.001 are one setting. An arm may lack another's, so a cell may be empty."""
    cells = table[name]
    numbers = parse_numbers(cells, table.decimal or ".").cast(pl.String)
    return numbers.str.strip_suffix(".0").fill_null(cells)


def _seed_keys(table: Table, name: str) -> pl.Series:
    """3, 03 and 3.0 are one seed. Digits are kept as they are, since a 64-bit seed does not fit a float."""
    cells = table.labels(name)
    numbers = parse_numbers(cells, table.decimal or ".")
    whole = numbers.set(numbers % 1 != 0, None).cast(pl.Int128, strict=False).cast(pl.String)
    keys = cells.str.extract("^0*([0-9]+)$").fill_null(whole).fill_null(cells)
    if 0 < len(texts := (~is_number(keys)).arg_true()) < len(keys) / 2:
        raise InputError(
            f"{table.where(texts[0], name)}: {keys[texts[0]]!r} is not a number like the other seeds"
        )
    return keys


def _has_repeated_folds(layout: Layout, keys: pl.DataFrame) -> bool:
    """Repeated cross-validation may count its folds anew in each round."""
    rounds = keys.group_by("task", "seed").len()
    are_whole = rounds.n_unique(["task", "len"]) == rounds.n_unique("task")
    return list(layout.seeds) == [layout.fold] and are_whole and len(rounds) < len(keys)


def _blank(table: Table) -> pl.Series:
    return pl.repeat("", len(table), eager=True)


def _joined(parts: list[pl.Series], separator: str) -> pl.Series:
    return pl.select(pl.concat_str(*map(pl.lit, parts), separator=separator)).to_series()


def _way_out(table: Table, layout: Layout, first: int, again: int) -> str:
    differing = [name for name in layout.free(table) if table[name][first] != table[name][again]]
    if steps := names.named(differing, names.STEP):
        return (
            f". They are points of one curve: keep one with --where, such as "
            f"'{steps[0]}={table[steps[0]][-1]}', or choose one with --tune and --select-on"
        )
    if what := names.named(differing, (*names.METRIC, *names.SPLIT)):
        return f". Keep one {what[0]!r} with --where, such as '{what[0]}={table[what[0]][again]}'"
    if not differing:
        return "" if layout.seeds else ". Name the column that pairs the runs with --seed-column"
    return (
        f". The rows differ in {listed(differing)}: keep one value with --where, choose one with --tune and "
        f"--select-on, or name {'--task-column' if layout.seeds and not layout.task else '--seed-column'}"
    )
