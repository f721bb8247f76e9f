"""Maps data to the pixels of a chart, and chooses the ticks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

_LARGEST = 1e300  # beyond it the span of an axis could overflow


@dataclass(frozen=True)
class Axis:
    """`low` and `high` are in the axis' own scale: decades, if `log`."""

    low: float
    high: float
    start: float
    end: float
    log: bool

    def at(self, value: float) -> float:
        share = (_scaled(value, self.log) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, most: int = 6) -> list[tuple[float, str]]:
        """(pixel, label) at round values."""
        if self.log:
            decades = range(math.floor(self.low), math.ceil(self.high))
            stride = math.ceil(len(decades) / most)
            span = self.high - self.low
            factors = (1, 2, 5) if span < 1.7 else (1, 3) if span < 3 else (1,)
            values = [factor * 10.0**decade for decade in decades[::stride] for factor in factors]
            values = [value for value in values if self.low <= math.log10(value) <= self.high]
        else:
            rough = (self.high - self.low) / most
            unit = 10.0 ** math.floor(math.log10(rough))
            step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
            values = [k * step for k in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return [(self.at(value), tick_label(value)) for value in values]


def tick_label(value: float) -> str:
    return f"{value:.6g}".replace("e-0", "e-").replace("e+0", "e").replace("-", "−")


def axis_over(values: Iterable[float], start: float, end: float, log_from: float = math.inf) -> Axis:
    """Covers the values with a little room. Logarithmic if they are positive and span `log_from` times."""
    shown = list(values) or [0.0]
    log = min(shown) > 0 and log_from < math.inf and max(shown) >= log_from * min(shown)
    low, high = _scaled(min(shown), log), _scaled(max(shown), log)
    room = max(0.07 * (high - low), 1e-5 * abs(high))
    room = room if room > 1 / _LARGEST else 1.0
    low, high = low - room, high + room
    return Axis(max(low, -301), min(high, 301), start, end, log) if log else Axis(low, high, start, end, log)


def _scaled(value: float, log: bool) -> float:
    bounded = min(max(value, 1 / _LARGEST if log else -_LARGEST), _LARGEST)
    return math.log10(bounded) if log else bounded
