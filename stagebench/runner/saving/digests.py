"""Plain hashes of files, texts and data."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stagebench.tracks.track import Splits

_DEEPEST = 8  # of containers in `info`, which may hold itself


def file_digest(path: str | Path) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def combined(texts: Iterable[str | None]) -> str:
    return hashlib.sha256(repr(sorted(map(str, texts))).encode()).hexdigest()


def data_digest(splits: Splits) -> str:
    """Of the splits, and of those parts of `info` that are tensors, arrays, numbers or strings."""
    digest = hashlib.sha256()
    fields = splits.train, splits.validation, splits.test, splits.classes, splits.info, splits.test_groups
    for part in _bytes_of(fields, _DEEPEST):
        digest.update(part)
    return digest.hexdigest()


def tensor_bytes(tensor: torch.Tensor) -> np.ndarray:
    """Of a dense one, whatever its strides and its device."""
    flat = tensor.detach().cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()


def _bytes_of(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield repr((value.dtype, tuple(value.shape))).encode()
        if value.layout is torch.strided:
            yield tensor_bytes(value)
        else:
            entries = value.to_sparse_coo().coalesce()
            yield from _bytes_of((entries.indices(), entries.values()), 1)
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield repr((value.dtype.str, value.shape)).encode() + value.tobytes()
    elif isinstance(value, Mapping | list | tuple) and depth:
        yield repr([len(value)]).encode()
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _bytes_of(item, depth - 1)
    elif isinstance(value, int | float | str | bytes | None):
        yield ascii([value]).encode()
