"""Two ways in which a study's own code can void its verdict, both of which one trial step shows."""

import contextlib
import dataclasses
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from stagebench.runner.blame import StudyError, blame
from stagebench.runner.spaces import probing_configs
from stagebench.runner.worker import Worker
from stagebench.spec import Arm
from stagebench.tracks.track import SEALED
from stagebench.training.interface import Job, Run, keyword_names, seeded
from stagebench.user_code import user_line
from stagebench_kernels.errors import InputError
from stagebench_kernels.modes import keywords_of

_UNLIKELY_SEED = 2_718_281_828


def check_initial_weights(worker: Worker, arms: Sequence[Arm]) -> None:
    """A model function that seeds PyTorch itself draws its weights once, and their luck passes for an effect.

    That does no harm where all arms start from the same draw.
    """
    arms = [arm for arm in arms if arm.model is not None and "source" not in keyword_names(arm.model, 0)]

    def start(arm: Arm, seed: int, stream: int) -> tuple[int, list[torch.Tensor]]:
        with blame(f"arm {arm.name!r}", arm.model), seeded(seed, "initial weights"):
            model = worker.initial_model(arm, Job(probing_configs(arm.grid)[0], seed), {}, stream)
            return torch.initial_seed(), list(model.parameters())

    for arm in arms:
        fixed, weights = start(arm, 0, _UNLIKELY_SEED)
        if (
            fixed == _UNLIKELY_SEED
            or (again := start(arm, 1, 1))[0] != fixed
            or not _equal(weights, again[1])
        ):
            continue
        if not all(other.copy_init or _equal(weights, start(other, 0, 0)[1]) for other in arms):
            raise StudyError(
                f"the model of arm {arm.name!r} calls torch.manual_seed({fixed}), so every seed starts from "
                f"the same weights, whose luck would pass for an effect: leave the call out, since each run "
                f"is seeded"
            )


def _equal(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def check_test_unread(worker: Worker, runs: Mapping[Arm, Run]) -> None:
    """The `data` that arms get has no test split, but their code may hold the track's own tensors."""
    data = worker.data(0)
    if data is worker.study.track.data:
        check_unread(worker, runs, data.test)


def check_unread(worker: Worker, runs: Mapping[Arm, Run], sealed: Sequence[torch.Tensor]) -> None:
    data = worker.data(0)
    test = set(map(_place, sealed)) - set(map(_place, (*data.train, *data.validation)))
    for arm in runs:
        if arm.source is not None and runs[arm.source].diverged:
            continue
        sources = {0: runs[arm.source]} if arm.source else {}
        [(recipe, jobs)] = worker.recipes(arm, sources, [Job(probing_configs(arm.grid)[0], 0)])
        watcher = _Reading(test)
        # Any other failure is of this shortened run, since the arm has passed its own trial.
        with contextlib.suppress(InputError), watcher:
            recipe = dataclasses.replace(recipe, procedure=operator.methodcaller("train", 1))
            list(worker.run_jobs(arm, recipe, [jobs[0]], engine="eager", announce=lambda line: None))
        if watcher.line is not None:
            raise StudyError(f"arm {arm.name!r}: {InputError(SEALED, where=watcher.line)}")


def _place(tensor: torch.Tensor) -> tuple[int, torch.Size]:
    return tensor.data_ptr(), tensor.shape


class _Reading(TorchFunctionMode):
    """Notes the first of the user's lines that computes with one of the tensors in these places."""

    def __init__(self, places: Collection[tuple[int, torch.Size]]) -> None:
        super().__init__()
        self._places = places
        self.line: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **keywords_of(func, kwargs))
        if isinstance(result, torch.Tensor) and self.line is None:
            tensors = (each for each in tree_leaves(args) if type(each) is torch.Tensor)
            if any(each.layout is torch.strided and _place(each) in self._places for each in tensors):
                self.line = user_line()
        return result
