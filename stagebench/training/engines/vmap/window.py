"""What changes from step to step, as tables on the device. A step reads its row, and needs nothing else."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagebench.training.run import BatchOrder, RunState

_MOST_STEPS = 128  # after which the host waits for the losses, and sees whether all runs have diverged
_MOST_INDICES = 1 << 22


class Tables(NamedTuple):
    """A window's contents on the host."""

    rows: np.ndarray  # [distinct orders, steps, batch size]
    orders: np.ndarray  # which of those each run has
    keys: np.ndarray  # [steps, runs]
    progress: np.ndarray | None


class Window:
    def __init__(self, states: Sequence[RunState], dtype: torch.dtype) -> None:
        runs, device, order = len(states), states[0].device, states[0].order
        self.length = min(_MOST_STEPS, max(_MOST_INDICES // (runs * order.batch_size), 1))
        self.cursor = torch.zeros(1, dtype=torch.int64, device=device)
        self.losses = torch.zeros(self.length, runs, dtype=dtype, device=device)
        self.progress = torch.zeros_like(self.losses, dtype=torch.float32)
        self.keys = torch.zeros_like(self.losses, dtype=torch.int64)
        self.rows = self.cursor.new_zeros(runs, self.length, order.batch_size)
        # The distinct data sets lie end to end, so that one gather serves all runs.
        distinct = {id(state.data): state.data for state in states}
        columns = zip(*distinct.values(), strict=True)
        self.data = [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in columns]
        starts = {key: index * order.rows for index, key in enumerate(distinct)}
        self._starts = torch.tensor([starts[id(state.data)] for state in states], device=device).view(
            -1, 1, 1
        )

    def tables_for(self, states: Sequence[RunState], steps: range) -> Tables:
        """`steps` count from each run's own next step. It does not touch the device, which may be busy."""
        orders: dict[Hashable, tuple[int, RunState]] = {}  # the configs of a seed have one
        which = [orders.setdefault((each.order.key, each.step), (len(orders), each))[0] for each in states]
        rows = [_rows(each.order, each.step + steps.start, len(steps)) for _, each in orders.values()]
        own = np.array([state.step for state in states]) + np.array(steps)[:, None]
        keys = step_keys([state.key for state in states], own)
        progress = (
            np.stack(list(map(RunState.progress, states, own.T)), 1)
            if states[0].loss.takes_progress
            else None
        )
        return Tables(np.stack(rows), np.array(which), keys, progress)

    def move_to(self, tables: Tables) -> None:
        rows, which = (torch.from_numpy(each).to(self.rows.device) for each in tables[:2])
        self.rows[:, : rows.shape[1]] = rows.index_select(0, which) + self._starts
        upload(self.keys, tables.keys)
        if tables.progress is not None:
            upload(self.progress, tables.progress)
        self.cursor.zero_()
        self.losses.zero_()

    def current(self, table: Tensor) -> Tensor:
        return table.index_select(0, self.cursor)[0]

    def batch(self, size: int) -> tuple[Tensor, ...]:
        index = self.rows[..., :size].index_select(1, self.cursor)[:, 0]
        return tuple(
            column.index_select(0, index.flatten()).unflatten(0, index.shape) for column in self.data
        )


def upload(table: Tensor, rows: Any) -> None:
    """Into the table's first rows."""
    table[: len(rows)].copy_(torch.from_numpy(np.ascontiguousarray(rows)))


def step_keys(keys: Sequence[int], steps: np.ndarray) -> np.ndarray:
    """What fixes the runs' counter-based draws at these steps, from each run's own key."""
    return (np.array(keys, np.uint64) + steps.astype(np.uint64) * np.uint64(0xD1342543DE82EF95)).view(
        np.int64
    )


def batch_size(state: RunState, elapsed: int) -> int:
    order = state.order
    return min(
        order.batch_size, order.rows - (state.step + elapsed) % order.steps_per_epoch * order.batch_size
    )


def _rows(order: BatchOrder, first: int, count: int) -> np.ndarray:
    """[count, batch size], with zeros after a short batch."""
    epoch, position = divmod(first, order.steps_per_epoch)
    if position + count <= order.steps_per_epoch:
        rows = order.epoch(epoch)[None, position * order.batch_size : (position + count) * order.batch_size]
        steps, position = count, 0
    else:
        rows, steps = (
            order.epochs(epoch, -(-(position + count) // order.steps_per_epoch)),
            order.steps_per_epoch,
        )
    table = np.zeros((len(rows), steps * order.batch_size), np.int64)
    table[:, : rows.shape[1]] = rows
    return table.reshape(-1, order.batch_size)[position : position + count]
