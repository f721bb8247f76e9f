"""A metric's calls of the model as forward-only plans, which run on the pool."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from stagebench.training.engines.forward import Call, Forward, Planned, end_to_end
from stagebench.training.engines.native.engine import bound
from stagebench.training.guard.trial import Trial
from stagebench.training.scheduler import Scheduler
from stagebench_kernels.compiler.cpu.binding import Binding, as_column, as_floats, evaluate
from stagebench_kernels.compiler.trace.recording import Step, changed, record
from stagebench_kernels.errors import Unsupported

_WORK_WORTH_A_THREAD = 3e7  # less takes no longer than handing it to the pool


@dataclass(eq=False)
class _Planned(Planned):
    binding: Binding
    columns: list[np.ndarray]
    rows: np.ndarray
    weights: list[Tensor]  # those of the model that the plan reads

    def fetch(self, scheduler: Scheduler) -> None:
        try:
            with scheduler.cores(self.binding.plan.useful_threads) as threads:
                self.latest = (
                    evaluate(self.binding, self.columns, self.rows, threads=threads)[0],
                    self._bytes(),
                )
        except (IndexError, ValueError):  # a condition has another answer, or a tensor another size
            self.latest = None

    def is_current(self) -> bool:
        return self.latest is not None and self.latest[1] == self._bytes()

    def _bytes(self) -> list[bytes]:
        return [as_floats(each).tobytes() for each in self.weights]


class NativeForward(Forward):
    engine = "native"

    def _plan(self, call: Call) -> _Planned:
        model = self._model
        tensors = [each for each in call.values if type(each) is Tensor]
        # Tensors of one length are a batch, which a plan can slice. A graph and its edges are constants.
        is_batch = len({each.shape[:1] for each in tensors}) == 1 and tensors[0].ndim and tensors[0].numel()
        data, rows = (tuple(tensors), len(tensors[0])) if is_batch else ((torch.zeros(1),), 1)
        snapshot, answers = self._examine(model, call)
        changing = [now for now, _ in changed(call.buffers)]
        weights = [*model.parameters(), *(each for each in changing if each.dtype is torch.float32)]
        outputs: list[Any] = []

        def forward(batch: tuple[Tensor, ...], progress: Tensor) -> Tensor:
            leaves, tree = tree_flatten(call.on(model, batch if is_batch else ()))
            outputs[:] = [each if each is None else each.shape for each in leaves], tree
            return leaves[0] if tree.is_leaf() else end_to_end(leaves)

        trial = Trial(snapshot, self._state.device)
        try:
            recording = record(Step(forward, weights, [], data, {rows: answers}, trains=False), rows)
            if effect := trial.effect() or ("it draws random numbers" if recording.draws else ""):
                raise Unsupported(effect)
            binding = bound(recording, gradients=False)
        except (Unsupported, NotImplementedError, IndexError, TypeError) as error:
            trial.undo()
            raise error if isinstance(error, Unsupported) else Unsupported(str(error)) from None
        read = weights + list(filter(snapshot.owns, binding.residents[len(weights) :]))
        return _Planned(
            binding.plan,
            snapshot,
            recording.sources,
            tuple(outputs),
            binding,
            list(map(as_column, data)),
            np.arange(rows),
            read,
        )

    def _fetch(self, stale: list[_Planned]) -> None:
        def fetch() -> None:
            for each in stale:
                each.fetch(self._scheduler)

        brief = sum(each.binding.plan.work for each in stale) < _WORK_WORTH_A_THREAD
        with self._scheduler.without_waiting() if brief else nullcontext():
            self._scheduler.offload(fetch)
