"""The workloads' data. NumPy has frozen `RandomState`'s streams, so it is the same in every version."""

from dataclasses import replace
from typing import Any

import numpy as np

from stagebench.tracks.graph_data import graph_track
from stagebench.tracks.own import track_from_arrays
from stagebench.tracks.real import digits_track
from stagebench.tracks.track import Splits, Track


def friedman_table(rows: int = 2048, noise: float = 0.5) -> Track:
    """The first problem of J. Friedman, "Multivariate Adaptive Regression Splines", 1991.

    Five of the ten inputs do not matter.
    """
    rng = np.random.RandomState(0)
    x = rng.rand(rows, 10)
    a, b, c, d, e = x.T[:5]
    y = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + noise * rng.randn(rows)
    return _track("friedman", x, y, "regression")


def noisy_digits(noise: float = 0.2) -> Track:
    """On the clean digits every optimiser gets nearly all of them right."""
    clean, rng = digits_track(images=True), np.random.RandomState(0)
    assert isinstance(clean.data, Splits)
    noisy: dict[str, Any] = {}
    for split in ("train", "validation", "test"):
        x, y = getattr(clean.data, split)
        noisy[split] = x.numpy() + noise * rng.randn(*x.shape), y
    return replace(clean, name="noisy_digits", data=replace(clean.data, **noisy))


def narma(rows: int = 256, length: int = 32, order: int = 5, noise: float = 0.01) -> Track:
    """A nonlinear system with memory (A. Atiya and A. Parlos, 2000): from its inputs, its noisy outputs."""
    rng = np.random.RandomState(0)
    u, y = 0.5 * rng.rand(order + length, rows), np.zeros((order + length, rows))
    u[:order] = 0  # it starts at rest
    for t in range(order, order + length):
        y[t] = (
            0.3 * y[t - 1] + 0.05 * y[t - 1] * y[t - order : t].sum(0) + 1.5 * u[t - order + 1] * u[t] + 0.1
        )
    y += noise * rng.randn(*y.shape)
    return _track("narma", u[order:].T[..., None], y[order:].T[..., None], "regression")


def invented_text(rows: int = 1024, context: int = 16, words: int = 32) -> Track:
    """Each next character of a language whose words are random letters, drawn by Zipf's law."""
    rng = np.random.RandomState(0)
    letters = space = 26
    lexicon = [[*rng.randint(letters, size=rng.randint(2, 7)), space] for _ in range(words)]
    weights = 1 / np.arange(1, words + 1)
    drawn = rng.choice(words, rows * context, p=weights / weights.sum())
    text = np.concatenate([lexicon[word] for word in drawn])[: rows * (context + 1)].reshape(rows, -1)
    return _track("invented_text", text[:, :-1], text[:, 1:], "classification")


def communities(
    nodes: int = 1024,
    classes: int = 8,
    features: int = 32,
    signal: float = 0.25,
    links: int = 3,
    alike: float = 0.6,
) -> Track:
    """A contextual stochastic block model: neither the features nor the edges alone tell the class.

    Each node draws `links` neighbours: the share `alike` from its own class, and the rest from all nodes.
    """
    rng = np.random.RandomState(0)
    y = np.arange(nodes) % classes
    x = signal * rng.randn(classes, features)[y] + rng.randn(nodes, features)
    tail, head = np.repeat(np.arange(nodes), links), rng.randint(nodes, size=links * nodes)
    head = np.where(rng.rand(len(head)) < alike, head - y[head] + y[tail], head)
    edges = np.unique(np.hstack([[tail, head], [head, tail]]), axis=1)
    return graph_track({"x": x, "y": y, "edge_index": edges[:, edges[0] != edges[1]]}, name="communities")


def _track(name: str, x: np.ndarray, y: np.ndarray, task: str) -> Track:
    return track_from_arrays(x, y, name=name, task=task, validation=0.25, test=0.25)
