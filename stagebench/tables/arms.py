"""Finds the arms in a table of results, wide or long, and pairs their values by seed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from stagebench_kernels.errors import InputError

from .numbers import is_number, parse_number
from .table import Table, choose, folded, listed

_SEED_NAMES = (
    r"(random|rng|run)?[ _-]?seeds?[ _-]?(id|no|number)?",
    r"(run|trial|fold|rep|replicate)([ _-]?id)?|id|index",
)
_ARM_NAMES = (r"arms?", r"method|variant|condition|group|system|algorithm|variable", r"model|name|config")
_VALUE_NAMES = (r"values?", r"score|result|metric")
_BASELINE_NAMES = (r"baseline", r"base|control|reference", r"baseline[\W_].*|.*[\W_]baseline")


@dataclass(frozen=True)
class PairedArms:
    """Every arm's values are in the same order of seeds."""

    baseline_name: str
    baseline: list[float]
    ideas: dict[str, list[float]]
    notes: list[str]


def paired_arms(table: Table, baseline: str | None, ideas: Sequence[str], value: str | None) -> PairedArms:
    """A table is long if one of its columns names the arm of each row; otherwise each arm has a column."""
    seed = _named(list(table.columns), _SEED_NAMES)
    others = [name for name in table.columns if name != seed]
    arm = _arm_column(table, others, baseline)
    if arm is None:
        if value is not None:
            raise InputError(f"--value is for a table with an arm column, and {table.source} has none")
        return _from_wide(table, seed, others, baseline, ideas)
    if seed is None:
        raise InputError(f"{table.source} has a row per run, so it needs a column named 'seed' to pair them")
    others.remove(arm)
    return _from_long(table, seed, arm, _value_column(table, others, value), baseline, ideas)


def _from_wide(
    table: Table, seed: str | None, columns: list[str], baseline: str | None, ideas: Sequence[str]
) -> PairedArms:
    # An empty column counts as an arm, so that its missing values are named.
    numeric = [name for name in columns if table.number_share(name) > 0 or not any(table.columns[name])]
    baseline, chosen, notes = _roles(table.source, columns, numeric, baseline, ideas)
    order: Sequence[int] = range(len(table.rows))
    if seed is None:
        notes.append(f"{table.source} has no seed column, so each row is taken as a pair")
    else:
        rows = _rows_by_seed(table, seed, order, "")
        order = [rows[key] for key in _in_order(rows)]
    values = {name: table.numbers(name) for name in (baseline, *chosen)}
    paired = {name: [column[index] for index in order] for name, column in values.items()}
    return PairedArms(baseline, paired.pop(baseline), paired, notes)


def _from_long(
    table: Table, seed: str, arm: str, value: str, baseline: str | None, ideas: Sequence[str]
) -> PairedArms:
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(table.labels(arm)):
        indices.setdefault(name, []).append(index)
    baseline, chosen, notes = _roles(table.source, list(indices), list(indices), baseline, ideas)
    rows = {name: _rows_by_seed(table, seed, indices[name], f" for {name!r}") for name in (baseline, *chosen)}
    for name in chosen:
        for has, lacks in ((baseline, name), (name, baseline)):
            for key, index in rows[has].items():
                if key not in rows[lacks]:
                    raise InputError(
                        f"{table.source}, row {table.rows[index]}: seed {key} has a value for {has!r}, but "
                        f"the one for {lacks!r} is missing"
                    )
    order = _in_order(rows[baseline])
    paired = {name: table.only([own[key] for key in order]).numbers(value) for name, own in rows.items()}
    return PairedArms(baseline, paired.pop(baseline), paired, notes)


