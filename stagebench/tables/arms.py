"""Finds the arms in a table of results, wide or long, and pairs their values by seed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import polars as pl

from stagebench.statistics.comparison import MOST_PAIRS
from stagebench_kernels.errors import InputError

from .cells import folded, is_number, parse_numbers
from .located import Table, choose, listed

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
    seed = _named(table.cells.columns, _SEED_NAMES)
    others = [name for name in table.cells.columns if name != seed]
    arm = _arm_column(table, others, baseline)
    if arm is None:
        if value is not None:
            raise InputError(f"--value is for a table with an arm column, and {table.source} has none")
        # An empty column counts as an arm, so that its missing values are named.
        arms = [name for name in others if table.number_share[name] or (table.cells[name] == "").all()]
        baseline, chosen, notes = _roles(table.source, others, arms, baseline, ideas)
        if seed is None:
            notes.append(f"{table.source} has no seed column, so each row is taken as a pair")
        values = _paired(seed, ((name, table, name) for name in (baseline, *chosen)))
    elif seed is None:
        raise InputError(f"{table.source} has a row per run, so it needs a column named 'seed' to pair them")
    else:
        value = _value_column(table, [name for name in others if name != arm], value)
        groups = table.labels(arm).to_frame("arm").with_row_index().group_by("arm", maintain_order=True).all()
        arms = groups["arm"].to_list()
        baseline, chosen, notes = _roles(table.source, arms, arms, baseline, ideas)
        rows = ((name, groups["index"][arms.index(name)].to_numpy()) for name in (baseline, *chosen))
        values = _paired(seed, ((name, table.only(own), value) for name, own in rows))
    return PairedArms(baseline, values.pop(baseline), values, notes)


def _paired(seed: str | None, arms: Iterable[tuple[str, Table, str]]) -> dict[str, list[float]]:
    """Each arm comes as its name, its rows and its column of values. The first is the baseline."""
    seeds, values = {}, {}
    for name, table, column in arms:
        keys = _seed_keys(table, seed, "" if column == name else f" for {name!r}")
        seeds[name] = pl.DataFrame({"seed": keys, "row": table.rows})
        baseline = next(iter(seeds))
        for has, lacks in ((baseline, name), (name, baseline)):
            if len(alone := seeds[has].join(seeds[lacks], "seed", "anti", maintain_order="left")):
                key, row = alone.row(0)
                raise InputError(
                    f"{table.source}, row {row}: seed {key} has a value for {has!r}, but the one for "
                    f"{lacks!r} is missing"
                )
        # Whole seeds by size, so that the order of the rows changes nothing.
        pairs = seeds[name].with_columns(value=table.numbers(column)[0])
        values[name] = pairs.sort(pl.col("seed").str.len_chars(), "seed")["value"].to_list()
    return values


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
        possible = {*arms, *(name for name in names if folded(name) == "idea")} - {baseline}
        if "idea" in map(folded, possible):
            possible = {name for name in possible if "idea" in folded(name)}
        chosen = [name for name in names if name in possible]
        if left_out := [name for name in names if name != baseline and name not in possible]:
            notes.append(f"left out: {listed(left_out)}; --idea names the arms to compare")
    if not chosen:
        raise InputError(f"{source} has no idea to compare with {baseline!r}; it has {listed(names)}")
    return baseline, chosen, notes


def _arm_column(table: Table, columns: list[str], baseline: str | None) -> str | None:
    given = (baseline or "").encode(errors="replace").decode()
    wanted = [f"{pl.escape_regex(given)}|{pl.escape_regex(folded(given))}"] if given else _BASELINE_NAMES
    if _named(columns, wanted):
        return None
    cells, share = table.cells, table.number_share
    for name in columns:
        if (share[name] < 1 or "arm" in folded(name)) and _named(cells[name], wanted):
            return name
    texts = [name for name in columns if share[name] == 0 and (cells[name] != cells[name][0]).any()]
    only_text = texts[0] if len(texts) == 1 and len(columns) == 2 else None
    return _named(columns, _ARM_NAMES[:1]) or _named(texts, _ARM_NAMES) or only_text


def _value_column(table: Table, columns: list[str], value: str | None) -> str:
    if value is not None:
        return choose(value, table.cells.columns, f"{table.source} has no column")
    numeric = [name for name in columns if table.number_share[name] > 0] or columns
    found = numeric[0] if len(numeric) == 1 else _named(numeric, _VALUE_NAMES)
    if found is None:
        raise InputError(
            f"name the column of values with --value; {table.source} has {listed(table.cells.columns)}"
        )
    return found


def _named(names: list[str] | pl.Series, patterns: Sequence[str]) -> str | None:
    """The one name that fits the first pattern that any fits."""
    names = pl.Series(names, dtype=pl.String)
    for pattern in patterns:
        if len(matches := names.filter(names.str.contains(f"(?i)^({pattern})$")).unique()):
            return matches[0] if len(matches) == 1 else None
    return None


def _seed_keys(table: Table, seed: str | None, whose: str) -> pl.Series:
    """3, 03 and 3.0 are one seed. Digits are kept as they are, since a 64-bit seed does not fit a float."""
    if len(table.rows) > MOST_PAIRS:
        raise InputError(
            f"{table.source} has {len(table.rows):,} rows{whose}: the limit is {MOST_PAIRS:,} pairs"
        )
    if seed is None:
        return pl.Series(table.rows).cast(pl.String)
    cells = table.labels(seed)
    numbers = parse_numbers(cells, table.decimal or ".")
    whole = numbers.set(numbers % 1 != 0, None).cast(pl.Int128, strict=False).cast(pl.String)
    keys = cells.str.extract("^0*([0-9]+)$").fill_null(whole).fill_null(cells)
    if len(repeats := keys.filter(~keys.is_first_distinct())):
        first, again = table.rows[(keys == repeats[0]).arg_true()[:2]]
        raise InputError(
            f"{table.source}, row {again}: seed {repeats[0]} is repeated{whose}; it is also in row {first}"
        )
    if 0 < len(texts := (~is_number(keys)).arg_true()) < len(keys) / 2:
        raise InputError(
            f"{table.where(texts[0], seed)}: {keys[texts[0]]!r} is not a number like the other seeds"
        )
    return keys
