"""Estimates what a job needs, and refuses one that cannot fit before the system has to kill it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from stagebench.training.checks.inspection import inspect_forward
from stagebench.training.guard.trial import Trial
from stagebench.training.guard.watch import Refused
from stagebench.training.run import RunState
from stagebench_kernels import resources
from stagebench_kernels.errors import InputError

_COPIES_OF_A_WEIGHT = 4  # itself, its gradient and two moments
_COPIES_OF_AN_ACTIVATION = 2  # itself and its gradient
_BYTES_PER_LOSS = 32
_SAMPLE_ROWS = 4


class Memory:
    def __init__(self, device: torch.device, kept_runs: int) -> None:
        """`kept_runs` is the number of finished runs that the caller will hold at once."""
        self.available = _free_on_gpu(device) if device.type == "cuda" else resources.available_memory()
        self._kept_runs = kept_runs
        self._sampled: set[tuple[int, int]] = set()

    def require(self, state: RunState, activation_bytes: int = 0) -> int:
        """The bytes that training this run takes, if the job fits."""
        weight_bytes = _weight_bytes(state)
        weights = _COPIES_OF_A_WEIGHT * weight_bytes
        activations = _COPIES_OF_AN_ACTIVATION * activation_bytes
        results = self._kept_runs * (weight_bytes + _BYTES_PER_LOSS * state.steps)
        if weights + activations + results > self.available:
            raise InputError(
                f"this job needs about {_size(weights + activations + results)} of memory, and "
                f"{_size(self.available)} is available: {_size(weights)} for a run's weights and optimiser, "
                f"{_size(activations)} for the activations of a batch of {state.order.batch_size}, and "
                f"{_size(results)} for the results of {self._kept_runs} finished runs"
            )
        return weights + activations

    def require_before_first_step(self, state: RunState) -> None:
        """Scales up from a few rows, where even one trial of a whole batch might not fit."""
        rows, weight_bytes = state.order.batch_size, _weight_bytes(state)
        if (rows, weight_bytes) in self._sampled:
            return
        self._sampled.add((rows, weight_bytes))
        self.require(state)
        elements = rows * sum(column[0].numel() for column in state.data)
        if rows <= _SAMPLE_ROWS or elements * weight_bytes < self.available:
            return
        # A model may insist on its batch size. If it is at fault, the first whole step says so.
        try:
            half, whole = (_activation_bytes(state, count) for count in (_SAMPLE_ROWS // 2, _SAMPLE_ROWS))
        except (InputError, Refused):
            return
        self.require(state, whole + (whole - half) // (_SAMPLE_ROWS // 2) * (rows - _SAMPLE_ROWS))

    def require_weights(self, trained_bytes: int) -> None:
        """Before the optimiser's state is allocated."""
        if _COPIES_OF_A_WEIGHT * trained_bytes > self.available:
            raise InputError(
                f"training this model needs at least {_size(_COPIES_OF_A_WEIGHT * trained_bytes)} of memory, "
                f"and {_size(self.available)} is available"
            )

    @contextmanager
    def watching_construction(self) -> Iterator[None]:
        """A layer registers its weights before it fills them, and so before they take any memory."""
        total = 0

        def count(module: Any, name: str, parameter: Any) -> None:
            nonlocal total
            if type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided:
                total += parameter.nbytes
            if total > self.available:
                self.require_weights(total)

        with torch.nn.modules.module.register_module_parameter_registration_hook(count):
            yield


def _activation_bytes(state: RunState, rows: int) -> int:
    with Trial(state) as trial:
        return trial.run(lambda _: inspect_forward(state, state.rows(np.arange(rows))))[1].activation_bytes


def _free_on_gpu(device: torch.device) -> int:
    """The driver counts the blocks that PyTorch has cached as used, though the next job can have them."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _weight_bytes(state: RunState) -> int:
    return sum(parameter.nbytes for parameter in state.model.parameters())


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
