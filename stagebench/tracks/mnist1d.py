"""MNIST-1D (S. Greydanus and D. Kobak, "Scaling Down Deep Learning with MNIST-1D"), generated here."""

from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter1d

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
_CANVAS, _LENGTH = np.linspace(0, 1, 72), 40


def mnist1d_track(metric: str = "loss") -> Track:
    """Ten classes of signals that tell linear, dense, convolutional and recurrent models apart. x is [n, 40].

    The 4,000 training and 1,000 test signals are the published ones. The 1,000 for validation are drawn after
    them. `metric` is "loss" (cross-entropy) or "accuracy".
    """
    rng = np.random.RandomState(_SEED)
    x, y = _signals(_TRAINING + _HELD_OUT, rng)
    parts = [(x[:_TRAINING], y[:_TRAINING]), _signals(_HELD_OUT, rng), (x[_TRAINING:], y[_TRAINING:])]
    mean, std = parts[0][0].mean(), parts[0][0].std()
    scaled: Any = [((signals - mean) / std, labels) for signals, labels in parts]
    data = Splits(*scaled, classes=len(_OUTLINES))
    return supervised_track("mnist1d", data, "classification", metric)


def _signals(count: int, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    outlines = np.array(_OUTLINES)
    outlines = (outlines - outlines[:, :1]) / (6 * outlines.std(1, keepdims=True))
    labels = np.arange(count) * len(outlines) // count
    signals = np.array([_signal(outlines[label], rng) for label in labels])
    order = rng.permutation(count)
    return signals[order], labels[order]


def _signal(outline: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """The order of the draws is the authors', so that their seed gives their data."""
    padding, height, shift = 36 + int(25 * rng.rand()), 0.8 + 0.4 * rng.rand(), rng.randint(48)
    background, noise = gaussian_filter1d(0.25 * rng.randn(len(_CANVAS)), 2), 0.02 * rng.randn(len(_CANVAS))
    slope = 0.75 * (rng.rand() - 0.5)

    points = _CANVAS * (len(outline) + padding - 1)
    digit = height * np.interp(points, np.arange(len(outline)), outline)
    canvas = np.where(np.roll(points < len(outline), shift), np.roll(digit, shift), background)
    return np.interp(np.linspace(0, 1, _LENGTH), _CANVAS, canvas + noise - slope * (_CANVAS - 0.5))
