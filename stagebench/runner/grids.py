"""The grids that the arms are tuned on, and how the strict protocol grows them."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from stagebench.spec import Grid
from stagebench.training.interface import check_rate

COMMON_KEYS = ("lr", "wd", "clip")  # that every arm takes
EDGE_FACTOR = 3
DOWN, UP = -1, 1


def probing_configs(grid: Grid) -> list[dict[str, Any]]:
    """The fewest configs that hand the user's functions every value. lr, wd and clip stay at their first."""
    varied = {key: values[:1] if key in COMMON_KEYS else values for key, values in grid.items()}
    count = max(map(len, varied.values()), default=1)
    return [{key: values[i % len(values)] for key, values in varied.items()} for i in range(count)]


def trial_count(grid: Grid) -> int:
    return math.prod(len(values) for values in grid.values())


def equalised(grids: Mapping[str, Grid]) -> dict[str, Grid]:
    """Adds lr values until all grids have the same number of trials, the lowest that all can reach."""
    step = math.lcm(*(_trials_per_rate(grid) for grid in grids.values() if _rates(grid)))
    trials = step * math.ceil(max(map(trial_count, grids.values())) / step)
    return {name: filled(grid, trials) for name, grid in grids.items()}


def filled(grid: Grid, trials: int) -> Grid:
    """Adds lr values, each in the middle of the widest gap on a log scale, until there are enough trials."""
    while (rates := _rates(grid)) and trial_count(grid) < trials:
        if len(rates) == 1:
            grid = extended(grid, [UP, DOWN] if trials > trial_count(grid) + _trials_per_rate(grid) else [UP])
            continue
        low, high = max(itertools.pairwise(rates), key=lambda pair: pair[1] / pair[0])
        middle = math.sqrt(low) * math.sqrt(high)
        grid = _with_rates(grid, [_rounded(middle) if low < _rounded(middle) < high else middle])
    return grid


def edge_of(grid: Grid, best: Mapping[str, Any]) -> int | None:
    """The direction in which a better lr may lie outside the grid. A single lr is a choice, not an edge."""
    rates = _rates(grid)
    return {rates[0]: DOWN, rates[-1]: UP}.get(best["lr"]) if len(rates) > 1 else None


def extended(grid: Grid, directions: Iterable[int]) -> Grid:
    rates = _rates(grid)
    if not rates:
        return grid
    beyond = {DOWN: rates[0] / EDGE_FACTOR, UP: rates[-1] * EDGE_FACTOR}
    return _with_rates(grid, [_rounded(beyond[direction]) for direction in directions])


def _rates(grid: Grid) -> list[float]:
    return sorted(rate for rate in grid.get("lr", ()) if check_rate("lr", rate) > 0)


def _trials_per_rate(grid: Grid) -> int:
    return trial_count(grid) // len(grid["lr"])


def _with_rates(grid: Grid, rates: list[float]) -> Grid:
    return {**grid, "lr": tuple(sorted([*grid["lr"], *rates]))}


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
