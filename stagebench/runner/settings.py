"""`--set KEY=VALUE`: what a study lets one change, and the study that results."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stagebench.runner.grids import COMMON_KEYS
from stagebench.spec import Arm, StudySpec
from stagebench_kernels.errors import InputError

Definition = StudySpec | Callable[..., StudySpec]

_FIELDS = ("epochs", "batch_size", "margin")
_WORDS = {"true": True, "false": False, "none": None}
_KINDS = {bool: "true or false", int: "a whole number", float: "a finite number"}


class Configured(NamedTuple):
    study: StudySpec
    settings: dict[str, Any]  # the keywords of the study's function and of its data's, with their values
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
    """The study with those of `texts` applied that it knows."""
    own = {} if isinstance(definition, StudySpec) else _changed(_defaults(definition), texts)
    study = definition if isinstance(definition, StudySpec) else definition(**own)
    if not isinstance(study, StudySpec):
        raise InputError(f"the function `study` must return a Study, not a {type(study).__name__}")
    texts = {key: text for key, text in texts.items() if key not in own}

    track = study.track
    of_data = _changed(_defaults(track.data, skip=1), texts) if callable(track.data) else {}
    if callable(track.data) and of_data.keys() & texts.keys():
        track = dataclasses.replace(track, data=functools.partial(track.data, **of_data))

    fields = _changed({name: getattr(study, name) for name in _FIELDS}, texts)

    shared_keys = {*COMMON_KEYS, *study.grid}
    grid_keys = shared_keys.union(*(arm.grid for arm in study.arms))
    grids = {key: _parse_list(key, text) for key, text in texts.items() if key in grid_keys}
    shared = {key: values for key, values in grids.items() if key in shared_keys}

    @functools.cache  # an arm that is also another's source must stay one object
    def regrid(arm: Arm) -> Arm:
        grid = {key: grids.get(key, values) for key, values in arm.grid.items()}
        return dataclasses.replace(arm, grid=grid, source=arm.source and regrid(arm.source))

    study = dataclasses.replace(
        study,
        track=track,
        baseline=regrid(study.baseline),
        idea=[regrid(arm) for arm in study.ideas],
        controls=[regrid(arm) for arm in study.controls],
        grid={**study.grid, **shared},
        **fields,
    )
    return Configured(study, of_data | own, {*grid_keys, *of_data, *fields, *own})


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
