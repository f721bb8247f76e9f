"""What changes from step to step, as tables on the device. A step reads its row, and needs nothing else."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagebench.training.state import BatchOrder, RunState

_MOST_STEPS = 128  # after which the host waits for the losses, and sees whether all runs have diverged
_MOST_INDICES = 1 << 22


class Window:
    def __init__(self, states: Sequence[RunState], dtype: torch.dtype) -> None:
        runs, device, order = len(states), states[0].device, states[0].order
        self.length = min(_MOST_STEPS, max(_MOST_INDICES // (runs * order.batch_size), 1))
        self.cursor = torch.zeros(1, dtype=torch.int64, device=device)
        self.losses = torch.zeros(self.length, runs, dtype=dtype, device=device)
        self.progress = torch.zeros_like(self.losses, dtype=torch.float32)
        self.keys = torch.zeros_like(self.losses, dtype=torch.int64)
        self._rows = self.cursor.new_empty(self.length, runs, order.batch_size)
        # The distinct data sets lie end to end, so that one gather serves all runs.
        distinct = {id(state.data): state.data for state in states}
        columns = zip(*distinct.values(), strict=True)
        self._data = [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in columns]
        starts = {key: index * order.rows for index, key in enumerate(distinct)}
        self._starts = np.array([[starts[id(state.data)]] for state in states])

    def move_to(self, states: Sequence[RunState], steps: range) -> None:
        """`steps` count from each run's own next step."""
        own = [np.arange(steps.start, steps.stop) + state.step for state in states]
        rows = np.stack([_rows(state.order, state.step + steps.start, len(steps)) for state in states], 1)
        upload(self._rows, rows + self._starts)
        upload(self.keys, np.stack(list(map(step_keys, states, own)), 1))
        if states[0].loss.takes_progress:
            upload(self.progress, np.stack(list(map(RunState.progress, states, own)), 1))
        self.cursor.zero_()
        self.losses.zero_()

    def current(self, table: Tensor) -> Tensor:
        return table.index_select(0, self.cursor)[0]

    def batch(self, size: int) -> tuple[Tensor, ...]:
        index = self.current(self._rows[..., :size])
        return tuple(
            column.index_select(0, index.flatten()).unflatten(0, index.shape) for column in self._data
        )


def upload(table: Tensor, rows: Any) -> None:
    """Into the table's first rows."""
    table[: len(rows)].copy_(torch.from_numpy(np.ascontiguousarray(rows)))


def step_keys(state: RunState, steps: np.ndarray) -> np.ndarray:
    """What fixes a run's counter-based draws at these steps."""
    return (np.uint64(state.key) + steps.astype(np.uint64) * np.uint64(0xD1342543DE82EF95)).view(np.int64)


def batch_size(state: RunState, elapsed: int) -> int:
    order = state.order
    return min(
        order.batch_size, order.rows - (state.step + elapsed) % order.steps_per_epoch * order.batch_size
    )


def _rows(order: BatchOrder, first: int, count: int) -> np.ndarray:
    """[count, batch size], with zeros after a short batch."""
    table, size, done = np.zeros((count, order.batch_size), np.int64), order.batch_size, 0
    while done < count:
        epoch, position = divmod(first + done, order.steps_per_epoch)
        part = order.epoch(epoch)[position * size : (position + count - done) * size]
        table[done:].reshape(-1)[: len(part)] = part
        done += -(-len(part) // size)
    return table
