"""Finds the arms in a table of results, wide or long, and pairs their values by task and seed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from stagebench.statistics.comparison import MOST_PAIRS
from stagebench.tables.cells import folded, numbers_the_rows
from stagebench.tables.located import Table, choose, listed
from stagebench_kernels.errors import InputError

from .column_roles import Layout, baseline_among
from .keys import pair_name, row_keys
from .names import is_result
from .sweeps import Sweep, fixed_rate, select


@dataclass(frozen=True)
class ArmValues:
    """By task, which is "" in a table that has none. Every arm has the same order of tasks and seeds."""

    name: str
    values: dict[str, list[float]]
    sweeps: dict[str, Sweep]


@dataclass(frozen=True)
class PairedArms:
    baseline: ArmValues
    ideas: list[ArmValues]
    same_seeds: bool  # in every task


def paired_arms(table: Table, layout: Layout, higher_is_better: bool) -> PairedArms:
    found: list[ArmValues] = []
    for name, rows in (_long_arms if layout.arm else _wide_arms)(table, layout):
        whose = f" for {name!r}" if layout.arm else ""
        if len(rows) > MOST_PAIRS and not layout.tune:
            raise InputError(
                f"{table.source} has {len(rows):,} rows{whose}: the limit is {MOST_PAIRS:,} pairs"
            )
        keys = row_keys(rows, layout, whose)
        if layout.tune:
            keys, sweeps = select(name, rows, keys, layout, higher_is_better)
        else:
            sweeps = fixed_rate(rows)
        if not found:
            first = name, rows, keys
        _check_pairs(*first, name, keys)
        _check_pairs(name, rows, keys, first[0], first[2])
        values = rows.only(keys["index"].to_numpy()).numbers(layout.value or name)[0]
        # Whole seeds by size, so that the order of the rows changes nothing.
        pairs = keys.with_columns(value=values).sort("task", pl.col("seed").str.len_chars(), "seed")
        tasks = pairs.group_by("task", maintain_order=True).agg("value", "seed")
        found.append(ArmValues(name, dict(tasks.drop("seed").iter_rows()), sweeps))
    return PairedArms(found[0], found[1:], bool(layout.seeds) and tasks["seed"].n_unique() == 1)


def _wide_arms(table: Table, layout: Layout) -> Iterator[tuple[str, Table]]:
    """The baseline and then the ideas, each with its rows."""
    others = [name for name in layout.free(table) if name not in layout.filters]
    # An empty column counts as an arm, so that its missing values are named.
    arms = [name for name in others if table.number_share[name] or (table[name] == "").all()]
    arms = [name for name in arms if is_result(name) and not _counts_rows(table[name])]
    chosen = _chosen(table, layout, others, arms)
    if not layout.seeds and not layout.task:
        table.notes.append(f"{table.source} has no seed column, so each row is taken as a pair")
    for name in chosen:
        filled = (table[name] != "").to_numpy()
        if table.files is None or not filled.any():
            yield name, table
        else:  # each file may hold only some of the arms
            having = set(table.files[filled])
            yield name, table.only(np.array([file in having for file in table.files]))


def _long_arms(table: Table, layout: Layout) -> Iterator[tuple[str, Table]]:
    labels = table.labels(layout.arm or "")
    groups = labels.to_frame("arm").with_row_index().group_by("arm", maintain_order=True).all()
    arms = groups["arm"].to_list()
    for name in _chosen(table, layout, arms, arms):
        yield name, table.only(groups["index"][arms.index(name)].to_numpy())


def _counts_rows(cells: pl.Series) -> bool:
    whole = cells.cast(pl.Int64, strict=False)
    return len(whole) > 3 and whole[0] in (0, 1) and numbers_the_rows(whole.to_numpy())


def _check_pairs(has: str, rows: Table, keys: pl.DataFrame, lacks: str, others: pl.DataFrame) -> None:
    if len(alone := keys.join(others, ["task", "seed"], "anti", maintain_order="left")):
        index, task, seed, _ = alone.row(0)
        raise InputError(
            f"{rows.place(index)}: {pair_name(task, seed)} has a value for {has!r}, but the one for "
            f"{lacks!r} is missing"
        )


def _chosen(table: Table, layout: Layout, names: list[str], arms: list[str]) -> list[str]:
    """The baseline and the ideas. `arms` are the names that can be either."""
    source, baseline = table.source, layout.baseline
    chosen = list(dict.fromkeys(choose(idea, names, f"{source} has no arm") for idea in layout.ideas))
    rest = [name for name in arms if name not in chosen]
    if baseline is not None:
        baseline = choose(baseline, names, f"{source} has no arm")
    elif (baseline := baseline_among([name for name in names if name not in chosen])) is None:
        rest = [name for name in rest if folded(name) != "idea"]
        if len(rest) != 1 and not (len(rest) == 2 and len(arms) == 2):
            raise InputError(f"name the baseline in {source} with --baseline; it has {listed(names)}")
        baseline = rest[0]
        table.notes.append(f"{baseline!r} is taken as the baseline; --baseline names another")
    if baseline in chosen:
        raise InputError(f"{baseline!r} cannot be both the baseline and an idea")
    if not chosen:
        possible = {*arms, *(name for name in names if folded(name) == "idea")} - {baseline}
        if "idea" in map(folded, possible):
            possible = {name for name in possible if "idea" in folded(name)}
        chosen = [name for name in names if name in possible]
        if left_out := [name for name in names if name != baseline and name not in possible]:
            table.notes.append(f"left out: {listed(left_out)}; --idea names the arms to compare")
    if not chosen:
        raise InputError(f"{source} has no idea to compare with {baseline!r}; it has {listed(names)}")
    return [baseline, *chosen]
