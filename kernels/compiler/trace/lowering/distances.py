"""Distances between vectors, and covariances."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .rules import composes, require

_FEW_ROWS = 25  # up to which PyTorch subtracts rows, rather than expand the square into a matrix product

composes("dist")(lambda a, other, p=2: torch.linalg.vector_norm(a - other, p))


@composes(torch._weight_norm)
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    axes = [axis for axis in range(v.ndim) if axis != dim]  # PyTorch takes -1 for the whole tensor
    require(axes and dim >= -1, "a norm of single elements, or a negative `dim`")
    return v * (g / torch.linalg.vector_norm(v, 2, axes, keepdim=True))


@composes(F.pairwise_distance)
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return torch.linalg.vector_norm(x1 - x2 + eps, p, -1, keepdim)


def _lengths(differences: Tensor, p: float) -> Tensor:
    """Unlike a norm's, the largest difference's gradient is not shared in a tie, and a count's is zero."""
    if p not in (0, math.inf) or not differences.shape[-1]:
        return torch.linalg.vector_norm(differences, p if p < math.inf else 1, -1)
    if p == 0:
        return differences.sign().abs().sum(-1)
    sizes = differences.abs()
    largest = sizes.detach().amax(-1, keepdim=True)
    return largest.squeeze(-1) + (sizes - largest).where((sizes == largest) & largest.isfinite(), 0.0).sum(-1)


@composes(torch.cdist)
def all_distances(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary"
) -> Tensor:
    few = max(x1.shape[-2], x2.shape[-2]) <= _FEW_ROWS and compute_mode.endswith("necessary")
    if p != 2 or few or compute_mode.startswith("donot"):
        return _lengths(x1.unsqueeze(-2) - x2.unsqueeze(-3), p)
    squares = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2) - 2 * (x1 @ x2.mT)
    same = squares <= 0
    return squares.masked_fill(same, 1.0).sqrt().masked_fill(same, 0.0)


@composes(F.pdist)
def distances_of_pairs(x: Tensor, p: float = 2.0) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return _lengths(x.index_select(0, first) - x.index_select(0, second), p)


@composes("cov")
def covariance(
    x: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    require(fweights is None and aweights is None, "weights")
    rows = torch.atleast_2d(x)
    count = rows.shape[1]
    centred = rows - rows.sum(1, keepdim=True) / count
    return (centred @ centred.T / max(count - correction, 0)).squeeze()


@composes("corrcoef")
def correlation(x: Tensor) -> Tensor:
    covariances = covariance(x)
    if not covariances.ndim:
        return covariances / covariances
    deviations = covariances.diagonal().sqrt()
    return (covariances / deviations.unsqueeze(1) / deviations).clamp(-1, 1)
