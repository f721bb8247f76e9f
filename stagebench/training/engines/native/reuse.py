"""Lets a run take the plans of an earlier one, without a recording of its own.

The guard vouches that their Python state is alike. For what it cannot see, two seeds must first have been
recorded alike.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagebench.training.guard.snapshot import Snapshot, memory_of, storage_of
from stagebench_kernels.attention.pattern import Pattern
from stagebench_kernels.compiler.cpu.binding import Compiled
from stagebench_kernels.compiler.trace.recording import changed

_MOST_TEMPLATES = 8  # of one outline


class _Place(NamedTuple):
    """One of the tensors that the guard has reached, or a view of it."""

    number: int
    view: tuple[Any, ...] | None


@dataclass
class _Template:
    compiled: Compiled  # with places for the run's own tensors
    seed: int
    holds: bool | None = None  # for another seed


def reused(
    templates: dict[Hashable, Any],
    snapshot: Snapshot,
    parameters: list[Tensor],
    seed: int,
    compile_anew: Callable[[], Compiled],
) -> Compiled:
    """`templates` are for runs of this outline."""
    reach = snapshot.reach
    tensors = reach.arrays
    if reach.has_cache or not all(isinstance(x, Tensor) and x.layout is torch.strided for x in tensors):
        return compile_anew()
    patterns = [each for each in reach.objects if issubclass(type(each), Pattern)]
    key = memory_of(tensors), tuple([reach.position.get(id(each)) for each in parameters]), *patterns
    template = templates.get(key)
    taken = _bound(template.compiled, tensors) if template and template.holds is not False else None
    if template and template.holds and taken:
        return taken
    compiled = compile_anew()
    if template is None and len(templates) < _MOST_TEMPLATES:
        templates[key] = _Template(_unbound(compiled, tensors), seed)
    elif template and template.holds is None and template.seed != seed:
        template.holds = taken is not None and _alike(taken, compiled)
    return compiled


def _mapped(compiled: Compiled, function: Callable[[Any], Any]) -> Compiled:
    bindings = {
        size: replace(
            each, residents=list(map(function, each.residents)), updated=list(map(function, each.updated))
        )
        for size, each in compiled.bindings.items()
    }
    sources = [(function(now), then) for now, then in compiled.sources]
    return replace(compiled, bindings=bindings, sources=sources)


def _unbound(compiled: Compiled, tensors: list[Tensor]) -> Compiled:
    numbers = {id(each): number for number, each in enumerate(tensors)}
    bases = {(storage_of(each), each.dtype): number for number, each in enumerate(tensors)}

    def place(tensor: Tensor) -> Any:
        if id(tensor) in numbers:
            return _Place(numbers[id(tensor)], None)
        if (base := bases.get((storage_of(tensor), tensor.dtype))) is None:
            return tensor
        return _Place(base, (tensor.shape, tensor.stride(), tensor.storage_offset()))

    return _mapped(compiled, place)


def _bound(template: Compiled, tensors: list[Tensor]) -> Compiled | None:
    """None where the plans' constants were worked out from other values than this run has."""

    @functools.cache
    def tensor_at(place: _Place) -> Tensor:
        tensor = tensors[place.number]
        return tensor if place.view is None else tensor.detach().as_strided(*place.view)

    compiled = _mapped(template, lambda each: tensor_at(each) if type(each) is _Place else each)
    return None if changed(compiled.sources) else compiled


def _alike(taken: Compiled, recorded: Compiled) -> bool:
    return all(
        ours.plan is own.plan and not changed(list(zip(ours.residents, own.residents, strict=True)))
        for ours, own in zip(taken.bindings.values(), recorded.bindings.values(), strict=True)
    )
