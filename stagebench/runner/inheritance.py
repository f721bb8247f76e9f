"""What an arm takes from the baseline: the parts that it leaves out, and its initial parameters."""

import dataclasses
import math

import torch
from torch import nn

from stagebench.spec import Arm, StudySpec

_INHERITED = ("model", "loss", "optimizer", "groups", "schedule", "after_step", "procedure", "source")


def completed(study: StudySpec, arm: Arm) -> Arm:
    """The arm with nothing left out that the baseline or the track can supply."""
    inherited = {part: getattr(study.baseline, part) for part in _INHERITED if getattr(arm, part) is None}
    if _precedes_baseline(study, arm):  # the baseline's training leans on this arm, so it is no pattern
        inherited = {"model": arm.model or study.baseline.model}
    if callable(arm.optimizer):  # groups are for the built-in optimisers
        inherited.pop("groups", None)
    arm = dataclasses.replace(arm, **inherited)
    return dataclasses.replace(arm, loss=arm.loss or study.track.loss, optimizer=arm.optimizer or "adam")


def source_of(study: StudySpec, arm: Arm) -> Arm | None:
    return arm.source or (None if _precedes_baseline(study, arm) else study.baseline.source)


def _precedes_baseline(study: StudySpec, arm: Arm) -> bool:
    source = study.baseline.source
    while source is not None and source is not arm:
        source = source.source
    return source is arm


@torch.no_grad()
def copy_initial_values(baseline: nn.Module, model: nn.Module, trained: nn.Module | None = None) -> list[str]:
    """Copies the parameters whose name and shape match. Buffers stay: a mask may be the whole idea.

    So do parameters that the model took from `trained`, its source's model. Returns the names of those
    whose own values looked deliberate.
    """
    originals = dict(baseline.named_parameters(remove_duplicate=False))
    taken = dict(trained.named_parameters(remove_duplicate=False)) if trained is not None else {}
    copied = []
    for name, parameter in model.named_parameters():
        original = originals.get(name)
        if original is None or original.shape != parameter.shape or _other_layer(baseline, model, name):
            continue
        if name not in taken or not torch.equal(taken[name].to(parameter), parameter):
            copied.append((name, parameter, original))
    # Where the same layers drew the same numbers for a later parameter, a difference is no accident.
    same_layers = [type(m) for m in model.modules() if list(m.parameters())][1:] == [
        type(m) for m in baseline.modules() if list(m.parameters())
    ][1:]
    deliberate, in_step = [], False
    for name, parameter, original in reversed(copied):
        if torch.equal(parameter, original.to(parameter)):
            in_step |= same_layers and not _is_constant(parameter)
        elif in_step or _other_distribution(parameter, original):
            deliberate.append(name)
        parameter.copy_(original)
    return deliberate[::-1]


def erased_initialisation(arm: str) -> str:
    return (
        f"Arm {arm!r} seems to set initial values on purpose, but they were replaced by the baseline's. "
        f"To keep them, give it copy_init=False."
    )


def _is_constant(values: torch.Tensor) -> bool:
    return bool(values.min() == values.max()) and (values.numel() > 1 or values.item() in (0, 1))


def _other_distribution(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two different tensors cannot be two draws of one initialiser."""
    if _is_constant(first) or _is_constant(second):
        return True
    ratio = float(first.norm()) / float(second.norm())
    return first.numel() >= 8 and abs(math.log(ratio)) > 0.05 + 5 / math.sqrt(first.numel())


def _other_layer(baseline: nn.Module, model: nn.Module, name: str) -> bool:
    """A layer inserted into a Sequential can give a LayerNorm's bias the name that a Linear's had."""
    first, second = (type(m.get_submodule(name.rpartition(".")[0])) for m in (baseline, model))
    return first is not second and all(kind.__module__.startswith("torch.nn.") for kind in (first, second))
