"""From a file that a user names to its text, or to the JSON in it."""

import io
import json
import os
import re
from collections import Counter
from collections.abc import Callable
from os import PathLike
from typing import Any

import chardet

from stagebench_kernels.errors import InputError

LARGEST_FILE = 100_000_000
DEEPEST_JSON = 64
_MOST_CELLS = LARGEST_FILE // 2  # what the largest CSV can hold
_MOST_FALSE_STARTS = 100
# Among all encodings, a few accents in a table of numbers would be a guess.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_JSON_START = re.compile(r'\{\s*"|\[\s*(?:[\[{]|"[^"\n]*"\s*[,\]])')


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


def json_values(text: str, source: str, parse_float: Callable[[str], float] = float) -> list[Any]:
    """The objects and arrays in a text, which may have prose or a code fence around them."""
    decoder = json.JSONDecoder(parse_float=parse_float, object_pairs_hook=_without_repeats)
    values, position = [], 0
    failures: list[json.JSONDecodeError] = []
    while len(failures) < _MOST_FALSE_STARTS and (start := _JSON_START.search(text, position)):
        try:
            value, position = decoder.raw_decode(text, start.start())
            _check_depth(value)
            values.append(value)
        except json.JSONDecodeError as error:
            failures.append(error)
            position = max(error.pos, start.start() + 1)
            # Prose may quote a scrap of JSON in mid-line. A broken document must not be read in part.
            before = text[max(0, start.start() - 80) : start.start()].rpartition("\n")[2]
            if not before.strip() or "\n" in text[start.start() : position] or position - start.start() > 80:
                raise _syntax_error(source, error) from None
        except RecursionError:
            raise InputError(f"{source} has JSON nested more than {DEEPEST_JSON} levels deep") from None
        except ValueError as error:
            raise InputError(f"{source}: {error}") from None
    if failures and not values:
        raise _syntax_error(source, failures[0])
    if not values:
        raise InputError(f"{source} holds no JSON object with keys in double quotes")
    return values


def _syntax_error(source: str, error: json.JSONDecodeError) -> InputError:
    return InputError(f"{source} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {key!r} is repeated in one object")
    return members


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST_JSON):
        children = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return
    raise RecursionError
