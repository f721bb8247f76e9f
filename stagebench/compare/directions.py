"""Which metric each task's values are of, and whether higher is better for it."""

from collections.abc import Mapping

import polars as pl

from stagebench.statistics.verdicts import DIRECTIONS
from stagebench.tables.located import Table, listed
from stagebench_kernels.errors import InputError

from . import metrics, names
from .arms import names_may_hold_metric
from .column_roles import Layout
from .keys import on_task, task_keys


def find_directions(arms: Mapping[str, Table], layout: Layout, given: bool | None) -> dict[str, bool]:
    """By task. `given` is the user's word, which holds unless the tasks' metrics go opposite ways."""
    table = next(iter(arms.values()))
    by_task = _metric_names(arms, layout)
    known = {task: metrics.rises(name) for task, name in by_task.items()}
    if given is not None and not {True, False} <= set(known.values()):
        if other := [by_task[task] for task in known if known[task] not in (None, given)]:
            table.notes.append(f"{DIRECTIONS[given]}, as you asked, though {other[0]!r} suggests otherwise")
        return dict.fromkeys(known, given)
    if given is None and (unknown := [task for task in known if known[task] is None]):
        name = by_task[unknown[0]]
        cause = (
            f"the name {name!r} does not say" if name else f"{table.source} names no metric, so it is open"
        )
        raise InputError(
            f"{on_task(unknown[0])}{cause} which way is better: add --higher-is-better or --lower-is-better"
        )
    return {task: bool(given if rises is None else rises) for task, rises in known.items()}


def _metric_names(arms: Mapping[str, Table], layout: Layout) -> dict[str, str]:
    """The value column's name where it is a metric's. Else a column may name the metric, or the arms may."""
    name = layout.value or ""
    if names_may_hold_metric(layout) and _name_one_metric(list(arms)):
        name = next(iter(arms))
    tasks = pl.concat([task_keys(rows, layout) for rows in arms.values()])
    found = dict.fromkeys(tasks.unique(maintain_order=True), name)
    if layout.task and len(found) > 1 and all(metrics.splits(task) == {task.lower()} for task in found):
        raise InputError(
            f"{listed(found)} are splits, not tasks: keep one with --where '{layout.task}=SPLIT'"
        )
    if metrics.rises(name) is None and layout.task and not names.named([layout.task], names.TASK):
        found |= {task: task for task in found if metrics.rises(task) is not None}  # --task-column metric
    for column in _labelling_columns(arms, layout):
        labels = pl.DataFrame({"task": tasks, "label": _column(arms, column)})
        for task, own in (
            labels.group_by("task").agg(pl.col("label").unique().sort()).sort("task").iter_rows()
        ):
            if len(own) > 1:
                raise InputError(
                    f"{on_task(task)}the runs differ in {column!r}, which is {listed(own)}, and one metric "
                    f"is not tested against another: keep one with --where '{column}={own[-1]}'"
                )
            if metrics.rises(found[task]) is None and names.named([column], names.METRIC):
                found[task] = own[0]
    return found


def _name_one_metric(arms: list[str]) -> bool:
    return len({(metrics.quantity(arm), metrics.rises(arm)) for arm in arms}) == 1 and (
        metrics.rises(arms[0]) is not None
    )


def _labelling_columns(arms: Mapping[str, Table], layout: Layout) -> list[str]:
    """Those that say in each row what was measured, as `metric` and `split` do."""
    table, found = next(iter(arms.values())), []
    for name in layout.free(table):
        if not table.number_share[name] and names.named([name], (*names.METRIC, *names.SPLIT)):
            labels = _column(arms, name).unique()
            if names.named([name], names.METRIC[:1]) or all(map(metrics.quantity, labels)):
                found.append(name)
    return found


def _column(arms: Mapping[str, Table], name: str) -> pl.Series:
    return pl.concat([rows[name] for rows in arms.values()])
