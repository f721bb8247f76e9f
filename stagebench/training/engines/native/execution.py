"""Runs an admitted run's plans."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagebench.training.conditions import Departure
from stagebench.training.engines.native.update import BoundUpdate
from stagebench.training.scheduler import Scheduler
from stagebench.training.state import BuiltinOptimizer, RunState, derive_key
from stagebench.training.updates.recorded import Table
from stagebench_kernels import _native
from stagebench_kernels.compiler.cpu.binding import Compiled, as_floats, differentiate, lent
from stagebench_kernels.compiler.cpu.plan import flops_of
from stagebench_kernels.compiler.ir.printing import as_text
from stagebench_kernels.errors import InputError
from stagebench_kernels.source import definition_line

_WORK_PER_CALL = 10**10  # some 50 ms with AVX-512, so that a request to stop is soon heard
_UNTIMED = np.empty(0)


class OperatorTime(NamedTuple):
    name: str
    seconds: float
    flops: int


@contextmanager
def _naming_bad_data(run: RunState) -> Iterator[None]:
    try:
        yield
    except IndexError as error:
        # A check that fails is an index fault too. PyTorch will tell the two apart.
        if checked := [each.checked for each in run.compiled.bindings.values() if each.checked]:
            raise Departure(any(each.drawn for each in checked)) from None
        raise InputError(f"{definition_line(run.loss.function) or 'the loss'}: {error}") from None


def _steps(run: RunState, first: int, count: int) -> tuple[Any, ...]:
    order = run.order
    steps = np.arange(first, first + count)
    sizes = np.minimum(order.batch_size, order.rows - steps % order.steps_per_epoch * order.batch_size)
    start, end = order.rows_before(first), order.rows_before(first + count)
    epoch, skipped = divmod(start, order.rows)
    epochs = -(-end // order.rows) - epoch
    rows = order.epoch(epoch) if epochs == 1 else order.epochs(epoch, epochs).ravel()
    progress = run.progress(steps).astype(np.float32)
    return run.compiled.columns, rows[skipped : skipped + end - start], sizes, progress, run.key, first


def _settings(optimizer: BuiltinOptimizer, clip: float | None) -> tuple[Any, ...]:
    first_decay = optimizer.momentum if optimizer.rule == "sgd" else optimizer.betas[0]
    decays = float(first_decay), float(optimizer.betas[1])
    return optimizer.rule, *decays, float(optimizer.eps), None if clip is None else float(clip)


def _key(run: RunState, draw: int) -> int:
    return derive_key(run.key, draw) if draw else run.key


def _recorded(run: RunState, update: BoundUpdate, table: Table, plans: Iterator[Any], span: slice) -> Any:
    with np.errstate(over="ignore"):
        numbers = table.numbers[span].astype(np.float32)
    return (
        [[next(plans) for _ in parts] for parts in update.tapes],
        table.choices[span],
        numbers,
        [each.numpy() for each in update.gradients],
        update.loss.numpy(),
        [_key(run, draw) for draw in range(max(map(len, update.tapes)))],
    )


def train_steps(
    run: RunState,
    lr_factors: np.ndarray,
    scheduler: Scheduler,
    recorded: tuple[BoundUpdate, Table] | None = None,
) -> np.ndarray:
    """Whole steps from `run.step` on: a built-in optimiser, a recorded update, or both. Safe on any thread.

    Returns their losses, cut after the first that is not finite, before a Departure, or once the job stops.
    """
    builtin = run.optimizer if isinstance(run.optimizer, BuiltinOptimizer) else BuiltinOptimizer("sgd")
    bindings, slots = list(run.compiled.bindings.values()), list(builtin.slots.values())
    parts = [part for parts in recorded[0].tapes for part in parts] if recorded else []
    moments = [(float(slot.lr), float(slot.wd), slot.first.numpy(), slot.second.numpy()) for slot in slots]
    counts = np.array([slot.count for slot in slots], np.int64)
    factors = np.ascontiguousarray(lr_factors, np.float64)
    losses = np.full(len(factors), np.nan, np.float32)
    work = bindings[0].plan.work + sum(part.plan.work for part in parts)
    useful = bindings[0].plan.useful_threads
    written = [*bindings[0].parameters, *(each for binding in bindings + parts for each in binding.updated)]
    done = 0
    try:
        with _naming_bad_data(run), lent(bindings + parts, written) as lent_plans:
            plans = lent_plans[: len(bindings)]
            while done < len(losses) and not scheduler.stop.is_set():
                with scheduler.cores(useful) as threads:
                    chunk = max(1, min(threads * _WORK_PER_CALL // work, 2**18 // run.order.batch_size))
                    span = slice(done, min(done + chunk, len(losses)))
                    steps = _steps(run, run.step + done, span.stop - done)
                    optimizer = *_settings(builtin, run.clip), moments, counts, factors[span]
                    if recorded:
                        update = _recorded(run, *recorded, iter(lent_plans[len(bindings) :]), span)
                        done += _native.train_recorded(plans, steps, optimizer, update, losses[span], threads)
                    else:
                        done += _native.train(plans, steps, optimizer, losses[span], _UNTIMED, threads)
                if not np.isfinite(losses[done - 1]):
                    break
    except Departure:
        if not (done := int(np.isfinite(losses).sum())):
            raise
    for slot, count in zip(slots, counts.tolist(), strict=True):
        slot.count = count
    return losses[:done]


def backward(run: RunState, draw: int, scheduler: Scheduler) -> Tensor:
    """As `loss.backward()` on the next batch; returns the loss. Each `draw` has its own dropout."""
    compiled: Compiled = run.compiled
    rows = run.order.indices(run.step)
    binding, key = compiled.bindings[len(rows)], _key(run, draw)
    with _naming_bad_data(run), scheduler.cores(binding.plan.useful_threads) as threads:
        loss, gradients = differentiate(
            binding, compiled.columns, rows, run.progress(run.step), key, run.step, threads
        )
    for parameter, gradient in zip(binding.parameters, gradients, strict=True):
        if gradient is not None:
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
    return torch.tensor(loss, dtype=torch.float32)


def graph_text(run: RunState) -> str:
    """The full batch's step, before and after the kernels are chosen."""
    plan = run.compiled.bindings[run.order.batch_size].plan
    return f"# as recorded, with its gradients\n{as_text(plan.source)}\n\n# as it runs\n{as_text(plan.graph)}"


