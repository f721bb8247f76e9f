"""Finds the rows of the data that would break a run long after it has started."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from stagebench.training.checks.inspection import StepProfile
from stagebench.training.checks.mistakes import describe_error
from stagebench.training.guard.trial import Trial
from stagebench.training.guard.watch import Refused
from stagebench.training.run import RunState
from stagebench.user_code import failing_line
from stagebench_kernels.errors import InputError


def check_rows(state: RunState, profile: StepProfile) -> None:
    """Tries the loss on the rows that hold NaN, or what may be a label out of range.

    Both can be meant, as marks of missing values, so only a failure on those rows is a mistake.
    """
    for index, column in enumerate(state.data):
        table = column.reshape(len(column), column[0].numel())
        if column.is_floating_point() and not table.sum().isfinite():
            # A feature's first such row stands for the others.
            bad = ~table.isfinite()
            rows = bad.to(torch.uint8).argmax(0)[bad.any(0)].unique().tolist()
            if found := _first_failure(state, rows, must_be_finite=True):
                row, where, outcome = found
                value = table[row][bad[row]][0].item()
                raise InputError(f"data[{index}] holds {value} in row {row}, and {outcome}", where=where)
        elif found := _first_failure(state, _extreme_rows(table, profile), must_be_finite=False):
            row, where, outcome = found
            low, high = table[row].min().item(), table[row].max().item()
            values = f"{low}" if low == high else f"values from {low} to {high}"
            raise InputError(f"data[{index}] holds {values} in row {row}, and {outcome}", where=where)


def _may_be_labels(table: Tensor) -> bool:
    if table.is_floating_point():
        return torch.equal(table[:64], table[:64].round()) and table.numel() > 0
    return table.dtype is not torch.bool and not table.is_complex() and table.numel() > 0


def _extreme_rows(table: Tensor, profile: StepProfile) -> list[int]:
    """The rows with each feature's least and greatest value, where that is outside the smallest table."""
    if profile.fewest_classes is None or not _may_be_labels(table):
        return []
    low, high = table.aminmax()
    if low.item() >= 0 and high.item() < profile.fewest_classes:
        return []
    table = table.long()
    for label in profile.ignored_labels:
        table = table.masked_fill(table == label, 0)
    least, most = table.min(0), table.max(0)
    outside = (least.indices[least.values < 0], most.indices[most.values >= profile.fewest_classes])
    return torch.cat(outside).unique().tolist()


def _first_failure(state: RunState, rows: list[int], must_be_finite: bool) -> tuple[int, str, str] | None:
    """The first of these rows on which a step fails, the user's line, and what happens."""
    # On a GPU, an index out of range is a device-side assertion that ends the process's use of it.
    if not rows or not (must_be_finite or state.data[0].is_cpu):
        return None
    size = state.order.batch_size
    others = [row for row in range(min(state.order.rows, size + len(rows))) if row not in rows]

    def failure(chosen: list[int]) -> tuple[str, str] | None:
        with suppress(Refused), Trial(state) as trial:
            return trial.run(lambda _: _try_step(state, np.resize([*chosen, *others], size), must_be_finite))
        return None

    for start in range(0, len(rows), size):
        group = rows[start : start + size]
        if outcome := failure(group):
            singly = ((row, *own) for row in group if (own := failure([row])))
            return next(singly, (group[0], *outcome))
    return None


def _try_step(state: RunState, rows: np.ndarray, must_be_finite: bool) -> tuple[str, str] | None:
    where = state.loss.where
    try:
        loss = state.compute_loss(state.rows(rows))
    except Exception as error:
        return failing_line(error) or where, f"the loss fails on it: {describe_error(error)}"
    if not must_be_finite:
        return None
    if not loss.isfinite():
        return where, "the loss is not finite there"
    trained = [parameter for parameter in state.model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, trained, allow_unused=True) if loss.requires_grad else ()
    if not all(gradient is None or gradient.sum().isfinite() for gradient in gradients):
        return where, "the gradient is not finite there"
    return None
