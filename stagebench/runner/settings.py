"""`--set KEY=VALUE`: what a study lets one change, and the study that results."""

import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stagebench.grids import COMMON_KEYS, Range
from stagebench.spec import Arm, StudySpec, SuiteSpec, with_arms
from stagebench_kernels.errors import InputError

Definition = StudySpec | SuiteSpec | Callable[..., StudySpec | SuiteSpec]

# Each with a value of its type. All but the batch size may also be none.
_FIELDS = {
    "epochs": 1,
    "steps": 1,
    "batch_size": 1,
    "margin": 1.0,
    "select": "best",
    "eval_every": 1,
    "trials": 1,
}
_WORDS = {"true": True, "false": False, "none": None}
_KINDS = {bool: "true or false", int: "a whole number", float: "a finite number"}


class Configured(NamedTuple):
    study: StudySpec | SuiteSpec
    settings: dict[str, dict[str, Any]]  # by study: the keywords of its function and of its data's
    keys: set[str]  # all that `--set` can change here


def parse_assignments(assignments: Sequence[str]) -> dict[str, str]:
    texts = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not key or not equals:
            raise InputError(f"--set takes KEY=VALUE, as in epochs=5 or lr=0.001,0.01, not {assignment!r}")
        texts[key] = text
    return texts


def configure(definition: Definition, texts: Mapping[str, str]) -> Configured:
    """The study, or each study of the suite, with those of `texts` applied that it knows."""
    own = _changed(_defaults(definition), texts) if callable(definition) else {}
    given = definition(**own) if callable(definition) else definition
    if not isinstance(given, StudySpec | SuiteSpec):
        raise InputError(f"the function `study` must return a Study or a Suite, not a {type(given).__name__}")
    texts = {key: text for key, text in texts.items() if key not in own}
    each = [_applied(study, texts) for study in (given.studies if isinstance(given, SuiteSpec) else [given])]
    studies = [study for study, _, _ in each]
    return Configured(
        dataclasses.replace(given, studies=studies) if isinstance(given, SuiteSpec) else studies[0],
        {study.name: of_data | own for study, of_data, _ in each},
        set(own).union(*(keys for _, _, keys in each)),
    )


def _applied(study: StudySpec, texts: Mapping[str, str]) -> tuple[StudySpec, dict[str, Any], set[str]]:
    """Also returns the keywords of the data's function, and all the keys that the study knows."""
    track = study.track
    of_data = _changed(_defaults(track.data, skip=1), texts) if callable(track.data) else {}
    if callable(track.data) and of_data.keys() & texts.keys():
        track = dataclasses.replace(track, data=functools.partial(track.data, **of_data))

    listed = (
        {"batch_size"} if re.search(r",|\.\.", texts.get("batch_size", "")) else set()
    )  # several sizes are a grid
    shared_keys = {*COMMON_KEYS, *study.grid, *listed}
    grid_keys = shared_keys.union(*(arm.grid for arm in study.arms))
    # The margin or the steps of a loss or of the data are not the study's.
    taken = listed | ({"margin", "steps", "select", "eval_every", "trials"} & {*grid_keys, *of_data})
    settable = _FIELDS.keys() - taken
    fields = {
        key: None if text.lower() == "none" else _parse(key, text, _FIELDS[key])
        for key, text in texts.items()
        if key in settable
    }
    if fields.keys() & {"epochs", "steps"}:  # a budget in one unit replaces that in the other
        fields = {"epochs": None, "steps": None} | fields
    copies = _parse("copy_init", texts["copy_init"], False) if "copy_init" in texts else None
    grids = {key: _parse_values(key, text) for key, text in texts.items() if key in grid_keys}
    shared = {key: values for key, values in grids.items() if key in shared_keys}

    def regrid(arm: Arm) -> Arm:
        grid = {key: grids.get(key, values) for key, values in arm.grid.items()}
        return dataclasses.replace(
            arm, grid=grid, copy_init=copies if arm.copy_init is None else arm.copy_init
        )

    study = with_arms(study, regrid, track=track, grid={**study.grid, **shared}, **fields)
    return study, of_data, {*grid_keys, *of_data, *settable, "copy_init"}


def _defaults(function: Callable[..., Any], skip: int = 0) -> dict[str, Any]:
    """The keywords of `function` whose default is a value that one can type."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return {p.name: p.default for p in parameters if _typeable(p.default) and p.kind != p.POSITIONAL_ONLY}


def _typeable(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(_typeable(item) for item in value)
    return isinstance(value, int | float | str | None)


def _changed(defaults: Mapping[str, Any], texts: Mapping[str, str]) -> dict[str, Any]:
    return {key: _parse(key, texts[key], old) if key in texts else old for key, old in defaults.items()}


def _parse(key: str, text: str, default: Any) -> Any:
    """`text` as a value of the default's type."""
    if isinstance(default, str):
        return text
    if isinstance(default, tuple | list):
        return type(default)(_parse_list(key, text))
    value = _guess(text)
    if default is None or type(value) is type(default):
        return value
    if isinstance(default, float) and type(value) is int:
        return float(value)
    kind = next(words for kind, words in _KINDS.items() if isinstance(default, kind))
    raise InputError(f"--set {key} takes {kind}, not {text!r}")


def _parse_values(key: str, text: str) -> tuple[Any, ...] | Range:
    """`0.001..0.1` is a range, on a log scale unless it reaches 0."""
    ends = [_guess(end) for end in text.split("..")]
    if len(ends) == 2 and all(type(end) in (int, float) for end in ends):
        return Range(ends[0], ends[1], log=ends[0] > 0)
    return _parse_list(key, text)


def _parse_list(key: str, text: str) -> tuple[Any, ...]:
    items = [item.strip() for item in text.strip("[]()").split(",")]
    if not all(items):
        raise InputError(f"--set {key} takes one value or several with commas between them, not {text!r}")
    return tuple(_guess(item) for item in items)


def _guess(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for kind in (int, float):
        try:
            number = kind(text)
        except ValueError:
            continue
        return number if math.isfinite(number) else text
    return text
