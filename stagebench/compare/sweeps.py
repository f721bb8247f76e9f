"""Chooses each arm's config from a sweep, by a column of validation values."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from stagebench.statistics import best_index, mean_of
from stagebench.statistics.wording import config_text, counted, figure
from stagebench.tables.cells import parse_numbers
from stagebench.tables.located import Table
from stagebench_kernels.errors import InputError

from . import names
from .column_roles import Layout
from .keys import on_task, settings

Config = dict[str, float | str]


@dataclass(frozen=True)
class Sweep:
    """The configs of one arm on one task."""

    configs: list[Config]
    best: Config


def select(
    arm: str, table: Table, keys: pl.DataFrame, layout: Layout, higher_is_better: bool
) -> tuple[pl.DataFrame, dict[str, Sweep]]:
    """The keys of the best config's rows, and the sweep of each task. A diverged config ranks last."""
    assert layout.select_on is not None
    by_name = names.rises(layout.select_on)
    if by_name not in (None, names.rises(layout.value or "")):  # an accuracy is often selected on a loss
        higher_is_better = bool(by_name)
    cells = table[layout.select_on].str.replace(r"(?i)^[+-]?inf(inity)?$", "")
    scores = table.having({layout.select_on: cells}).numbers(layout.select_on, gaps=True)[0]
    # Where the best config got further seeds, those that most configs have make the fair choice.
    shared = 2 * pl.len().over("task", "seed") > pl.col("config").n_unique().over("task")
    fair = keys.with_columns(score=scores, shared=shared).filter(
        pl.col("shared") | ~pl.col("shared").any().over("task", "config")
    )
    trials = fair.group_by("task", "config").agg("score", pl.col("index").first()).sort("task", "config")
    sweeps, chosen = {}, []
    for (task,), own in trials.partition_by("task", as_dict=True).items():
        means = list(map(mean_of, own["score"].to_list()))
        best = best_index(means, higher_is_better)
        if means[best] is None:
            gaps = keys.filter(np.isnan(scores))
            first = gaps.filter(gaps["task"] == task)["index"][0]
            raise InputError(
                f"{table.where(first, layout.select_on)}: every config of this arm lacks a value"
            )
        configs = _configs(table.only(own["index"].to_numpy()), list(layout.tune))
        sweeps[task] = Sweep(configs, configs[best])
        table.notes.append(
            f"{on_task(task)}{arm} is compared at {config_text(configs[best])}, which of "
            f"{counted(len(configs), 'config')} has the {'highest' if higher_is_better else 'lowest'} "
            f"mean {layout.select_on} on {counted(len(own['score'][best]), 'seed')} ({figure(means[best])})"
        )
        chosen.append(own[best, ["task", "config"]])
    return keys.join(pl.concat(chosen), ["task", "config"], "semi", maintain_order="left"), sweeps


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
