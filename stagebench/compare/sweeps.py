"""Chooses each arm's config from a sweep, by a column of validation values."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from stagebench.statistics import best_index, mean_of
from stagebench.statistics.wording import config_text, counted, figure
from stagebench.tables.cells import parse_numbers
from stagebench.tables.located import Table
from stagebench_kernels.errors import InputError

from . import metrics, names
from .column_roles import Layout
from .keys import on_task, settings

Config = dict[str, float | str]


@dataclass(frozen=True)
class Sweep:
    """The configs of one arm on one task."""

    configs: list[Config]
    best: Config
    tied: int = 1  # how many, with the best, the validation values cannot tell apart


def select(
    arm: str, table: Table, keys: pl.DataFrame, layout: Layout, direction: Callable[[str], bool]
) -> tuple[pl.DataFrame, dict[str, Sweep]]:
    """The keys of the best config's rows, and the sweep of each task. A diverged config ranks last.

    The keys gain `tied_mean`: the metric's mean on that seed, over the configs that tie with the best.
    """
    assert layout.select_on is not None and layout.value is not None
    cells = table[layout.select_on].str.replace(r"(?i)^[+-]?inf(inity)?$", "")
    scores = table.having({layout.select_on: cells}).numbers(layout.select_on, gaps=True)[0]
    keys = keys.with_columns(score=scores, value=parse_numbers(table[layout.value], table.decimal or "."))
    sweeps, chosen = {}, []
    for (task,), runs in keys.sort("task", maintain_order=True).partition_by("task", as_dict=True).items():
        higher_is_better = _selects_highest(runs, layout.select_on, layout.value, direction(task))
        trials = _trials(runs)
        means = [mean_of(own) if enough else None for own, enough in trials["score", "enough"].iter_rows()]
        best = best_index(means, higher_is_better)
        if means[best] is None:
            first = runs.sort(pl.col("score").is_not_nan(), maintain_order=True)["index"][0]
            raise InputError(
                f"{table.where(first, layout.select_on)}: every config of this arm lacks a value"
            )
        configs = _configs(table.only(trials["index"].to_numpy()), list(layout.tune))
        tied = _tied(trials.filter(pl.Series(means).is_not_null()), trials[best])
        sweeps[task] = Sweep(configs, configs[best], len(tied))
        seeds = counted(len(trials["score"][best]), "seed")
        table.notes.append(
            f"{on_task(task)}{arm} is compared at {config_text(configs[best])}, which of "
            f"{counted(len(configs), 'config')} has the {'highest' if higher_is_better else 'lowest'} "
            f"mean {layout.select_on} on {seeds} ({figure(means[best])})"
        )
        runs = runs.filter(pl.col("config").is_in(tied.implode()))
        runs = runs.with_columns(tied_mean=pl.col("value").mean().over("seed"))
        chosen.append(runs.filter(pl.col("config") == trials["config"][best]))
    return pl.concat(chosen).drop("score", "value"), sweeps


def _selects_highest(runs: pl.DataFrame, select_on: str, value: str, higher_is_better: bool) -> bool:
    """An accuracy is often selected on a loss. A name that says nothing must move with the metric."""
    by_name = metrics.rises(select_on)
    if by_name not in (None, metrics.rises(value)):
        return bool(by_name)
    if by_name is None and not metrics.is_generic(select_on, value):
        both = runs["score", "value"].fill_nan(None).drop_nulls()
        if len(both) > 2 and both.select(pl.corr("score", "value", method="spearman").fill_nan(0)).item() < 0:
            raise InputError(
                f"{select_on!r} falls where {value!r} rises, so its direction is unclear: end that column's "
                f"name in '↓' or '_loss' if lower is better, and in '↑' if higher is"
            )
    return higher_is_better


def _trials(runs: pl.DataFrame) -> pl.DataFrame:
    """A row for each config, with the seeds and scores by which it is ranked.

    Where the best config got further seeds, those that most configs have make the fair choice. A config that
    finished on under half of them is not ranked by its survivors.
    """
    runs = runs.with_columns(shared=2 * pl.len().over("seed") > pl.col("config").n_unique())
    shared = runs.filter("shared")["seed"].n_unique()
    fair = runs.filter(pl.col("shared") | ~pl.col("shared").any().over("config"))
    trials = fair.group_by("config").agg("seed", "score", pl.col("index").first()).sort("config")
    return trials.with_columns(enough=2 * pl.col("score").list.len() >= shared)


def _tied(trials: pl.DataFrame, best: pl.DataFrame) -> pl.Series:
    """The configs within two standard errors of the best. Its own noise caps that of an erratic one."""
    theirs, own = (each["config", "seed", "score"].explode("seed", "score") for each in (trials, best))
    gap, cap = pl.col("score") - pl.col("score_right"), 2**0.5 * pl.col("score_right").std()
    error = pl.min_horizontal(gap.std(), cap) / pl.len().sqrt()
    gaps = theirs.join(own, "seed").group_by("config").agg(tied=gap.mean().abs() <= 2 * error)
    return pl.concat([gaps.filter("tied")["config"], best["config"]]).unique()


def fixed_rate(table: Table) -> dict[str, Sweep]:
    """What an arm's rows say of its tuning, where there is no sweep: its one learning rate, if any."""
    rates = names.named(table.columns, names.RATE)[:1]
    configs = _configs(table.only(np.arange(1)), rates)
    if not configs or not configs[0] or settings(table, rates[0]).n_unique() > 1:
        return {}
    return {"": Sweep(configs, configs[0])}


def _configs(table: Table, columns: list[str]) -> list[Config]:
    """A config for each row, without the settings that it lacks."""
    keys = ["lr" if names.named([name], names.RATE) else names.leaf(name) for name in columns]
    keys = keys if len(set(keys)) == len(keys) else columns
    texts = [settings(table, name) for name in columns]
    values = [
        [t if n is None else n for t, n in zip(own, parse_numbers(own, "."), strict=True)] for own in texts
    ]
    return [{k: v for k, v in zip(keys, row, strict=True) if v != ""} for row in zip(*values, strict=True)]
