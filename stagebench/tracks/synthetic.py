"""The four generated tracks of the built-in studies. A seed draws both the problem and its rows.

Rows are independent draws, so nothing leaks between the splits. Scaling is fitted on the training rows.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagebench.tracks.supervised import supervised_track
from stagebench.tracks.track import Splits, Track
from stagebench_kernels.errors import InputError

__all__ = [
    "correlated_multitask_regression",
    "dynamics",
    "sequence",
    "uncertainty_missingness_classification",
]

PERIODS = np.array([5.0, 11.0, 23.0])
TASKS = 6
UNLABELLED = -100  # cross_entropy's ignore_index


def _signal(
    seed: int,
    n_train: int = 1200,
    n_validation: int = 400,
    n_test: int = 400,
    window: int = 32,
    noise: float = 0.3,
) -> Splits:
    """x [n, window, 1] and its next value y [n, 1]: three sine waves that vary by row, plus noise."""
    _at_least(1, window=window)
    rng, rows = _start(seed, n_train, n_validation, n_test)
    shape = (rows, 1, len(PERIODS))
    periods = PERIODS * rng.uniform(0.9, 1.1, shape)
    angles = 2 * np.pi * (np.arange(window + 1)[:, None] / periods + rng.random(shape))
    series = (rng.uniform(0.5, 1.5, shape) * np.sin(angles)).sum(-1, keepdims=True)
    series = _standardised(series + noise * rng.normal(size=series.shape), n_train)
    return _split((series[:, :-1], series[:, -1]), n_train, n_validation)


def _tasks(
    seed: int,
    n_train: int = 1200,
    n_validation: int = 400,
    n_test: int = 400,
    groups: int = 3,
    noise: float = 0.5,
) -> Splits:
    """x [n, 16] and y [n, 6]. A task sums its group's tanh network, a weaker one of its own, and noise."""
    if not 1 <= groups <= TASKS:
        raise InputError(f"groups must be from 1 to {TASKS}, not {groups}")
    rng, rows = _start(seed, n_train, n_validation, n_test)
    x = rng.normal(size=(rows, 16))

    def networks(count: int) -> np.ndarray:
        hidden = np.tanh(x @ rng.normal(scale=0.5, size=(count, 16, 4)))
        return _standardised((hidden @ rng.normal(size=(count, 4, 1)))[..., 0].T, n_train)

    group_of = rng.permutation(np.arange(TASKS) % groups)
    y = networks(groups)[:, group_of] + 0.3 * networks(TASKS) + noise * rng.normal(size=(rows, TASKS))
    return _split((x, _standardised(y, n_train)), n_train, n_validation, info={"groups": group_of.tolist()})


def _pendulum(
    seed: int, n_train: int = 1200, n_validation: int = 400, n_test: int = 400, window: int = 16
) -> Splits:
    """x [n, window, 3] of angle, velocity and drive, and y [n, 2], the next angle and velocity.

    angle'' = -sin(angle) - 0.3 angle' + drive, sampled every 0.25; the drive is too weak to swing it over.
    """
    _at_least(1, window=window)
    rng, rows = _start(seed, n_train, n_validation, n_test)
    angle, velocity = rng.uniform(-1.5, 1.5, rows), rng.uniform(-1, 1, rows)
    strength, frequency, phase = (
        rng.uniform(*limits, rows) for limits in [(0, 0.4), (0.5, 1.5), (0, 2 * np.pi)]
    )
    substeps, dt = 5, 0.05
    states = []
    for step in range(substeps * window + 1):
        drive = strength * np.cos(frequency * step * dt + phase)
        if step % substeps == 0:
            states.append(np.stack([angle, velocity, drive], axis=-1))
        velocity = velocity + dt * (drive - np.sin(angle) - 0.3 * velocity)
        angle = angle + dt * velocity
    series = np.stack(states, axis=1)
    x, y = _standardised(series[:, :-1], n_train), _standardised(series[:, -1, :2], n_train)
    return _split((x, y), n_train, n_validation)


def _partly_labelled(
    seed: int,
    n_train: int = 1200,
    n_validation: int = 400,
    n_test: int = 400,
    intercept: float = -1.0,
    slope: float = 2.0,
) -> Splits:
    """x [n, 8] from three overlapping Gaussians, the class, and a flag `missing` of 0 or 1.

    The flag is 1 with probability sigmoid(intercept + slope · H), H being the true posterior's entropy.
    Flagged training rows lose their class; held-out rows keep both.
    """
    rng, rows = _start(seed, n_train, n_validation, n_test)
    classes = 3
    centres = 2.0 * np.linalg.qr(rng.normal(size=(8, classes)))[0].T
    labels = rng.integers(classes, size=rows)
    x = centres[labels] + rng.normal(size=(rows, 8))
    log_posterior = torch.from_numpy(x @ centres.T).log_softmax(-1)  # the centres have equal norms
    entropy = -(log_posterior.exp() * log_posterior).sum(-1)
    missing = rng.random(rows) < torch.sigmoid(intercept + slope * entropy).numpy()
    labels[:n_train][missing[:n_train]] = UNLABELLED
    return _split((x, labels, missing.astype(float)), n_train, n_validation, classes=classes)


def _at_least(least: int, **settings: int) -> None:
    for name, value in settings.items():
        if value < least:
            raise InputError(f"{name} must be at least {least}, not {value}")


def _start(seed: int, n_train: int, n_validation: int, n_test: int) -> tuple[np.random.Generator, int]:
    _at_least(2, n_train=n_train, n_validation=n_validation, n_test=n_test)
    return np.random.default_rng(seed), n_train + n_validation + n_test


def _standardised(values: np.ndarray, n_train: int) -> np.ndarray:
    fitted = values[:n_train].reshape(-1, values.shape[-1])
    return (values - fitted.mean(0)) / fitted.std(0)


def _split(columns: tuple[np.ndarray, ...], n_train: int, n_validation: int, **known: Any) -> Splits:
    parts: Any = zip(
        *(np.split(column, [n_train, n_train + n_validation]) for column in columns), strict=True
    )
    return Splits(*parts, **known)


def _labelled_nll(model: nn.Module, x: Tensor, y: Tensor, missing: Tensor) -> Tensor:
    # A mean over the labelled rows would be NaN for a batch without any.
    return F.cross_entropy(model(x), y, reduction="sum") / (1 - missing).sum().clamp(min=1)


def _nll(model: nn.Module, x: Tensor, y: Tensor, missing: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def _nll_of_the_class_shares(data: Splits) -> float:
    labels = data.train[1]
    counts = 1 + labels[labels != UNLABELLED].bincount(minlength=data.outputs)
    return float(-(counts / counts.sum()).log()[data.test[1]].mean())


sequence = supervised_track("sequence", _signal, "regression", "loss")
correlated_multitask_regression = supervised_track(
    "correlated_multitask_regression", _tasks, "regression", "loss"
)
dynamics = supervised_track("dynamics", _pendulum, "regression", "loss")
uncertainty_missingness_classification = Track(
    "uncertainty_missingness_classification",
    _partly_labelled,
    _labelled_nll,
    metric=_nll,
    metric_name="NLL",
    constant=_nll_of_the_class_shares,
)
