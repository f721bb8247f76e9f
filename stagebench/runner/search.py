"""Where the tuner looks when an arm has a range, or more configs than trials.

The first trials are Sobol points. The rest go where the results so far promise most.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagebench.grids import Grid, Range, listed_configs, ranges_in
from stagebench.runner.spaces import EDGE_FACTOR, MOST_BEYOND, Config, Space, Tried, rounded
from stagebench.statistics.surrogate import promising

DEFAULT_TRIALS = 24
_CANDIDATES = 8  # as a power of two: so many across the space, and as many around the best
_NEIGHBOURHOODS = (0.5, 0.25, 0.1, 0.04)  # widths, as shares of a range
_AROUND_A_START = 0.4
_BRIEF_OPENING = 8  # configs; a search that opens with more can afford to explore more later too
_OUTER = 0.25  # the share of a range of rates, at each end, from which a best one is followed outwards


def trials_for(grids: Sequence[Grid]) -> int:
    """Where the study names no number. Zero means that each grid is tried in full."""
    sizes = [listed_configs(grid) for grid in grids if not ranges_in(grid)]
    return max([DEFAULT_TRIALS, *sizes]) if len(sizes) < len(grids) else 0


def searched(space: Space, trials: int, first: int, start: Config | None) -> Space:
    """The space itself, if the trials cover it."""
    if ranges_in(space.grid) or 0 < trials < listed_configs(space.grid):
        return Search(space.grid, space.decays, first, start)
    return space


@dataclass(frozen=True)
class Search(Space):
    """A point has a place from 0 to 1 for each key that varies.

    first: how many configs it opens with.
    start: a config to open around, such as a narrower model's best.
    """

    first: int = DEFAULT_TRIALS
    start: Config | None = None

    def opening(self) -> list[Config]:
        points = _sobol(len(self._keys), max(_CANDIDATES, self.first.bit_length() + 2))
        if self.start is None:
            return list(itertools.islice(self._distinct(points), self.first))
        near = self._around(self._point(self.start), _AROUND_A_START, points, [self.start])
        others = (config for config in self._distinct(near, self.start) if config != self.start)
        return [self.start, *itertools.islice(others, self.first - 1)]

    def spare(self, tried: Tried, with_decay: bool) -> Iterator[Config]:
        points = _sobol(len(self._keys), _CANDIDATES, seed=len(tried.configs))
        best, parts = self._point(tried.best), np.array_split(points, len(_NEIGHBOURHOODS))
        near = [self._around(best, *each, tried.configs) for each in zip(_NEIGHBOURHOODS, parts, strict=True)]
        candidates = list(self._distinct(np.vstack([*near, points]), tried.best))
        measured = len(tried.losses)
        features = self._features([*tried.configs[:measured], *candidates])
        optimism = min(max(self.first / _BRIEF_OPENING, 1), 2)
        for pick in promising(features[:measured], np.array(tried.losses), features[measured:], optimism):
            yield candidates[pick]
        yield from super().spare(tried, with_decay)  # a range of a few whole numbers runs out

    def _past_the_rates(self, tried: Sequence[Config], best: Config) -> list[Config]:
        """One step at a time, since each is one of the arm's trials. The first stops at the range's end."""
        if not isinstance(rates := self.grid.get("lr"), Range):
            return super()._past_the_rates(tried, best)
        rate, others, reach = best["lr"], [config["lr"] for config in tried], EDGE_FACTOR**MOST_BEYOND
        place, is_inside = rates.place_of(rate), not rates.edge_of(rate)
        if rate == max(others) and place > 1 - _OUTER and rate < rates.high * reach:
            further = min(rounded(rate * EDGE_FACTOR), rates.high if is_inside else math.inf)
        elif rate == min(others) and place < _OUTER and rate > rates.low / reach:
            further = max(rounded(rate / EDGE_FACTOR), rates.low if is_inside else 0)
        else:
            return []
        return [{**best, "lr": further}]

    @property
    def _keys(self) -> list[str]:
        """In an order of their own, so that arms with the same values open with the same configs."""
        varied = [key for key, values in self.grid.items() if isinstance(values, Range) or len(values) > 1]
        return sorted(varied, key=lambda key: (key != "lr", key != "wd", key))

    def _around(self, centre: np.ndarray, width: float, points: np.ndarray, tried: Sequence[Config]) -> Any:
        """Within the ranges, or as far beyond them as was tried. Half of them keep the listed values."""
        known = np.array([np.zeros_like(centre), np.ones_like(centre), *map(self._point, tried)])
        near = (centre + width * (points - 0.5)).clip(known.min(0), known.max(0))
        lists = np.array([not isinstance(self.grid[key], Range) for key in self._keys], bool)
        near[:, lists] = np.where(np.arange(len(near))[:, None] % 2, points[:, lists], centre[lists])
        return near

    def _distinct(self, points: np.ndarray, like: Mapping[str, Any] | None = None) -> Iterator[Config]:
        """They keep what `like` has outside the grid: a weight decay that the tuner added."""
        seen, extra = set(), {key: value for key, value in (like or {}).items() if key not in self.grid}
        for point in points.tolist():
            places = dict(zip(self._keys, point, strict=True))
            config = {key: _value_at(values, places.get(key, 0)) for key, values in self.grid.items()}
            if (text := repr(config)) not in seen:
                seen.add(text)
                yield config | extra

    def _point(self, config: Config) -> np.ndarray:
        return np.array([_place_of(self.grid[key], config[key]) for key in self._keys])

    def _features(self, configs: Sequence[Config]) -> np.ndarray:
        """Values that have no order, such as names, each get a feature of their own."""
        columns = []
        for key, places in zip(self._keys, np.array(list(map(self._point, configs))).T, strict=True):
            is_ordered = isinstance(values := self.grid[key], Range) or _are_numbers(values)
            columns.append(places[:, None] if is_ordered else (places[:, None] == np.unique(places)) / 2)
        return np.hstack(columns)


def _value_at(values: Sequence[Any] | Range, place: float) -> Any:
    if isinstance(values, Range):
        return values.at(place)
    return _ordered(values)[min(int(place * len(values)), len(values) - 1)]


def _place_of(values: Sequence[Any] | Range, value: Any) -> float:
    if isinstance(values, Range):
        return values.place_of(value)
    if value not in values:  # a rate that the tuner added
        return float(
            np.interp(value, sorted(values), np.arange(len(values)) + 0.5, -0.5, len(values) + 0.5)
        ) / len(values)
    return (_ordered(values).index(value) + 0.5) / len(values)


def _ordered(values: Sequence[Any]) -> Sequence[Any]:
    return sorted(values) if _are_numbers(values) else values


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float) for value in values)


def _sobol(dimensions: int, power: int, seed: int = 0) -> np.ndarray:
    """Shifted rather than scrambled, so that the points are the same in every version of SciPy."""
    from scipy.stats import qmc  # it takes most of a second

    points = qmc.Sobol(dimensions, scramble=False).random_base2(power)
    return (points + np.random.RandomState(seed).rand(dimensions)) % 1
