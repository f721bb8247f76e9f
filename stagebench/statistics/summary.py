"""Figures of one arm. A diverged run is None, and makes whatever depends on it None."""

import math
import statistics
from collections.abc import Iterable, Sequence

Values = Sequence[float | None]


def finite_or_none(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def complete(values: Iterable[float | None]) -> list[float] | None:
    """The values as floats, or None if any run diverged or there is none."""
    kept = [math.nan if value is None else float(value) for value in values]
    return kept if kept and all(map(math.isfinite, kept)) else None


def mean_of(values: Values) -> float | None:
    finite = complete(values)
    return None if finite is None else statistics.mean(finite)


def std_of(values: Values) -> float | None:
    """Divides by n, as the report format does."""
    finite = complete(values)
    return None if finite is None else statistics.pstdev(finite)


def as_losses(values: Values, higher_is_better: bool) -> list[float]:
    """Turned so that lower is better. A diverged run is infinite, so it ranks last."""
    sign = -1 if higher_is_better else 1
    return [math.inf if value is None else sign * value for value in map(finite_or_none, values)]


def best_index(means: Values, higher_is_better: bool) -> int:
    """The first of the best."""
    losses = as_losses(means, higher_is_better)
    return losses.index(min(losses))
