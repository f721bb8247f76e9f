"""Scores an arm's own `run` on blocks of a shared test split, by calling it again without each block."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

from stagebench.runner import blocks, scripts
from stagebench.runner.runs import Result, StudyJob
from stagebench.runner.seeding import DataOf
from stagebench.tracks.track import Splits


def run_scripts(
    calls: Sequence[tuple[StudyJob, scripts.Script]],
    data: DataOf | None,
    cut: blocks.Blocks | None,
    cores: int,
    advance: Callable[[float], None],
) -> Generator[tuple[StudyJob, Result], None, None]:
    """A job is finished when all its calls are."""
    parts: dict[str, dict[int, Result | None]] = {}  # by job, then by the identity of each call's copy of it
    expanded = []
    for job, script in calls:
        each = [script]
        if data and cut and blocks.place_of(job.seed) < blocks.SCRIPT_SEEDS and scripts.wants_data(script):
            masks = cut.of(data(job.seed))
            each += [_on_rows(script, ~mask if len(masks) > 1 else mask) for mask in masks]
        expanded += (own := [(replace(job), call) for call in each])
        parts[job.key] = dict.fromkeys(id(copy) for copy, _ in own)
    with contextlib.closing(scripts.run_scripts(expanded, data, cores, lambda runs: None)) as finished:
        for job, result in finished:
            (found := parts[job.key])[id(job)] = result
            advance(1 / len(found))
            if len(results := [each for each in found.values() if each is not None]) == len(found):
                whole, *others = results
                values = [each.value if len(others) > 1 else None for each in others]
                wall_s = sum(each.costs["wall_s"] for each in results)
                leave_outs = blocks.defined(values) if whole.value is not None else []
                yield job, replace(whole, leave_outs=leave_outs, costs={"wall_s": wall_s})


def _on_rows(script: scripts.Script, mask: Any) -> scripts.Script:
    def call(seed: int, data: Splits, **config: Any) -> Any:
        part = replace(data, test=tuple(column[mask] for column in data.test), test_groups=None)
        return script(seed, data=part, **config)

    return call
