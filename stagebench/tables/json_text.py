"""Finds the JSON in a text, as people paste it."""

import json
import re
from collections import Counter
from collections.abc import Callable
from os import PathLike
from typing import Any

from stagebench_kernels.errors import InputError

from .decoding import read_text

DEEPEST_JSON = 64
_MOST_FALSE_STARTS = 100
_JSON_START = re.compile(r'\{\s*"|\[\s*(?:[\[{]|"[^"\n]*"\s*[,\]])')


def read_json(path: str | PathLike[str], parse_float: Callable[[str], float] = float) -> list[Any]:
    return json_values(read_text(path), str(path), parse_float)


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
