"""What the second half of training gained, which tells whether a budget is long enough."""

from collections.abc import Sequence

import numpy as np


def halves(steps: Sequence[float], losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each run's level by the middle of training, and after it. `losses` is [runs, two points or more].

    A level is the mean over a stretch of an eighth of the points, the one where the runs' mean is lowest.
    """
    width = max(1, len(steps) // 8)
    stretches = np.lib.stride_tricks.sliding_window_view(losses / width, width, axis=1).sum(axis=2)
    early = min(max(1, sum(step <= steps[-1] / 2 for step in steps[width - 1 :])), stretches.shape[1] - 1)
    before, after = (part[:, part.mean(axis=0).argmin()] for part in np.split(stretches, [early], axis=1))
    return before, after
