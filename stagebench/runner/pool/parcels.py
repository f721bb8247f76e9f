"""Pickles in files, which all workers map, so that a machine holds large data only once."""

import mmap
import os
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

from stagebench.runner.pickling import Pickled

_ALIGNMENT = 64  # as PyTorch's own memory has it


@dataclass(frozen=True)
class Parcel:
    path: str
    spans: tuple[tuple[int, int], ...]  # of the stream, and of each buffer

    def read(self) -> Pickled:
        """What a process writes to the buffers stays its own."""
        with open(self.path, "rb") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        stream, *buffers = (memory[start:end] for start, end in self.spans)
        return Pickled(stream, buffers)


def written(data: Pickled, folder: Path) -> Parcel:
    """The file lasts as long as the object that is returned."""
    spans = []
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        for part in (data.stream, *data.buffers):
            file.write(bytes(-file.tell() % _ALIGNMENT))
            spans.append((file.tell(), file.tell() + file.write(part)))
    parcel = Parcel(file.name, tuple(spans))
    weakref.finalize(parcel, _remove, os.getpid(), Path(file.name))
    return parcel


def _remove(owner: int, path: Path) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
