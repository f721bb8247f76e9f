"""Which columns of a table of results hold the seed, the arm, the task and the value."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from stagebench.tables.cells import folded
from stagebench.tables.located import Table, frame_of, listed
from stagebench_kernels.errors import InputError

from . import names
from .names import column, is_metric, is_result, named
from .results import FILE

_FRACTION = r"^-?\d*[.,]\d*[1-9]\d*([eE].*)?$"
_NUMBERED = r"(?i)^((split|resample)[\W_]?)?[0-9]+$"
_A_FOLD = r"(?i)^fold[\W_]?[0-9]+"
_IN_NAMES = (
    ("seed", "seed", names.SEED),
    ("repeat", "rep(?:eat)?", names.REPEAT),
    ("fold", "fold", names.FOLD),
)


@dataclass(frozen=True)
class Layout:
    """A table is long if `arm` names the arm of each row. Otherwise each arm has a column.

    `baseline` and `ideas` are arms as the user named them, and all else are columns.
    """

    seeds: Sequence[str] = ()  # together, they tell the pairs apart
    arm: str | None = None
    task: str | None = None
    value: str | None = None
    tune: Sequence[str] = ()
    select_on: str | None = None
    filters: Sequence[str] = ()  # those that `--where` holds at given values
    baseline: str | None = None
    ideas: Sequence[str] = ()
    fold: str | None = None  # which part of the data a run was tested on

    @property
    def used(self) -> list[str]:
        roles = (*self.seeds, self.arm, self.task, self.value, *self.tune, self.select_on)
        return [name for name in roles if name is not None]

    def free(self, table: Table) -> list[str]:
        used = [*self.used, self.fold]
        return [name for name in table.columns if name not in used]


def find_layout(table: Table, given: Layout) -> Layout:
    """Completes what the user named."""
    layout = _as_spelled(table, given)
    arms = set(map(folded, [given.baseline or "", *given.ideas]))

    def labels(*patterns: str) -> list[str]:
        """An arm may be called `benchmark` or `fixed_seed`."""
        free = (name for name in layout.free(table) if folded(name) not in arms and named([name], patterns))
        return [name for name in free if not table[name].str.contains(_FRACTION).any()]

    if layout.task is None:
        tasks = [name for name in labels(*names.TASK) if _varies(table, name)]
        layout = replace(layout, task=_only(table, tasks, "--task-column"))
    unused = [name for name in table.columns if folded(name) not in arms and name != layout.arm]
    layout = replace(layout, fold=_fold_column(table, unused))
    if layout.fold and layout.fold in (layout.task, *layout.tune):
        raise InputError(f"{layout.fold!r} holds folds, which pair the runs: they are no tasks or settings")
    if not layout.seeds:
        seeds = _seed_columns(table, labels(*names.SEED, *names.RUN, *names.ROW), layout.fold)
        layout = replace(layout, seeds=seeds)
    layout = replace(layout, arm=layout.arm or _arm_column(table, layout))
    stands_for_seed = not given.seeds and not named(layout.seeds, names.SEED)
    if layout.arm and stands_for_seed and not _repeats(table, layout.seeds):
        layout = replace(layout, seeds=())  # a tracker's id of each run pairs nothing
    _refuse_curves(table, layout, arms, bool(given.seeds))
    if layout.arm is None:
        if layout.value or layout.tune:
            raise InputError(
                f"{'--value' if layout.value else '--tune'} is for a table with an arm column, and none is "
                f"found in {table.source}: name it with --arm-column; it has {listed(table.columns)}"
            )
        return layout
    if not layout.seeds and not layout.task:
        raise InputError(
            f"{table.source} has a row per run, so it needs a column named 'seed' to pair them, or "
            f"--seed-column; it has {listed(table.columns)}"
        )
    return replace(layout, value=layout.value or _value_column(table, layout))


def baseline_among(labels: Sequence[str] | pl.Series, patterns: Sequence[str] = names.BASELINE) -> str | None:
    """The one label that fits the first pattern that any fits."""
    labels = pl.Series(labels, dtype=pl.String)
    for pattern in patterns:
        if len(matches := labels.filter(labels.str.contains(f"(?i)^({pattern})$")).unique()):
            return matches[0] if len(matches) == 1 else None
    return None


def _as_spelled(table: Table, given: Layout) -> Layout:
    def one(name: str | None) -> str | None:
        return None if name is None else column(table, name)

    def several(given: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(column(table, name) for name in given))

    layout = Layout(
        several(given.seeds), one(given.arm), one(given.task), one(given.value), several(given.tune)
    )
    if twice := [name for name in layout.used if layout.used.count(name) > 1]:
        raise InputError(f"the column {twice[0]!r} is given two roles")
    select_on, filters = one(given.select_on), several(given.filters)
    return replace(layout, select_on=select_on, filters=filters, baseline=given.baseline, ideas=given.ideas)


def with_seeds_from_names(table: Table, finished: np.ndarray, given: Layout) -> Table:
    """A run or a file named `adam_seed3` is `adam`, on seed 3. So too with folds and their repeats."""
    columns = dict(table.columns)
    for name in table.columns:
        if not named([name], names.RUN_NAME) or folded(name) in map(folded, given.seeds):
            continue
        for role, word, usual in _IN_NAMES:
            pattern = rf"(?i)(?:^|[\W_]+){word}[\W_]?([0-9]+)"
            if not (numbers := columns[name].str.extract(pattern)).filter(finished).has_nulls():
                columns[name] = columns[name].str.replace(pattern, "").str.strip_chars("_-/ ,.")
                if not named(columns, usual):
                    columns[role] = numbers.fill_null("")
    return table.having(columns)


def _fold_column(table: Table, columns: list[str]) -> str | None:
    """By its name, or by cells such as `Fold01`."""
    found = [name for name in named(columns, names.FOLD) if not table[name].str.contains(_FRACTION).any()]
    found += [name for name in named(columns, names.RESAMPLE) if table[name].str.contains(_NUMBERED).all()]
    labelled = (name for name in columns if re.match(_A_FOLD, table[name][0]))
    found += [name for name in labelled if table[name].str.contains(_A_FOLD).all()]
    return next((name for name in found if _varies(table, name)), None)


def _seed_columns(table: Table, free: list[str], fold: str | None) -> list[str]:
    """The seed, or what stands for it. A fold belongs to its seed or its repeat."""
    seeds = named(free, names.SEED)
    seed = _only(table, [name for name in seeds if _varies(table, name)] or seeds[:1], "--seed-column")
    if fold:
        runs = named(free, names.RUN[1:]) or named(free, names.ROW)
        runs = [name for name in runs if _distinct(table, [name, fold]) > _distinct(table, [name])]
        return [*([seed] if seed else runs[:1]), *named(free, names.REPEAT)[:1], fold]
    return [seed] if seed else named(free, (*names.RUN, *names.ROW))[:1]


def _arm_column(table: Table, layout: Layout) -> str | None:
    given = (layout.baseline or "").encode(errors="replace").decode()
    wanted = [f"{pl.escape_regex(given)}|{pl.escape_regex(folded(given))}"] if given else names.BASELINE
    free, share = layout.free(table), table.number_share
    if baseline_among([name for name in free if given or is_result(name)], wanted):
        return None
    for name in free:
        if (share[name] < 1 or "arm" in folded(name)) and baseline_among(table[name], wanted):
            return name
    texts = [name for name in free if (share[name] == 0 or name == FILE) and _varies(table, name)]
    shared = [name for name in texts if _repeats(table, [name])]  # a run's own name is no arm
    if arms := named(free, names.ARM[:1]) or named(shared, names.ARM):
        return _only(table, arms, "--arm-column")
    key = [*layout.seeds, *filter(None, [layout.task])]
    if _repeats(table, key) and (len(shared) == 1 or FILE in shared):
        return shared[-1]
    return texts[0] if len(texts) == 1 and len(free) == 2 else None


def _value_column(table: Table, layout: Layout) -> str:
    def has_numbers(name: str) -> bool:
        """A metric that is empty, or was saved as `tensor(0.9)`, must not yield to the run's seconds."""
        return table.number_share[name] > 0 or (
            is_metric(name) and (table[name].str.contains(r"\d[.,]\d").any() or (table[name] == "").all())
        )

    free = layout.free(table)
    numeric = list(filter(has_numbers, free)) or free
    results = [name for name in numeric if is_result(name) and name not in layout.filters] or numeric
    if len(found := results if len(results) == 1 else named(results, names.VALUE)) != 1:
        choices = listed(results or table.columns)
        raise InputError(f"name the column of values with --value; {table.source} has {choices}")
    if len(free) > 1 and not is_metric(found[0]):
        table.notes.append(f"{found[0]!r} is taken as the value; --value names another")
    return found[0]


