"""Where the tuner looks for an arm's best config: in its grid, beyond its edges, and between its values."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stagebench.grids import COMMON_KEYS, Grid, Range, sampled
from stagebench.spec import Arm
from stagebench.training.interface import expand_grid

Config = Mapping[str, Any]

EDGE_FACTOR = 3
MOST_BEYOND = 7  # values past an edge, in rounds of one, two and four
_DECAY_KEYS = ("wd", "weight_decay")
# AdamW shrinks the weights by wd times the rate. Adam and SGD add wd times the weights to the gradient.
_DECAYS = {"adamw": (0.1, 1.0, 3.0), "adam": (1e-3, 1e-2, 1e-4), "sgd": (1e-3, 1e-2, 1e-4)}
_DECAYS_OF_EITHER_KIND = (1e-3, 0.1, 1.0)


class Tried(NamedTuple):
    """An arm's configs in the order of their trials. Those that are measured come first, and have a loss."""

    configs: Sequence[Config]
    losses: Sequence[float]  # on the seeds that all have
    best: Config


@dataclass(frozen=True)
class Space:
    """An arm's configs, where every combination in its grid is tried.

    `decays` gives the weight decays that spare trials may go to. It is called only if there are any.
    """

    grid: Grid
    decays: Callable[[], Sequence[float]] = tuple

    def opening(self) -> list[Config]:
        return list(expand_grid(self.grid))

    def beyond(self, tried: Sequence[Config], best: Config) -> list[Config]:
        """Where `best` lies on an edge, the configs past it."""
        found = self._past_the_rates(tried, best)
        # Weight decays that the user listed, for whichever arm, stay as they are.
        if (
            "wd" in best
            and "wd" not in self.grid
            and self.decays() in (*_DECAYS.values(), _DECAYS_OF_EITHER_KIND)
        ):
            decays, top = _values("wd", tried), max(self.decays())
            if best["wd"] == decays[-1] >= top:
                found += _past(best, "wd", EDGE_FACTOR, sum(decay > top for decay in decays))
        return found

    def _past_the_rates(self, tried: Sequence[Config], best: Config) -> list[Config]:
        """A single rate is a choice, not an edge."""
        rates, given = (
            _values("lr", tried),
            _values("lr", [{"lr": lr} for lr in sampled(self.grid).get("lr", ())]),
        )
        if len(given) < 2 or best["lr"] not in (min(rates + given), max(rates + given)):
            return []
        upward = best["lr"] >= given[-1]
        added = sum(rate > given[-1] if upward else rate < given[0] for rate in rates)
        return _past(best, "lr", EDGE_FACTOR if upward else 1 / EDGE_FACTOR, added)

    def allows(self, key: str, value: Any) -> bool:
        """Whether the arm may try a value that another arm has found."""
        if key not in self.grid:
            return key == "wd" and bool(self.decays())
        if key == "lr" and len(sampled(self.grid)["lr"]) > 1:
            return isinstance(value, int | float)
        values = self.grid[key]
        is_count = isinstance(values, Range) and values.is_whole
        return value in values and (isinstance(value, int) or not is_count)

    def borrowed(self, tried: Sequence[Config], best: Config, rival: Config) -> list[Config]:
        """`best` with the rival's weight decay, since the lack of one would pass for the arm's own fault."""
        is_new = "wd" in rival and all(config.get("wd") != rival["wd"] for config in tried)
        return [{**best, "wd": rival["wd"]}] if is_new and "wd" not in self.grid and self.decays() else []

    def spare(self, tried: Tried, with_decay: bool) -> Iterator[Config]:
        """The likeliest first: other weight decays at the best rate, then at rates ever further from it."""
        decays = self.decays() if with_decay and "wd" not in self.grid else ()
        rates, best = _values("lr", tried.configs), tried.best
        around = _around(best["lr"], rates) if len(rates) > 1 and best["lr"] in rates else ()
        for rate in itertools.chain([{}], ({"lr": rate} for rate in around)):
            yield from ({**best, **rate, "wd": decay} for decay in decays)
            yield {**best, **rate}


def spaces_of(
    given: Sequence[Arm], arms: Sequence[Arm], takes_decay: Callable[[Arm], bool]
) -> dict[str, Space]:
    """`arms` are complete and start with the baseline. `given` are its ideas as the user wrote them.

    Weight decay is no idea's own advantage: the baseline tries the values that an idea tunes, and all arms
    search a range that one has. The exception is an idea that is nothing but a grid with a weight decay,
    which the baseline must then do without.
    A baseline with one value keeps it, and then no arm's is tuned unasked.
    """
    baseline = arms[0]
    tuning = [idea for idea in given if idea.own_parts and len(_decays_in(idea.grid)) > 1]
    tuned = {value for idea in tuning for value in _decays_in(idea.grid)}
    ranges = [
        each
        for arm in (baseline, *tuning)
        for key in _DECAY_KEYS
        if isinstance(each := arm.grid.get(key), Range)
    ]
    is_the_idea = not tuned and any(_decays_in(idea.grid) and not idea.own_parts for idea in given)

    def space(arm: Arm) -> Space:
        if is_the_idea or _decays_in(arm.grid) or len(_decays_in(baseline.grid)) == 1:
            return Space(arm.grid)
        if ranges and takes_decay(arm):
            return Space({**arm.grid, "wd": ranges[0]})
        if arm is baseline and tuned and takes_decay(arm):
            return Space({**arm.grid, "wd": sorted(tuned)})
        ladder = _DECAYS.get(arm.optimizer if isinstance(arm.optimizer, str) else "", _DECAYS_OF_EITHER_KIND)
        values = sorted(tuned) or _decays_in(baseline.grid) or ladder
        return Space(arm.grid, lambda: values if takes_decay(arm) else ())

    return {arm.name: space(arm) for arm in arms}


def probing_configs(grid: Grid) -> list[dict[str, Any]]:
    """The fewest configs that hand the user's functions every value. lr, wd and clip stay at their first."""
    varied = {key: values[:1] if key in COMMON_KEYS else values for key, values in sampled(grid).items()}
    count = max(map(len, varied.values()), default=1)
    return [{key: values[i % len(values)] for key, values in varied.items()} for i in range(count)]


def _decays_in(grid: Grid) -> list[float]:
    return [
        value for key in _DECAY_KEYS for value in sampled(grid).get(key, ()) if isinstance(value, int | float)
    ]


def _values(key: str, configs: Sequence[Config]) -> list[float]:
    """Those that have a place on a log scale."""
    return sorted({c[key] for c in configs if isinstance(c.get(key), int | float) and c[key] > 0})


def _past(best: Config, key: str, factor: float, added: int) -> list[Config]:
    count = min(added + 1, MOST_BEYOND - added)
    return [{**best, key: rounded(best[key] * factor**power)} for power in range(1, count + 1)]


def _around(best: float, rates: Sequence[float]) -> Iterator[float]:
    """The two neighbours, and then without end the middle of the widest gap between them, on a log scale."""
    place = rates.index(best)
    near = rates[max(place - 1, 0) : place + 2]
    yield from (rate for rate in reversed(near) if rate != best)
    gaps = sorted((low / high, low, high) for low, high in itertools.pairwise(near))
    while True:
        _, low, high = heapq.heappop(gaps)
        middle = math.sqrt(low) * math.sqrt(high)
        yield (middle := rounded(middle) if low < rounded(middle) < high else middle)
        heapq.heappush(gaps, (low / middle, low, middle))
        heapq.heappush(gaps, (middle / high, middle, high))


def rounded(value: float) -> float:
    return float(f"{value:.3g}")
