"""Trains a saved run again, to see whether the study still gives its result."""

import itertools
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stagebench.grids import as_listed
from stagebench.options import FIRST_TUNING_SEED, Options
from stagebench.runner.runs import Candidate, Result, StudyJob
from stagebench.spec import Arm

_SAME = 1e-9
_ROUNDING = {"fp32": 1e-3, "bf16": 2e-2}  # of a loss, before training has had the time to amplify it
_SEED_SPREADS = 2  # how far amplified rounding may move a value, in standard deviations over the seeds
_AMPLIFICATION = 300  # and in multiples of how far it has moved the training loss
_REPEATS, _NOISE_SPREADS = 5, 5  # Student's t at 1% for a sixth value


def chosen_runs(
    results: Mapping[str, Result], arms: Sequence[Arm], of_each_config: bool
) -> Iterator[tuple[StudyJob, list[float]]]:
    """A run of each arm, one that the verdict rests on if there is any, with its config's values by seed.

    It has the last seed, since a script's first seeds cost a call for each block of test rows.
    """
    by_name = {arm.name: arm for arm in arms}
    seeds: dict[tuple[bool, str, str], dict[int, float | None]] = defaultdict(dict)
    for key, result in results.items():
        seed, name, *_ = parts = json.loads(key)
        seeds[seed < FIRST_TUNING_SEED, name, json.dumps(parts[1:])][seed] = result.value
    finite = {group: {s: v for s, v in each.items() if v is not None} for group, each in seeds.items()}
    done = set()
    for group in sorted(seeds, key=lambda g: (bool(finite[g]), g[0], len(finite[g]), g), reverse=True):
        candidate = _candidate(json.loads(group[2]), by_name)
        if candidate and (unit := (group[1], of_each_config and str(candidate.config))) not in done:
            done.add(unit)
            yield StudyJob(candidate, max(finite[group] or seeds[group])), list(finite[group].values())


def _candidate(identity: list[Any], arms: Mapping[str, Arm]) -> Candidate | None:
    """None if the study has no such arm now."""
    name, items, source_identity, *budget = identity
    source = source_identity and _candidate(source_identity, arms)
    if name not in arms or (source_identity and not source):
        return None
    config = {key: as_listed(arms[name].grid, key, value) for key, value in items}
    return Candidate(name, config, source, *budget)


def disagreement(
    saved: Result, train: Callable[[], Result], by_seed: Sequence[float], options: Options, is_suspected: bool
) -> str:
    """How the run differs when it is trained again, or nothing if rounding or its own noise explains that.

    Neither is an excuse where something that the study names is known to have changed.
    """
    again = train()
    if not (difference := _difference(saved, again)):
        return ""
    if again.crash:
        return f"now crashes: {again.crash}"
    if is_suspected or saved.value is None or again.value is None:
        return difference
    if not _rounds_alike(saved, again, options) and _within_rounding(saved, again, by_seed, options):
        return ""
    values = [again.value]
    while len(values) < _REPEATS:
        repeat = train()
        if repeat.value is None or (len(values) == 1 and not _difference(again, repeat)):
            return difference
        values.append(repeat.value)
        if min(values) <= saved.value <= max(values):
            return ""
    is_noise = abs(saved.value - statistics.fmean(values)) <= _NOISE_SPREADS * statistics.stdev(values)
    return "" if is_noise else difference


def _difference(saved: Result, again: Result) -> str:
    """The first figure that is not the same. An earlier format lacks some, and validated at other steps."""
    figures: list[tuple[str, Any, Any]] = [("value", saved.value, again.value)]
    figures += [
        ("training loss", *pair) for pair in itertools.zip_longest(saved.train_curve, again.train_curve)
    ]
    if saved.first_losses or not saved.train_curve:
        figures += [(name, saved.metrics.get(name), again.metrics.get(name)) for name in again.metrics]
    for name, old in (saved.measured or {}).items():
        figures += [(name, old, (again.measured or {}).get(name))] * isinstance(old, float)
    for name, old, new in figures:
        if not (repr(old) == repr(new) or (old and new and math.isclose(old, new, rel_tol=_SAME))):
            return f"now has the {name} {new}, not {old}"
    return ""


def _rounds_alike(saved: Result, again: Result, options: Options) -> bool:
    """On vmap, and so on a GPU, the size of a run's stack decides its rounding too."""
    same_versions = all(again.versions.get(name, old) == old for name, old in saved.versions.items())
    same_machine = (saved.cpu, saved.isa, saved.engine) == (again.cpu, again.isa, again.engine)
    return same_versions and same_machine and options.device == "cpu" and saved.engine != "vmap"


def _within_rounding(saved: Result, again: Result, by_seed: Sequence[float], options: Options) -> bool:
    """Rounding errors start small, and an edit seldom does. Another engine has other dropout masks."""
    assert saved.value is not None and again.value is not None
    rounding = _ROUNDING[options.precision]
    starts = zip(saved.first_losses, again.first_losses, strict=False)
    if not saved.first_losses:
        starts = zip(saved.train_curve[:1], again.train_curve, strict=False)
    pairs = list(starts) if saved.engine == again.engine else []
    allowed = rounding * max((abs(old) for old, _ in pairs), default=0)
    spread = _SEED_SPREADS * statistics.stdev(by_seed) if len(by_seed) > 1 else 0
    if curves := list(zip(saved.train_curve, again.train_curve, strict=False)):
        drift = max(abs(old - new) / (abs(old) or 1) for old, new in curves)
        spread = min(spread, _AMPLIFICATION * drift * abs(saved.value))
    return (
        len(saved.train_curve) == len(again.train_curve)
        and all(abs(old - new) <= allowed for old, new in pairs)
        and math.isclose(saved.value, again.value, rel_tol=rounding, abs_tol=spread)
    )