def _refuse_curves(table: Table, layout: Layout, arms: set[str], seeds_given: bool) -> None:
    steps = named(layout.seeds, names.STEP) if seeds_given else []
    if steps := [name for name in steps if not re.search("(?i)iter|episode", name)]:  # those may count runs
        raise InputError(
            f"{steps[0]!r} cannot pair runs: the points of one curve are no independent pairs. Give one "
            f"value for each seed, or if each row is a run of its own, rename that column to 'seed'"
        )
    if seeds_given or (layout.seeds and not named(layout.seeds, names.ROW)):
        return
    groups = [name for name in (layout.arm, layout.task, *layout.tune) if name]
    for step in named(layout.free(table), names.STEP):
        if folded(step) not in arms and _distinct(table, [*groups, step]) > _distinct(table, groups):
            raise InputError(
                f"{table.source} has a row for each {step!r}, and the points of one curve are no independent "
                f"pairs: give one value for each seed. If each row is a run of its own, number the runs in "
                f"a column 'seed'"
            )


def _only(table: Table, candidates: list[str], flag: str) -> str | None:
    """Trackers may log one thing under several names."""
    if any((table[name] != table[candidates[0]]).any() for name in candidates[1:]):
        raise InputError(f"{table.source} has {listed(candidates)}: choose with {flag}")
    return candidates[0] if candidates else None


def _varies(table: Table, name: str) -> bool:
    return bool((table[name] != table[name][0]).any())


def _distinct(table: Table, columns: Sequence[str]) -> int:
    return frame_of({name: table[name] for name in columns}).n_unique() if columns else 1


def _repeats(table: Table, columns: Sequence[str]) -> bool:
    return bool(columns) and _distinct(table, columns) < len(table)
