"""The workloads' data. NumPy has frozen `RandomState`'s streams, so it is the same in every version."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from stagebench.tracks.own import track_from_arrays
from stagebench.tracks.real import digits_track
from stagebench.tracks.track import Splits, Track


def friedman_table(rows: int = 65_536, held_out: int = 2048, noise: float = 0.1) -> Track:
    """The first problem of J. Friedman, "Multivariate Adaptive Regression Splines", 1991.

    Five of the ten inputs do not matter.
    """
    rng = np.random.RandomState(0)
    x = rng.rand(rows + 2 * held_out, 10)
    a, b, c, d, e = x.T[:5]
    y = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + noise * rng.randn(len(x))
    return _track("friedman", x, y, "regression", held_out)


def distorted_digits(copies: int = 24, held_out_copies: int = 6, noise: float = 0.2) -> Track:
    """Each copy of a digit is turned, stretched, shifted and noisy in a way of its own."""
    clean, rng = digits_track(images=True), np.random.RandomState(0)
    assert isinstance(clean.data, Splits)

    def distorted(split: tuple[torch.Tensor, ...], count: int) -> tuple[torch.Tensor, ...]:
        x, y = split[0].repeat(count, 1, 1, 1).double(), split[1].repeat(count)
        maps = torch.from_numpy(np.eye(2, 3) + rng.uniform(-0.3, 0.3, (len(x), 2, 3)))
        x = F.grid_sample(x, F.affine_grid(maps, list(x.shape), align_corners=False), align_corners=False)
        return (x + noise * torch.from_numpy(rng.randn(*x.shape))).float(), y

    data = replace(
        clean.data,
        train=distorted(clean.data.train, copies),
        validation=distorted(clean.data.validation, held_out_copies),
        test=distorted(clean.data.test, held_out_copies),
        test_groups=torch.arange(len(clean.data.test[0])).repeat(held_out_copies),
    )
    return replace(clean, name="distorted_digits", data=data)


def narma(
    rows: int = 12_288, held_out: int = 256, length: int = 32, order: int = 5, noise: float = 0.003
) -> Track:
    """A nonlinear system with memory (A. Atiya and A. Parlos, 2000): from its inputs, its noisy outputs."""
    rng, shape = np.random.RandomState(0), (order + length, rows + 2 * held_out)
    u, y = 0.5 * rng.rand(*shape), np.zeros(shape)
    u[:order] = 0  # it starts at rest
    for t in range(order, order + length):
        y[t] = (
            0.3 * y[t - 1] + 0.05 * y[t - 1] * y[t - order : t].sum(0) + 1.5 * u[t - order + 1] * u[t] + 0.1
        )
    y += noise * rng.randn(*y.shape)
    return _track("narma", u[order:].T[..., None], y[order:].T[..., None], "regression", held_out)


def communities(
    graphs: int = 4096,
    held_out: int = 256,
    nodes: int = 24,
    groups: int = 4,
    classes: int = 64,
    features: int = 16,
    signal: float = 0.6,
) -> Track:
    """Graphs of a contextual stochastic block model: neither the features nor the edges alone tell a class.

    Each graph has `groups` communities, each of some class. A row of x is a node's features, and then its
    row of the normalised adjacency matrix.
    """
    rng, count = np.random.RandomState(0), graphs + 2 * held_out
    members = rng.randint(groups, size=(count, nodes))
    y = np.take_along_axis(rng.randint(classes, size=(count, groups)), members, 1)
    x = signal * rng.randn(classes, features)[y] + rng.randn(count, nodes, features)
    chance = np.where(members[:, :, None] == members[:, None], 0.7, 0.05)
    drawn = np.triu(rng.rand(count, nodes, nodes) < chance, 1)
    edges = drawn + drawn.swapaxes(1, 2) + np.eye(nodes)
    scale = edges.sum(-1, keepdims=True) ** -0.5
    x = np.concatenate([x, scale * edges * scale.swapaxes(1, 2)], -1)
    return _track("communities", x, y, "classification", held_out, standardize=False)


def _track(
    name: str, x: np.ndarray, y: np.ndarray, task: str, held_out: int, standardize: bool = True
) -> Track:
    share = held_out / len(x)
    return track_from_arrays(
        x, y, name=name, task=task, validation=share, test=share, standardize=standardize
    )
