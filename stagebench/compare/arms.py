"""Finds the baseline and the ideas in a table of results, wide or long."""

from collections.abc import Callable

import numpy as np
import polars as pl

from stagebench.tables.cells import folded, numbers_the_rows
from stagebench.tables.located import Table, choose, listed
from stagebench_kernels.errors import InputError

from . import metrics
from .column_roles import Layout, baseline_among
from .names import ARM, is_result, named


def find_arms(table: Table, unfinished: Table, layout: Layout) -> dict[str, Table]:
    """The baseline and then the ideas, each with its rows."""
    if layout.arm is None:
        return _wide_arms(table, layout)
    if len(unfinished):
        _check_finished(table, unfinished[layout.arm], layout)
    return _long_arms(table, layout)


def names_may_hold_metric(layout: Layout) -> bool:
    """As the columns `adam_loss` and `lion_loss` do, or such files. In a column `method`, `mse` is an arm."""
    return layout.arm is None or not (
        _has_arm_column(layout) or metrics.rises(layout.value or "") is not None
    )


def _has_arm_column(layout: Layout) -> bool:
    """pandas' `melt` calls its column `variable`, whatever it holds."""
    return bool(named([layout.arm or ""], ARM)) and not named([layout.arm or ""], ["variable|name"])


def _wide_arms(table: Table, layout: Layout) -> dict[str, Table]:
    others = [name for name in layout.free(table) if name not in layout.filters]
    # An empty column counts as an arm, so that its missing values are named.
    arms = [name for name in others if table.number_share[name] or (table[name] == "").all()]
    arms = [name for name in arms if is_result(name) and not _counts_rows(table[name])]
    # Beside two columns of measurements, whole numbers or one value are a count or a setting.
    measured = {name for name in arms if _is_measured(table[name])}
    arms = [name for name in arms if len(measured) < 2 or name in measured or "idea" in folded(name)]
    chosen = _chosen(table, layout, others, arms)
    if not layout.seeds and not layout.task:
        table.notes.append(f"{table.source} has no seed column, so each row is taken as a pair")
    return {name: _files_with(table, name) for name in chosen}


def _files_with(table: Table, arm: str) -> Table:
    """Each file may hold only some of the arms."""
    filled = (table[arm] != "").to_numpy()
    if table.files is None or not filled.any():
        return table
    having = set(table.files[filled])
    return table.only(np.array([file in having for file in table.files]))


def _long_arms(table: Table, layout: Layout) -> dict[str, Table]:
    labels = table.labels(layout.arm or "")
    groups = labels.to_frame("arm").with_row_index().group_by("arm", maintain_order=True).all()
    rows = {name: place for place, name in enumerate(groups["arm"])}
    chosen = _chosen(table, layout, list(rows), list(rows))
    return {name: table.only(groups["index"][rows[name]].to_numpy()) for name in chosen}


def _check_finished(table: Table, unfinished: pl.Series, layout: Layout) -> None:
    """An arm that has only unfinished runs may be left out, unless it is needed."""
    arms = table[layout.arm or ""].unique()
    if lacking := unfinished.filter(~unfinished.is_in([*arms, ""])).unique(maintain_order=True).to_list():
        asked = set(map(folded, [layout.baseline or baseline_among([*arms, *lacking]) or "", *layout.ideas]))
        if needed := [arm for arm in lacking if folded(arm) in asked or len(arms) < 2]:
            raise InputError(f"in {table.source}, no run of {listed(needed)} has finished")
        table.notes.append(f"left out, since none of their runs has finished: {listed(lacking)}")


def _is_measured(cells: pl.Series) -> bool:
    return not cells.str.contains(r"^\d+$").all() and (cells[0] == "" or bool((cells != cells[0]).any()))


def _counts_rows(cells: pl.Series) -> bool:
    whole = cells.cast(pl.Int64, strict=False)
    return len(whole) > 3 and whole[0] in (0, 1) and numbers_the_rows(whole.to_numpy())


def _chosen(table: Table, layout: Layout, names: list[str], arms: list[str]) -> list[str]:
    """The baseline and the ideas. `arms` are the names that can be either without the user's word."""
    source = table.source
    ideas = list(dict.fromkeys(choose(idea, names, f"{source} has no arm") for idea in layout.ideas))
    if layout.baseline is not None:
        baseline = choose(layout.baseline, names, f"{source} has no arm")
    else:
        baseline = baseline_among([name for name in names if name not in ideas]) or _assumed_baseline(
            table, layout, names, [name for name in arms if name not in ideas], ideas
        )
    if baseline in ideas:
        raise InputError(f"{baseline!r} cannot be both the baseline and an idea")
    if ideas:
        return [baseline, *ideas]
    # A column `idea` with no number in it is an arm too, so that its cells are named.
    possible = {*arms, *(name for name in names if folded(name) == "idea")} - {baseline}
    fits = _measures_as(baseline, layout, names)
    if not (ideas := [name for name in names if name in possible and fits(name)]):
        if possible:
            raise _other_metrics(source, [name for name in names if name in possible or name == baseline])
        raise InputError(f"{source} has no idea to compare with {baseline!r}; it has {listed(names)}")
    compared = {baseline, *ideas}
    if left_out := [name for name in names if name not in compared]:
        table.notes.append(f"left out, as no values of an arm: {listed(left_out)}; --idea names the arms")
    return [baseline, *ideas]


def _assumed_baseline(
    table: Table, layout: Layout, names: list[str], rest: list[str], ideas: list[str]
) -> str:
    """The first of two arms, or the only one that is no idea."""
    no_arms = _no_arms(layout, names)
    arms = [name for name in rest if name not in no_arms]
    others = [name for name in arms if folded(name) != "idea"]
    if len(rest) + len(ideas) > 1 and (not others or len(arms) + len(ideas) < 2):
        raise _other_metrics(table.source, [*rest, *ideas])
    if len(others) != 1 and not (len(arms) == 2 and not ideas):
        raise InputError(f"name the baseline in {table.source} with --baseline; it has {listed(names)}")
    if not all(map(_measures_as(others[0], layout, names), ideas)):
        raise _other_metrics(table.source, [others[0], *ideas])
    table.notes.append(f"{others[0]!r} is taken as the baseline; --baseline names another")
    return others[0]


def _no_arms(layout: Layout, names: list[str]) -> set[str]:
    if _has_arm_column(layout):
        return set()
    if names_may_hold_metric(layout):
        return metrics.only_quantities(names)
    return {name for name in metrics.only_quantities(names) if metrics.splits(name)}


def _measures_as(baseline: str, layout: Layout, names: list[str]) -> Callable[[str], bool]:
    """Tells by an arm's name whether its values can be of the baseline's metric, on the same split."""
    if _has_arm_column(layout):
        return lambda name: True
    if names_may_hold_metric(layout):
        if own := metrics.quantity(baseline):
            return lambda name: metrics.quantity(name) == own
    elif own := metrics.splits(baseline):
        return lambda name: metrics.splits(name) in (own, set())
    no_arms = _no_arms(layout, names)
    return lambda name: name not in no_arms


def _other_metrics(source: str, names: list[str]) -> InputError:
    return InputError(
        f"in {source}, {listed(names)} look like different metrics, and one metric is not tested against "
        f"another: give the same metric for a baseline and an idea. If they are arms, name them with "
        f"--baseline and --idea"
    )
