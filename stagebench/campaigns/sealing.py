"""A study without its test split: one half of the validation rows tunes and screens, and the other confirms.

On the rows that picked its config and its checkpoint, an arm looks better the noisier it is.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from stagebench.runner import blocks, scripts
from stagebench.runner.seeding import data_of
from stagebench.spec import Arm, StudySpec, with_arms
from stagebench.tracks.track import Splits, Track
from stagebench_kernels.errors import InputError


def with_one_test_split(track: Track) -> Track:
    """Where the seeds cut one table anew, each would train on the others' test rows. So all take seed 0's."""
    if isinstance(track.data, Splits) or blocks.has_own_test(data := data_of(track)):
        return track
    is_recut = not all(
        map(torch.equal, (*data(0).validation, *data(0).test), (*data(1).validation, *data(1).test))
    )
    return replace(track, data=data(0)) if is_recut else track


def sealed(study: StudySpec) -> StudySpec:
    def sealed_arm(arm: Arm) -> Arm:
        has_own_data = arm.run and not (study.has_track and scripts.wants_data(arm.run))
        return replace(arm, run=_on_validation(arm.run)) if arm.run and has_own_data else arm

    track, given = study.track, study.track.data
    if study.has_track:
        data = _halved(given) if isinstance(given, Splits) else lambda seed: _halved(given(seed))
        track = replace(track, data=data)
    track = replace(track, name=f"the validation data of {track.name}")
    # A ladder's compute multiplier needs the baseline at several budgets, so only `confirm` measures it.
    return with_arms(study, sealed_arm, track=track, width=None)


def _halved(splits: Splits) -> Splits:
    """Whole groups stay together, or else neighbours."""
    if not isinstance(splits, Splits):
        return splits  # the runner names that mistake
    groups, of_test = splits.validation_groups, splits.test_groups
    if groups is None and of_test is not None and len(of_test.unique_consecutive()) > len(of_test.unique()):
        raise InputError(
            "a campaign judges ideas on the validation rows, so it must know their groups, as it does "
            "those of the test rows: give the Splits `validation_groups`"
        )
    whole = replace(splits, test=splits.validation, test_groups=groups)
    halves = blocks.Blocks(2).of(whole)
    if len(halves) < 2:
        raise InputError(
            "a campaign tunes on one half of the validation rows and confirms on the other, but there is "
            f"only one {'row' if groups is None else 'group'}: give the track more"
        )
    validation, test = (tuple(column[half] for column in splits.validation) for half in halves)
    test_groups = None if groups is None else groups[halves[1]]
    return replace(splits, validation=validation, test=test, test_groups=test_groups, validation_groups=None)


def _on_validation(script: scripts.Script) -> scripts.Script:
    """Whatever else the script returns may come from its test data too."""

    @functools.wraps(script)
    def run(*arguments: Any, **config: Any) -> Any:
        returned = script(*arguments, **config)
        if not isinstance(returned, Mapping) or not returned.keys() >= {"validation", "test"}:
            return returned  # the runner names that mistake
        return dict.fromkeys(("validation", "test"), returned["validation"])

    return run
