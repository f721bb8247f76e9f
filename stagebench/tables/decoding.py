"""From a file that a user names to its text."""

import io
import json
import os
from os import PathLike

from stagebench_kernels.errors import InputError

LARGEST_FILE = 100_000_000
_MOST_CELLS = LARGEST_FILE // 2  # what the largest CSV can hold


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
    """UTF-8, UTF-16 or UTF-32, with any line ends turned into newlines.

    The bytes of an older encoding do not say which it is, and a guess would garble names in silence.
    """
    advice = "if it is text in another encoding, such as Windows-1252 or Windows-1251, save it as UTF-8"
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise InputError(
            f"{source} is not text in {error.encoding.upper()} (line {line}): {advice}"
        ) from None
    if text.strip("\0").count("\0") > len(text) // 100:
        raise InputError(f"{source} is not text, as it is full of zero bytes: {advice}")
    if not text or text.isspace():
        raise InputError(f"{source} is empty")
    return text


def read_text(path: str | PathLike[str]) -> str:
    return as_text(read_bytes(path), str(path))