def _roles(
    source: str, names: list[str], arms: list[str], baseline: str | None, ideas: Sequence[str]
) -> tuple[str, list[str], list[str]]:
    """The baseline, the ideas, and notes on what was assumed. `arms` are the names that could be either."""
    notes = []
    chosen = list(dict.fromkeys(choose(idea, names, f"{source} has no arm") for idea in ideas))
    rest = [name for name in arms if name not in chosen]
    if baseline is not None:
        baseline = choose(baseline, names, f"{source} has no arm")
    elif (baseline := _named([name for name in names if name not in chosen], _BASELINE_NAMES)) is None:
        rest = [name for name in rest if folded(name) != "idea"]
        if len(rest) != 1 and not (len(rest) == 2 and len(arms) == 2):
            raise InputError(f"name the baseline in {source} with --baseline; it has {listed(names)}")
        baseline = rest[0]
        notes.append(f"{baseline!r} is taken as the baseline; --baseline names another")
    if baseline in chosen:
        raise InputError(f"{baseline!r} cannot be both the baseline and an idea")
    if not chosen:
        chosen = [name for name in names if name != baseline and (name in arms or folded(name) == "idea")]
        if "idea" in map(folded, chosen) and names is not arms:
            chosen = [name for name in chosen if "idea" in folded(name)]
        if left_out := [name for name in names if name != baseline and name not in chosen]:
            notes.append(f"left out: {listed(left_out)}; --idea names the arms to compare")
    if not chosen:
        raise InputError(f"{source} has no idea to compare with {baseline!r}; it has {listed(names)}")
    return baseline, chosen, notes


def _arm_column(table: Table, columns: list[str], baseline: str | None) -> str | None:
    wanted = (re.escape(folded(baseline)),) if baseline else _BASELINE_NAMES
    if _named(columns, wanted):
        return None
    for name in columns:
        if _named(list(set(table.columns[name])), wanted) and (
            table.number_share(name) < 1 or "arm" in folded(name)
        ):
            return name
    varying = [name for name in columns if len(set(table.columns[name])) > 1]
    texts = [name for name in varying if table.number_share(name) == 0]
    only_text = texts[0] if len(texts) == 1 and len(columns) == 2 else None
    return _named(columns, _ARM_NAMES[:1]) or _named(texts, _ARM_NAMES) or only_text


def _value_column(table: Table, columns: list[str], value: str | None) -> str:
    if value is not None:
        return table.column(value)
    numeric = [name for name in columns if table.number_share(name) > 0] or columns
    found = numeric[0] if len(numeric) == 1 else _named(numeric, _VALUE_NAMES)
    if found is None:
        raise InputError(
            f"name the column of values with --value; {table.source} has {listed(list(table.columns))}"
        )
    return found


def _named(names: list[str], patterns: Sequence[str]) -> str | None:
    """The one name that fits the first pattern that any fits."""
    for pattern in patterns:
        if matches := [name for name in names if re.fullmatch(pattern, folded(name))]:
            return matches[0] if len(matches) == 1 else None
    return None


def _rows_by_seed(table: Table, seed: str, indices: Sequence[int], whose: str) -> dict[str, int]:
    cells = table.labels(seed)
    rows: dict[str, int] = {}
    for index in indices:
        key = _seed_key(cells[index], table.decimal or ".")
        if key in rows:
            raise InputError(
                f"{table.source}, row {table.rows[index]}: seed {key} is repeated{whose}; it is also in row "
                f"{table.rows[rows[key]]}"
            )
        rows[key] = index
    if len(texts := [key for key in rows if not is_number(key)]) < len(rows) / 2 and texts:
        raise InputError(
            f"{table.where(rows[texts[0]], seed)}: {texts[0]!r} is not a number like the other seeds"
        )
    return rows


def _seed_key(cell: str, decimal: str) -> str:
    """3, 03 and 3.0 are one seed. Digits are kept as they are, since a 64-bit seed does not fit a float."""
    if cell.isascii() and cell.isdigit():
        return cell.lstrip("0") or "0"
    number = parse_number(cell, decimal)
    return str(int(number)) if number is not None and number.is_integer() else cell


def _in_order(rows: dict[str, int]) -> list[str]:
    """Whole numbers by size, so that the order of the rows changes nothing."""
    return sorted(rows, key=lambda key: (len(key), key))
