"""Sampling images and volumes at coordinates that vary."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .rules import composes

_CUBIC = -0.75  # the slope of PyTorch's cubic kernel at 1


@composes(F.affine_grid)
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    spatial = tuple(size[2:])
    identity = F.affine_grid(torch.eye(*theta.shape[1:])[None], [1, 1, *spatial], bool(align_corners))
    points = F.pad(identity.reshape(-1, len(spatial)), (0, 1), value=1.0)
    return (points @ theta.mT).unflatten(1, spatial)


def _padded(position: Tensor, length: int, padding_mode: str, align_corners: bool) -> Tensor:
    if padding_mode == "zeros":
        return position
    if length == 1:
        return position.sign() * 0
    if padding_mode == "reflection":
        low, span = (0.0, length - 1) if align_corners else (-0.5, length)
        distance = (position - low).abs()
        rest = distance.fmod(span)
        position = torch.where((distance / span).floor() % 2 == 0, rest, span - rest) + low
    return F.hardtanh(position, 0, length - 1)


def _cubic_weights(part: Tensor) -> list[Tensor]:
    near = [((_CUBIC + 2) * t - (_CUBIC + 3)) * t * t + 1 for t in (part, 1 - part)]
    far = [(((t - 5) * t + 8) * t - 4) * _CUBIC for t in (part + 1, 2 - part)]
    return [far[0], *near, far[1]]


def _taps(
    coordinate: Tensor, length: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis: each position that is read, and its weight."""
    position = (
        (coordinate + 1) * ((length - 1) / 2) if align_corners else (coordinate + 1) * (length / 2) - 0.5
    )
    if mode == "bicubic":
        first = position.detach().floor()
        places = [_padded(first + shift, length, padding_mode, align_corners) for shift in (-1, 0, 1, 2)]
        return list(zip(places, _cubic_weights(position - first), strict=True))
    position = _padded(position, length, padding_mode, align_corners)
    if mode == "nearest":
        return [(position.detach().round(), position.sign() * 0 + 1)]
    first = position.detach().floor()
    return [(first, 1 - (position - first)), (first + 1, position - first)]


@composes(F.grid_sample)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    lengths, points = x.shape[2:], grid.flatten(1, -2)
    axes = [
        _taps(points[..., -1 - axis], length, mode, padding_mode, bool(align_corners))
        for axis, length in enumerate(lengths)
    ]
    pixels = x.movedim(1, -1).reshape(len(x) * math.prod(lengths), x.shape[1])
    terms = []
    for corner in itertools.product(*axes):
        row, inside, weights = torch.arange(len(x))[:, None], torch.tensor(True), []
        for (place, weight), length in zip(corner, lengths, strict=True):
            inside = inside & (place >= 0) & (place < length)
            row = row * length + place.where(inside, 0.0).long()
            weights.append(weight)
        read = F.embedding(row, pixels).where(inside.unsqueeze(-1), 0.0)
        terms.append(read * math.prod(weights[1:], start=weights[0]).unsqueeze(-1))
    return sum(terms[1:], terms[0]).mT.contiguous().unflatten(2, grid.shape[1:-1])
