"""Finds the parts of a report under each spelling that stage-2 reports use."""

from collections import deque
from dataclasses import dataclass, replace
from typing import Any, Final, get_args

import numpy as np

from stagebench.grids import Range
from stagebench.statistics import Pair, Rule, best_index
from stagebench.statistics.comparison import paired_leave_outs
from stagebench.statistics.margin import MARGIN, REFERENCE_MARGIN
from stagebench.statistics.verdicts import DIRECTIONS, Withheld
from stagebench_kernels.errors import InputError

from .fields import Field, shown

BENCH_VERSION: Final = 1  # of the stage-2 format, which other harnesses write too
BENCH_REVISION: Final = 2  # of what stagebench adds to it; a report that names none has revision 1
SUITE_VERSION: Final = 2


@dataclass(frozen=True)
class TrialReading:
    cfg: dict[str, Any]
    mean: float | None
    results: Field  # holds per_seed, if the report gives the values behind the mean
    stated_mean: Field


@dataclass(frozen=True)
class ArmReading:
    """`key` is the arm's key in `runtime`. `values` is None where the report has no readable ones."""

    key: str
    label: str
    results: Field
    values: list[float | None] | None
    sweep_field: Field
    sweep: list[TrialReading]
    choice_field: Field
    choice: dict[str, Any] | None
    trials: int | None
    comparison: Field


@dataclass(frozen=True)
class ReportReading:
    root: Field
    bench: Field
    higher_is_better: bool | None
    baseline: ArmReading
    ideas: list[ArmReading]
    controls: list[ArmReading]
    confirmed: bool

    @property
    def arms(self) -> list[ArmReading]:
        return [self.baseline, *self.ideas, *self.controls]

    @property
    def rule(self) -> Rule:
        """With the exact p, at the usual level."""
        revised = self.bench.get("bench_revision").value == BENCH_REVISION
        reference = not revised or self.bench.get("protocol.name").value == "stage2"
        margin = self.bench.get("comparison.margin").number()
        if margin is None or margin < 0:
            margin = REFERENCE_MARGIN if reference else MARGIN
        return Rule(bool(self.higher_is_better), margin, reference=reference)

    def range_of(self, arm: ArmReading, key: str) -> Range | None:
        of_arm = self.bench.get("protocol.ranges").members().get(arm.key)
        if of_arm is None or (stated := of_arm.members().get(key)) is None:
            return None
        try:
            return Range(*(stated.get(part).value for part in ("low", "high", "log")))
        except InputError as error:
            stated.note("type", f"is no range: {error}")
            return None

    def pair(self, reference: ArmReading, idea: ArmReading, stated: Field) -> Pair | None:
        """None where the values cannot be paired. A verdict that is withheld is taken as it stands."""
        if not reference.values or not idea.values or len(reference.values) != len(idea.values):
            return None
        withheld = stated.get("withheld").value
        leave_outs = _leave_outs(reference.results.get("leave_outs"), idea.results.get("leave_outs"))
        return Pair(
            reference.values, idea.values, leave_outs, withheld if withheld in get_args(Withheld) else None
        )


