"""Missing values in a user's file: refused with their count, dropped, or filled in from the training rows."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from stagebench.statistics.wording import counted
from stagebench_kernels.errors import InputError

_REMEDIES = ("error", "drop", "impute")
_MOST_NAMED = 10


def check_remedy(missing: str) -> None:
    if missing not in _REMEDIES:
        raise InputError(f"missing is one of {', '.join(map(repr, _REMEDIES))}, not {missing!r}")


def usable_rows(
    source: str,
    columns: dict[str, np.ndarray],
    needed: Sequence[str],
    missing: str,
    describe: Callable[[int, str], str],
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The columns without the rows that are dropped, and notes. Those in `needed` are never filled in.

    `describe` names one NaN.
    """
    gaps = {name: gap for name, column in columns.items() if (gap := _gaps(column)).any()}
    if not gaps:
        return columns, []
    if empty := [name for name, gap in gaps.items() if gap.all() and name not in needed]:
        name, first = empty[0], describe(0, empty[0])
        raise InputError(f"{first}. Every row lacks one there: leave it out with ignore=[{name!r}]")
    if missing == "error":
        name = min(gaps, key=lambda name: gaps[name].argmax())
        raise InputError(
            f"{describe(int(gaps[name].argmax()), name)}. Values are missing in {_counts(gaps)}. Pass "
            f'missing="drop" to leave those rows out, or missing="impute" to fill them in'
        )
    notes = []
    if fatal := {name: gap for name, gap in gaps.items() if missing == "drop" or name in needed}:
        if not (kept := ~np.any(list(fatal.values()), axis=0)).any():
            raise InputError(f"{source} has no row left: values are missing in {_counts(fatal)}")
        notes.append(f"{source}: left out for missing values: {_counts(fatal)}")
        columns = {name: column[kept] for name, column in columns.items()}
        gaps = {name: gap[kept] for name, gap in gaps.items() if gap[kept].any()}
    if gaps:
        notes.append(f"{source}: missing values are filled in from the training split in {_counts(gaps)}")
    return columns, notes


def impute(
    x: np.ndarray, names: Sequence[str], categories: Mapping[str, slice], training: np.ndarray
) -> dict[str, float | str]:
    """Replaces each NaN in place by the median or the commonest category of the training rows.

    `categories` has the one-hot columns of each. Returns what each feature was filled with.
    """
    flat = x.reshape(len(x), -1)
    names = names if len(names) == flat.shape[1] else [f"{names[0]}[{i}]" for i in range(flat.shape[1])]
    lacking, fills = np.isnan(flat).any(0), dict[str, float | str]()

    def seen(name: str, block: np.ndarray) -> np.ndarray:
        if np.isnan(block := block[training]).all():
            raise InputError(f"{name!r} has no value in the training split: leave it out with ignore=")
        return block

    for name, columns in categories.items():
        if lacking[columns.start]:
            block, lacking[columns] = flat[:, columns], False
            commonest = np.nansum(seen(name, block), axis=0).argmax()
            block[np.isnan(block[:, 0])] = np.arange(block.shape[1]) == commonest
            fills[name] = names[columns][int(commonest)].removeprefix(f"{name}=")
    for i in np.flatnonzero(lacking).tolist():
        fills[names[i]] = median = float(np.nanmedian(seen(names[i], flat[:, i])))
        flat[np.isnan(flat[:, i]), i] = median
    return fills


def _gaps(column: np.ndarray) -> np.ndarray:
    """Marks the rows that lack a value."""
    if column.dtype.kind != "f":
        return np.zeros(len(column), bool)
    gaps = np.isnan(column)
    return gaps if gaps.ndim == 1 else np.asarray(gaps.reshape(len(gaps), -1).any(1))


def _counts(gaps: Mapping[str, np.ndarray]) -> str:
    rows = np.any(list(gaps.values()), axis=0)
    most = sorted(((int(gap.sum()), name) for name, gap in gaps.items()), key=lambda pair: -pair[0])
    named = [f"{count:,} in {name[:60]!r}" for count, name in most[:_MOST_NAMED]]
    more = [f"and some in {counted(len(most) - _MOST_NAMED, 'more column')}"] * (len(most) > _MOST_NAMED)
    return f"{rows.sum():,} of {len(rows):,} rows ({', '.join(named + more)})"
