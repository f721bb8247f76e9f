"""Pairs each idea's values with the baseline's, by task and seed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from stagebench.statistics.comparison import MOST_PAIRS
from stagebench.tables.located import Table
from stagebench_kernels.errors import InputError

from .column_roles import Layout
from .keys import pair_keys, pair_name, row_keys
from .sweeps import Sweep, fixed_rate, select

_PAIR = ["task", "seed"]


@dataclass(frozen=True)
class ArmRuns:
    """`runs` has each run's `task`, `seed`, `value`, `tied_mean` and `index` among the `rows`."""

    name: str
    rows: Table
    runs: pl.DataFrame
    sweeps: dict[str, Sweep]


@dataclass(frozen=True)
class Pairs:
    """On one task, in the order of the seeds. `tied_means` are the baseline's and the idea's, in a sweep."""

    seeds: list[str]
    baseline: list[float]
    idea: list[float]
    tied_means: tuple[list[float], list[float]]


@dataclass(frozen=True)
class Pairing:
    """A table without tasks has the one task "". In the `lost` pairs one of the runs is unfinished."""

    baseline: ArmRuns
    idea: ArmRuns
    tasks: dict[str, Pairs]
    lost: int


def paired(
    arms: Mapping[str, Table], unfinished: Table, layout: Layout, direction: Callable[[str], bool]
) -> list[Pairing]:
    """One for each idea. `direction` says of a task whether higher is better."""
    baseline, *ideas = (_runs(name, rows, layout, direction) for name, rows in arms.items())
    return [_pairing(baseline, idea, unfinished, layout) for idea in ideas]


def _runs(name: str, rows: Table, layout: Layout, direction: Callable[[str], bool]) -> ArmRuns:
    whose = f" for {name!r}" if layout.arm else ""
    if len(rows) > MOST_PAIRS and not layout.tune:
        raise InputError(f"{rows.source} has {len(rows):,} rows{whose}: the limit is {MOST_PAIRS:,} pairs")
    keys = row_keys(rows, layout, whose)
    keys, sweeps = select(name, rows, keys, layout, direction) if layout.tune else (keys, fixed_rate(rows))
    values = rows.only(keys["index"].to_numpy()).numbers(layout.value or name)[0]
    runs = keys.with_columns(value=values, tied_mean=keys["tied_mean"] if layout.tune else values)
    return ArmRuns(name, rows, runs, sweeps)


def _pairing(baseline: ArmRuns, idea: ArmRuns, unfinished: Table, layout: Layout) -> Pairing:
    lost = _lost_pairs(baseline, idea, unfinished, layout) + _lost_pairs(idea, baseline, unfinished, layout)
    both = baseline.runs.join(idea.runs, _PAIR, suffix="_idea")
    if both.is_empty():
        raise InputError(f"{baseline.name!r} and {idea.name!r} never both finished on the same seed")
    # Whole seeds by size, so that the order of the rows changes nothing.
    groups = both.sort("task", pl.col("seed").str.len_chars(), "seed").group_by("task", maintain_order=True)
    rows = groups.agg("seed", "value", "value_idea", "tied_mean", "tied_mean_idea").iter_rows()
    tasks = {task: Pairs(seeds, own, other, (a, b)) for task, seeds, own, other, a, b in rows}
    return Pairing(baseline, idea, tasks, lost)


def _lost_pairs(has: ArmRuns, lacks: ArmRuns, unfinished: Table, layout: Layout) -> int:
    """A run may lack its partner only where the table shows that one as unfinished."""
    alone = has.runs.join(lacks.runs, _PAIR, "anti", maintain_order="left")
    if alone.is_empty():
        return 0
    keyed = [(unfinished[name] != "").to_numpy() for name in (*layout.seeds, layout.task) if name]
    if layout.arm:
        keyed.append(unfinished[layout.arm].is_in([lacks.name, ""]).to_numpy())
    unexplained = alone
    if keyed and (partners := np.all(keyed, axis=0)).any():
        unexplained = alone.join(
            pair_keys(unfinished.only(partners), layout), _PAIR, "anti", maintain_order="left"
        )
    if len(unexplained):
        index, task, seed = unexplained["index", "task", "seed"].row(0)
        raise InputError(
            f"{has.rows.place(index)}: {pair_name(task, seed)} has a value for {has.name!r}, but the one for "
            f"{lacks.name!r} is missing"
        )
    return len(alone)
