"""What an arm takes from the baseline: the parts that it leaves out, and on request its initial weights."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stagebench.spec import DEFAULT_GRID, SWITCHABLE, TRAINING_PARTS, Arm, StudySpec, with_arms, with_sources


def inherited_by(arm: Arm, baseline: Arm) -> list[str]:
    """The parts that the arm leaves out, and the baseline has."""
    if arm.script_under(baseline):
        return [] if arm.run else ["run"]
    parts = {*TRAINING_PARTS} - {*arm.own_parts}
    if arm in with_sources([baseline])[1:]:  # the baseline's training leans on it, so it is no pattern
        parts &= {"model"}
    if arm.epochs or arm.steps:
        parts -= {"epochs", "steps"}
    if callable(arm.optimizer):  # groups are for the built-in optimisers
        parts -= {"groups"}
    return [part for part in TRAINING_PARTS if part in parts and getattr(baseline, part) not in (None, False)]


def completed(study: StudySpec) -> StudySpec:
    """The study with arms that leave nothing out that the baseline, the study or the track can supply."""

    def complete(arm: Arm) -> Arm:
        parts: dict[str, Any] = {part: None for part in SWITCHABLE if getattr(arm, part) is False}
        parts |= {part: getattr(study.baseline, part) for part in inherited_by(arm, study.baseline)}
        script = study.script_of(arm)
        shared = {} if script and study.grid == DEFAULT_GRID and not takes(script, "lr") else study.grid
        arm = replace(arm, **parts, grid={**shared, **arm.grid})
        if script:
            return arm
        return replace(arm, loss=arm.loss or study.track.loss, optimizer=arm.optimizer or "adam")

    return with_arms(study, complete)


@torch.no_grad()
def copy_initial_values(baseline: nn.Module, model: nn.Module, trained: nn.Module | None = None) -> bool:
    """Copies the parameters whose name and shape match. Buffers stay: a mask may be the whole idea.

    So do parameters that the model took from `trained`, its source's model. Returns whether any changed.
    """
    originals = dict(baseline.named_parameters(remove_duplicate=False))
    taken = dict(trained.named_parameters(remove_duplicate=False)) if trained is not None else {}
    changed = False
    for name, parameter in model.named_parameters():
        original = originals.get(name)
        if original is None or original.shape != parameter.shape or _other_layer(baseline, model, name):
            continue
        if name not in taken or not torch.equal(taken[name].to(parameter), parameter):
            changed |= not torch.equal(parameter, original.to(parameter))
            parameter.copy_(original)
    return changed


def _other_layer(baseline: nn.Module, model: nn.Module, name: str) -> bool:
    """A layer inserted into a Sequential can give a LayerNorm's bias the name that a Linear's had."""
    first, second = (type(m.get_submodule(name.rpartition(".")[0])) for m in (baseline, model))
    return first is not second and all(kind.__module__.startswith("torch.nn.") for kind in (first, second))


def takes(script: Callable[..., Any], keyword: str) -> bool:
    with contextlib.suppress(TypeError):
        inspect.signature(script).bind_partial(0, **{keyword: None})
        return True
    return False
