"""From a file that a user names to its text, or to the JSON in it."""

import codecs
import json
import os
import re
from collections import Counter
from collections.abc import Callable
from os import PathLike
from typing import Any

from stagebench_kernels.errors import InputError

LARGEST_FILE = 100_000_000
DEEPEST_JSON = 64
_MOST_FALSE_STARTS = 100
_MARKS = (  # UTF-32's little-endian mark starts like UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BINARY_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"\x93NUMPY": "a NumPy array",
    b"%PDF": "a PDF",
}
_JSON_START = re.compile(r'\{\s*"|\[\s*(?:[\[{]|"[^"\n]*"\s*[,\]])')


def read_text(path: str | PathLike[str]) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends turned into newlines."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            # A pipe has no size until it is read.
            raw = b"" if size > LARGEST_FILE else file.read(size or LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if max(size, len(raw)) > LARGEST_FILE:
        raise InputError(f"{path} is over the limit of {LARGEST_FILE // 10**6} MB for a text file")
    text = _decode(raw, str(path)).replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


def _decode(raw: bytes, source: str) -> str:
    for start, kind in _BINARY_FORMATS.items():
        if raw.startswith(start):
            raise InputError(f"{source} is {kind}, not text: save it as a text file, such as CSV")
    encodings = [encoding for mark, encoding in _MARKS if raw.startswith(mark)][:1] or ["utf-8", "cp1252"]
    head = raw[:400]
    if len(encodings) > 1 and head.count(0) > len(head) // 4:  # UTF-16 without a mark
        encodings = ["utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"]
    for encoding in encodings:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if len(re.findall(r"[\x00-\x08\x0e-\x1a]", text[:4000])) <= min(len(text), 4000) // 20:
            return text
    raise InputError(f"{source} is not text in a known encoding: save it as UTF-8")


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