def is_report(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    marks = {"bench_report", "bench_version", "metric_direction", "suite_version"} & document.keys()
    return bool(marks) or all(isinstance(document.get(arm), dict) for arm in ("baseline", "idea"))


def read_report(root: Field) -> ReportReading:
    bench = root.get("bench_report") if root.get("bench_report").present else root
    higher_is_better = _direction(bench.get("metric_direction").required())
    baseline = _arm(bench, "baseline", "the baseline", bench.get("baseline"))
    idea = _arm(bench, "idea", "the idea", bench.get("idea"))
    if idea.choice is None and idea.sweep and higher_is_better is not None:
        best = idea.sweep[best_index([entry.mean for entry in idea.sweep], higher_is_better)]
        idea = replace(idea, choice=best.cfg, choice_field=idea.sweep_field)
    others, controls = (
        [_named_arm(bench, role, field) for field in bench.get(key).items()]
        for role, key in (("idea", "other_ideas"), ("control", "controls"))
    )
    if others and isinstance(name := bench.get("idea.name").value, str):
        idea = replace(idea, label=f"the idea {name}")
    ideas = [replace(idea, comparison=bench.get("comparison")), *others]
    return ReportReading(root, bench, higher_is_better, baseline, ideas, controls, _confirmed(root, bench))


def read_values(per_seed: Field) -> list[float | None] | None:
    """None unless every entry is a number or marks a diverged run."""
    items = per_seed.items()
    if per_seed.value == []:
        per_seed.note("type", "is empty, but should hold a value for each seed")
    values = [item.number() for item in items]
    readable = all(
        value is not None or item.value is None or isinstance(item.value, float)
        for item, value in zip(items, values, strict=True)
    )
    return values if values and readable else None


def _leave_outs(reference: Field, idea: Field) -> np.ndarray | None:
    first, second = (
        [[item.number() for item in row.items()] for row in arm.items()] for arm in (reference, idea)
    )
    if len({len(row) for row in first + second if row}) > 1:
        idea.note("type", "has rows of several lengths, but each should have a value for every block")
        return None
    return paired_leave_outs(first, second)


def _direction(field: Field) -> bool | None:
    for higher_is_better, text in DIRECTIONS.items():
        if field.value == text:
            return higher_is_better
    if field.present:
        field.note(
            "type", f"is {shown(field.value)}, but should be {' or '.join(map(shown, DIRECTIONS.values()))}"
        )
    return None


def _named_arm(bench: Field, role: str, field: Field) -> ArmReading:
    name = field.get("name").value if isinstance(field.get("name").value, str) else field.path
    return _arm(bench, f"{role}:{name}", f"the {role} {name}", field)


def _arm(bench: Field, key: str, label: str, field: Field) -> ArmReading:
    results = field.get("full") if field.get("full").present else field
    sweep_field, choice_field = field.get("sweep"), field.get("best_cfg", "best_config")
    choice = choice_field.value if choice_field.is_a(dict, "an object") else None
    if key == "idea" and not sweep_field.present:
        sweep_field = bench.get("idea_sweep", "mechanism_signature.idea_grid")
    chosen_lr = bench.get("mechanism_signature.selected_idea_lr")
    if key == "idea" and choice is None and chosen_lr.present:
        choice_field, choice = chosen_lr, {"lr": chosen_lr.number()}
    sweep = _sweep(sweep_field)
    listed = bench.get(f"protocol.{key}_grid").value
    trials = len(sweep) or (len(listed) if isinstance(listed, list) else None)
    if sweep_field.value == [] and key in bench.get("protocol.grids").members():  # one config needs no sweep
        trials = 1
    values = read_values(results.get("per_seed").required())
    comparison = field.get("comparison")
    return ArmReading(
        key, label, results, values, sweep_field, sweep, choice_field, choice, trials, comparison
    )


def _sweep(field: Field) -> list[TrialReading]:
    """A list of {cfg, mean}, or an object whose keys are learning rates."""
    if isinstance(field.value, dict):
        return [_entry({"lr": _number_in(key)}, entry) for key, entry in field.members().items()]
    entries = []
    for item in field.items():
        cfg = item.get("cfg", "config")
        if item.is_a(dict, "an object"):
            entries.append(_entry(cfg.value if cfg.is_a(dict, "an object") else {}, item))
    return entries


def _entry(cfg: dict[str, Any], item: Field) -> TrialReading:
    results = item.get("result") if item.get("result").present else item
    mean = results.get("mean", *(key for key in results.members() if key.startswith("mean_")))
    if not isinstance(item.value, dict):
        mean = item
    return TrialReading(cfg, mean.required().number(), results, mean)


def _number_in(key: str) -> float | str:
    try:
        return float(key)
    except ValueError:
        return key


def _confirmed(root: Field, bench: Field) -> bool:
    """The signature's outermost `confirmed`; some reports nest it."""
    queue = deque([bench.get("mechanism_signature"), root.get("metrics.mechanism_signature")])
    while queue:
        field = queue.popleft()
        if field.get("confirmed").present:
            return field.get("confirmed").is_a(bool, "true or false") and field.get("confirmed").value
        queue.extend(field.members().values())
    return False
