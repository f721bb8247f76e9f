"""MNIST-1D (S. Greydanus and D. Kobak, "Scaling Down Deep Learning with MNIST-1D"), generated here."""

from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter1d

from stagebench.training.recipe import check_count

from .memory_check import require_memory
from .supervised import supervised_track
from .track import Splits, Track

# The authors' outlines of the ten digits, which define the data set.
_OUTLINES = (
    (5, 6, 6.5, 6.75, 7, 7, 7, 7, 6.75, 6.5, 6, 5),
    (5, 3, 3, 3.4, 3.8, 4.2, 4.6, 5, 5.4, 5.8, 5, 5),
    (5, 6, 6.5, 6.5, 6, 5.25, 4.75, 4, 3.5, 3.5, 4, 5),
    (5, 6, 6.5, 6.5, 6, 5, 5, 6, 6.5, 6.5, 6, 5),
    (5, 4.4, 3.8, 3.2, 2.6, 2.6, 5, 5, 5, 5, 5, 5),
    (5, 3, 3, 3, 3, 5, 6, 6.5, 6.5, 6, 4.5, 5),
    (5, 4, 3.5, 3.25, 3, 3, 3, 3, 3.25, 3.5, 4, 5),
    (5, 7, 7, 6.6, 6.2, 5.8, 5.4, 5, 4.6, 4.2, 5, 5),
    (5, 4, 3.5, 3.5, 4, 5, 5, 4, 3.5, 3.5, 4, 5),
    (5, 4, 3.5, 3.5, 4, 5, 5, 5, 5, 4.7, 4.3, 5),
)
_SEED, _TRAINING, _HELD_OUT = 42, 4000, 1000
_BYTES_TO_DRAW = 6000  # a signal
_CANVAS, _LENGTH = np.linspace(0, 1, 72), 40


def mnist1d_track(metric: str = "loss", *, extra: int = 0) -> Track:
    """Ten classes of signals that tell linear, dense, convolutional and recurrent models apart. x is [n, 40].

    The 4,000 training and 1,000 test signals are the published ones. The 1,000 for validation are drawn after
    them, and then `extra` more for training. `metric` is "loss" (cross-entropy) or "accuracy".
    """
    check_count("extra", extra, least=0)
    require_memory(f"{extra:,} extra signals", _BYTES_TO_DRAW * extra, "take fewer")
    rng = np.random.RandomState(_SEED)
    x, y = _signals(_TRAINING + _HELD_OUT, rng)
    parts = [(x[:_TRAINING], y[:_TRAINING]), _signals(_HELD_OUT, rng), (x[_TRAINING:], y[_TRAINING:])]
    mean, std = parts[0][0].mean(), parts[0][0].std()
    if extra:
        more_x, more_y = _signals(extra, rng)
        parts[0] = np.concatenate([parts[0][0], more_x]), np.concatenate([parts[0][1], more_y])
    scaled: Any = [((signals - mean) / std, labels) for signals, labels in parts]
    data = Splits(*scaled, classes=len(_OUTLINES))
    return supervised_track("mnist1d", data, "classification", metric)


def _signals(count: int, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    outlines, size = np.array(_OUTLINES), len(_CANVAS)
    outlines = (outlines - outlines[:, :1]) / (6 * outlines.std(1, keepdims=True))
    labels, length = np.arange(count) * len(outlines) // count, outlines.shape[1]
    # The order of the draws is the authors', so that their seed gives their data.
    draws = [(rng.rand(2), rng.randint(48), rng.randn(2, size), rng.rand()) for _ in range(count)]
    shapes, shifts, noises, slopes = map(np.array, zip(*draws, strict=True))
    padding, height = 36 + (25 * shapes[:, :1]).astype(int), 0.8 + 0.4 * shapes[:, 1:]

    points = _CANVAS[(np.arange(size) - shifts[:, None]) % size] * (length + padding - 1)
    digits = np.zeros_like(points)
    for label, outline in enumerate(outlines):
        digits[labels == label] = np.interp(points[labels == label], np.arange(length), outline)
    canvas = np.where(points < length, height * digits, gaussian_filter1d(0.25 * noises[:, 0], 2))
    canvas += 0.02 * noises[:, 1] - 0.75 * (slopes[:, None] - 0.5) * (_CANVAS - 0.5)
    signals = canvas @ np.array([np.interp(np.linspace(0, 1, _LENGTH), _CANVAS, row) for row in np.eye(size)])
    order = rng.permutation(count)
    return signals[order], labels[order]
