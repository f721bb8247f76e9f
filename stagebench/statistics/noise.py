"""The noise of a mean difference whose seeds share their test rows, for any metric.

The test split is cut into blocks, and each run is scored again without each block. Seeds that meet the same
rows share those rows' luck, so the variance of their mean is the seeds' own plus the covariance between two
seeds, which this jackknife estimates. It is the model of Obuchowski and Rockette for readers of shared cases.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .power import spread

_FEW_BLOCKS = 3  # with no more, Satterthwaite's degrees of freedom are too generous


@dataclass(frozen=True)
class Noise:
    """The mean's standard errors from the seeds and from the test rows, and Student's degrees of freedom."""

    seeds: float
    rows: float
    freedom: float

    @property
    def total(self) -> float:
        return math.hypot(self.seeds, self.rows)

    def p_value(self, mean: float) -> float:
        from scipy.special import stdtr  # only now, so that --help and bad input are answered at once

        if not self.total:
            return float(mean == 0)
        return 2 * float(stdtr(self.freedom, -abs(mean) / self.total))

    def half_width(self, alpha: float) -> float:
        from scipy.special import stdtrit

        return float(stdtrit(self.freedom, 1 - alpha / 2)) * self.total


def jackknifed(leave_outs: np.ndarray) -> np.ndarray:
    """From [seeds, blocks] values without each block to deviations whose squares sum to a seed's variance."""
    blocks = leave_outs.shape[1]
    return (leave_outs - leave_outs.mean(axis=1, keepdims=True)) * math.sqrt(1 - 1 / blocks)


def noise_of(diffs: Sequence[float], deviations: np.ndarray | None, blocks: float | None = None) -> Noise:
    """Takes two differences or more, and what `jackknifed` gives for all their seeds or for some.

    `blocks` is how many the deviations are worth, if not all of their columns.
    """
    seeds, seed_freedom = spread(diffs) / math.sqrt(len(diffs)), len(diffs) - 1
    unit = 0.0 if deviations is None or not deviations.size else float(np.abs(deviations).max())
    if deviations is None or not unit or not math.isfinite(seeds):
        return Noise(seeds, 0.0, seed_freedom)
    unit = max(unit, seeds)  # keeps the squares in range
    scored, block_freedom = len(deviations), (blocks or deviations.shape[1]) - 1
    common = deviations.mean(axis=0) / unit
    of_mean, others = float(common @ common), max(scored - 1, 1)
    # What differs from seed to seed on the same block is in the seeds' spread already.
    of_pairings = float(np.sum((deviations / unit - common) ** 2)) / others / scored
    of_seeds, of_rows = (seeds / unit) ** 2, max(of_mean - of_pairings, 0.0)
    freedom: float = seed_freedom
    if of_rows:
        unsure = of_seeds**2 / seed_freedom + (of_mean**2 + of_pairings**2 / others) / block_freedom
        freedom = max((of_seeds + of_rows) ** 2 / unsure, min(seed_freedom, block_freedom))
        freedom = min(freedom, block_freedom) if block_freedom < _FEW_BLOCKS else freedom
    return Noise(seeds, unit * math.sqrt(of_rows), freedom)
