"""Which points to try next, by a Gaussian process over the losses so far."""

import warnings
from collections.abc import Iterator

import numpy as np

_MOST_FITTED = 128  # points; the fit is cubic in them


def promising(
    points: np.ndarray, losses: np.ndarray, candidates: np.ndarray, optimism: float
) -> Iterator[int]:
    """The candidates by their lower confidence bound, each as if those before it had been tried.

    Points and candidates are [n, features], in units of about 1. A loss may be infinite. The bound lies
    `optimism` standard deviations below the mean.
    """
    if not len(points):
        yield from range(len(candidates))
        return
    near = np.argsort(np.linalg.norm(points - points[np.argmin(losses)], axis=1), kind="stable")[
        :_MOST_FITTED
    ]
    mean, covariance, noise = _posterior(points[near], _tamed(losses[near]), candidates)
    variance, explained = covariance.diagonal().copy(), np.zeros((0, len(mean)))
    for _ in candidates:
        yield (pick := int(np.argmin(mean - optimism * np.sqrt(variance.clip(min=0)))))
        shared = covariance[pick] - np.einsum("i,ij", explained[:, pick], explained)
        explained = np.vstack([explained, shared / np.sqrt(max(variance[pick], 0) + noise)])
        variance -= explained[-1] ** 2
        mean[pick] = np.inf


def _tamed(losses: np.ndarray) -> np.ndarray:
    """Standardised, and squeezed at the top, so that a run that blew up does not flatten the rest."""
    finite = losses[np.isfinite(losses)] / 2  # halved, so that no difference overflows
    if len(finite) < 2 or not np.ptp(finite):
        return np.isinf(losses).astype(float)
    above = finite - finite.min()
    unit = np.median(above) or above.max()
    tamed = np.full(len(losses), np.log1p(3))
    tamed[np.isfinite(losses)] = np.log1p(np.minimum(above, 20 * unit) / unit)
    tamed[np.isinf(losses)] = tamed.max()
    return (tamed - tamed.mean()) / tamed.std()


def _posterior(
    points: np.ndarray, values: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The mean and the covariance at the candidates, and the variance of a measurement."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels  # it takes a second
    from threadpoolctl import threadpool_limits

    shape = kernels.Matern(np.full(points.shape[1], 0.5), (0.2, 4), nu=2.5)
    kernel = kernels.ConstantKernel(1, (0.3, 30)) * shape + kernels.WhiteKernel(0.01, (1e-6, 0.3))
    # On one thread, the sums' order and so the choice do not depend on the cores.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        process = GaussianProcessRegressor(kernel).fit(points, values)
        mean, covariance = process.predict(candidates, return_cov=True)
    noise = process.kernel_.k2.noise_level
    return mean, covariance - noise * np.eye(len(mean)), noise
