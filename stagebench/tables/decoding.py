"""From a file that a user names to its text."""

import io
import os
from os import PathLike

import chardet

from stagebench_kernels.errors import InputError

LARGEST_FILE = 100_000_000
_MOST_CELLS = LARGEST_FILE // 2  # what the largest CSV can hold
# Among all encodings, a few accents in a table of numbers would be a guess.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def read_bytes(path: str | PathLike[str]) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            raw = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > LARGEST_FILE:
        raise InputError(f"{path} is over the limit of {LARGEST_FILE // 10**6} MB")
    return raw


def check_size(cells: int, source: str) -> None:
    if cells > _MOST_CELLS:
        raise InputError(f"{source} has {cells:,} cells, but the limit is {_MOST_CELLS:,}")


def as_text(raw: bytes, source: str) -> str:
    """With any line ends turned into newlines."""
    # chardet would take the escape of a terminal's colour codes for a sign of binary data.
    found = chardet.detect(raw.replace(b"\x1b", b" "), include_encodings=_ENCODINGS, max_bytes=LARGEST_FILE)
    if not found["encoding"]:
        raise InputError(f"{source} is {found['mime_type']}, not text: save it as UTF-8 text")
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), found["encoding"]).read()
    except UnicodeDecodeError:
        raise InputError(f"{source} is not text in a known encoding: save it as UTF-8") from None
    if not text or text.isspace():
        raise InputError(f"{source} is empty")
    return text


def read_text(path: str | PathLike[str]) -> str:
    return as_text(read_bytes(path), str(path))
