"""The arrays of an NPZ file. Nothing is unpickled."""

import contextlib
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from os import PathLike

import numpy as np
from numpy.lib import format as npy

from stagebench_kernels.errors import InputError

from .memory_check import require_memory


def npz_names(path: str | PathLike[str]) -> list[str]:
    with _opened(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if not names:
        raise InputError(f"{path} holds no NumPy arrays: save it with numpy.savez")
    return names


def read_npz(path: str | PathLike[str], names: Iterable[str]) -> dict[str, np.ndarray]:
    """The archive says beforehand whether they fit."""
    with _opened(path) as archive:
        members = {name: archive.getinfo(f"{name}.npy") for name in names}
        size = sum(member.file_size for member in members.values())
        require_memory(f"the arrays of {path}", size, "save a part of them")
        return {name: npy.read_array(archive.open(member)) for name, member in members.items()}


@contextlib.contextmanager
def _opened(path: str | PathLike[str]) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(os.path.expanduser(path)) as archive:
            yield archive
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(f"cannot read {path} as an NPZ file of numbers and text: {error}") from None
