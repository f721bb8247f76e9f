"""The arrays of an NPZ file. Nothing is unpickled."""

import contextlib
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from typing import IO

import numpy as np
from numpy.lib import format as npy

from stagebench_kernels.errors import InputError

from .notices import require_memory


def read_npz(
    path: str | PathLike[str], choose: Callable[[list[str]], Iterable[str]]
) -> dict[str, np.ndarray]:
    """The arrays that `choose` picks from all the names. Their headers say beforehand whether they fit."""
    with _opened(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")}
        if not members:
            raise InputError(f"{path} holds no NumPy arrays: save it with numpy.savez")
        chosen = {name: members[name] for name in choose(list(members))}
        size = sum(_size(archive.open(member)) for member in chosen.values())
        require_memory(f"the arrays of {path}", size, "save a part of them")
        return {name: npy.read_array(archive.open(member)) for name, member in chosen.items()}


@contextlib.contextmanager
def _opened(path: str | PathLike[str]) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(os.path.expanduser(path)) as archive:
            yield archive
    except InputError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} as an NPZ file of numbers and text: {error}") from None


def _size(member: IO[bytes]) -> int:
    read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(member)
    return math.prod(shape) * dtype.itemsize
