"""The values that a study tunes: a list or a `Range` for each key."""

import json
import math
import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stagebench_kernels.errors import InputError

MOST_CONFIGS = 100_000  # of an arm
COMMON_KEYS = ("lr", "wd", "clip")  # that every arm takes
_EDGE = 0.05  # of a range


@dataclass(frozen=True)
class Range:
    """In a study's grid: any value from `low` to `high`, searched on a log scale or a linear one.

    Whole numbers from 1 up at both ends give whole numbers. A log range from 0.5 up to below 1, as a
    momentum's is, is searched by its distance from 1.
    """

    low: float
    high: float
    log: bool = True

    def __post_init__(self) -> None:
        for name in ("low", "high"):
            end = getattr(self, name)
            if not isinstance(end, numbers.Real) or isinstance(end, bool) or not math.isfinite(end):
                raise InputError(f"a Range's ends are finite numbers, not {end!r}")
            object.__setattr__(self, name, int(end) if isinstance(end, numbers.Integral) else float(end))
        if self.log not in (True, False):
            raise InputError(f"a Range takes low, high and log=True or False, not {self.log!r}")
        if not self.low < self.high:
            raise InputError(
                f"the range from {self.low:g} to {self.high:g} is empty: low must be below high, and a "
                f"single value goes in a list"
            )
        if self.log and self.low <= 0:
            raise InputError(
                f"a range on a log scale cannot reach {self.low:g}: start above 0, or pass log=False"
            )

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high

    def at(self, place: float, within: float = 1e-3) -> float:
        """The value at a place from 0 to 1, with the fewest digits that keep it `within` that far."""
        low, high = self._scaled(self.low), self._scaled(self.high)
        exact = self._unscaled(low * (1 - place) + high * place)
        if self.is_whole:
            return round(exact)
        if place in (0, 1):
            return float(self.high if place else self.low)
        rounded = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
        value = next((each for each in rounded if abs(self.place_of(each) - place) < within), exact)
        return float(min(max(value, self.low), self.high)) if 0 < place < 1 else value

    def place_of(self, value: float) -> float:
        """Below 0 or above 1 for a value outside."""
        low, high = self._scaled(self.low) / 2, self._scaled(self.high) / 2  # halved, so that none overflows
        return (self._scaled(value) / 2 - low) / (high - low)

    def edge_of(self, value: float) -> int:
        """-1 for a value near the lower end or below it, 1 for one near the upper end or above, else 0."""
        place = self.place_of(value)
        return (place > 1 - _EDGE) - (place < _EDGE)

    @property
    def is_whole(self) -> bool:
        return type(self.low) is type(self.high) is int and self.low >= 1

    @property
    def _is_near_one(self) -> bool:
        return self.log and self.low >= 0.5 and self.high < 1

    def _scaled(self, value: float) -> float:
        if self._is_near_one:
            return -math.log1p(-value) if value < 1 else math.inf
        return value if not self.log else math.log(value) if value > 0 else -math.inf

    def _unscaled(self, scaled: float) -> float:
        return -math.expm1(-scaled) if self._is_near_one else math.exp(scaled) if self.log else scaled


Grid = Mapping[str, Sequence[Any] | Range]


def ranges_in(grid: Grid) -> dict[str, Range]:
    return {key: values for key, values in grid.items() if isinstance(values, Range)}


def sampled(grid: Grid, places: Sequence[float] = (0.5, 0, 1)) -> dict[str, Sequence[Any]]:
    """With a few values in each range's place, by default its middle and its ends."""
    return {
        key: [values.at(place) for place in places] if isinstance(values, Range) else values
        for key, values in grid.items()
    }


def first_config(grid: Grid) -> dict[str, Any]:
    return {key: values[0] for key, values in sampled(grid).items()}


def as_listed(grid: Grid, key: str, value: Any) -> Any:
    """A value that has come back from JSON, which has no tuples, as the grid has it."""
    listed = given if isinstance(given := grid.get(key), tuple) else ()
    return next((each for each in listed if json.dumps(each) == json.dumps(value)), value)


def listed_configs(grid: Grid) -> int:
    """How many combinations the grid's lists have."""
    return math.prod(len(values) for values in grid.values() if not isinstance(values, Range))


def checked_grid(grid: Any, owner: str) -> Grid:
    if not isinstance(grid, Mapping):
        raise InputError(f'the grid of {owner} must be a dict of lists, such as {{"lr": [0.001, 0.01]}}')
    checked: dict[str, Sequence[Any] | Range] = {}
    for key, given in grid.items():
        if not isinstance(given, Range):
            checked[key] = _checked_values(given, key, owner)
        elif key in COMMON_KEYS:  # these are no counts
            checked[key] = replace(given, low=float(given.low), high=float(given.high))
        else:
            checked[key] = given
    return checked


def _checked_values(given: Any, key: str, owner: str) -> tuple[Any, ...]:
    values = given.tolist() if hasattr(given, "tolist") else given
    values = values if isinstance(values, list | tuple | range) else [values]
    if values[MOST_CONFIGS : MOST_CONFIGS + 1]:
        raise InputError(f"the grid of {owner} has over {MOST_CONFIGS:,} values for {key!r}")
    values = tuple(value.tolist() if hasattr(value, "tolist") else value for value in values)
    if not values:
        raise InputError(f"the grid of {owner} has no values for {key!r}")
    for value in values:
        if isinstance(value, Range):
            raise InputError(f"the grid of {owner} has a Range inside the list for {key!r}: give it alone")
        if not _fits_a_report(value):
            raise InputError(
                f"the grid of {owner} has {value!r} for {key!r}; a report can hold only finite numbers, "
                f"strings, booleans, None and tuples of these, so give a name and look the object up in "
                f"your function"
            )
    for value, count in Counter(map(_hashable, values)).items():
        if count > 1:
            raise InputError(f"the grid of {owner} has {value!r} twice for {key!r}")
    return values


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, tuple | list) else value


def _fits_a_report(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_fits_a_report, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str | None)