def profile(run: RunState, steps: int) -> list[OperatorTime]:
    """A full batch's step on one core, by operator, the slowest first. Trains a copy at lr 0."""
    size = run.order.batch_size
    binding = run.compiled.bindings[size]
    arrays = [as_floats(tensor).copy() for tensor in binding.residents]
    parameters = arrays[: len(binding.parameters)]
    # From PyTorch, as a real run's are: NumPy's memory may straddle cache lines.
    moments = [(0.0, 0.0, torch.zeros(a.shape).numpy(), torch.zeros(a.shape).numpy()) for a in parameters]
    optimizer = (
        *_settings(BuiltinOptimizer("adam"), run.clip),
        moments,
        np.zeros(len(moments), np.int64),
        np.ones(steps),
    )
    # Other batches may leave the plan's path.
    rows = np.resize(
        run.order.indices(run.order.one_of_each_size(run.step)[0]) if binding.checked else run.order.epoch(0),
        steps * size,
    )
    batches = run.compiled.columns, rows, np.full(steps, size), np.zeros(steps, np.float32), run.key, 0
    parts = [(each.op, flops_of(each)) for each in binding.plan.graph.instructions]
    parts += [("batch", 0), ("optimiser", 0)]
    times = np.zeros(len(parts))
    with _naming_bad_data(run):
        plans = [(binding.plan.native, arrays, binding.patterns)]
        done = _native.train(plans, batches, optimizer, np.empty(steps, np.float32), times)
    totals: dict[str, OperatorTime] = {}
    for (name, flops), seconds in zip(parts, (times / done).tolist(), strict=True):
        total = totals.get(name, OperatorTime(name, 0, 0))
        totals[name] = OperatorTime(name, total.seconds + seconds, total.flops + flops)
    return sorted(totals.values(), key=lambda row: -row.seconds)
