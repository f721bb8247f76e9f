"""The smallest effect that matters."""

from typing import Literal, NamedTuple

from .summary import Values, finite_or_none, mean_of

MARGIN = 0.02
REFERENCE_MARGIN = 0.05  # of the reference reports, and so of stage2
_CEILINGS = (1, 100)  # of a share and of a percentage


class Yardstick(NamedTuple):
    """What the margin is a share of, in the metric's unit."""

    size: float
    kind: Literal["mean", "error"]


def yardstick(baseline: Values, idea: Values, higher_is_better: bool) -> Yardstick:
    """The baseline's mean, or its error where the metric may be a share and the error is the smaller.

    Nothing tells a share from another score in the same range, and too small a margin does no harm.
    """
    mean = mean_of(baseline) or 0.0
    best = max((v for v in map(finite_or_none, [*baseline, *idea]) if v is not None), default=0.0)
    errors = [ceiling - mean for ceiling in _CEILINGS if higher_is_better and best <= ceiling]
    return Yardstick(errors[0], "error") if errors and errors[0] < abs(mean) else Yardstick(abs(mean), "mean")
