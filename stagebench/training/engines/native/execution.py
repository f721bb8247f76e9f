"""Runs an admitted run's plans."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagebench.training.checks.conditions import Departure
from stagebench.training.engines.native.update import BoundUpdate, bind
from stagebench.training.executor import Executor
from stagebench.training.process import torch_threads
from stagebench.training.run import BuiltinOptimizer, RunState, derive_key
from stagebench.training.updates.recorded import Table
from stagebench_kernels import _native
from stagebench_kernels.compiler.cpu.binding import Binding, Compiled, differentiate, lent
from stagebench_kernels.compiler.cpu.plan import flops_of
from stagebench_kernels.compiler.ir.printing import as_text
from stagebench_kernels.compiler.trace.parts import as_rows
from stagebench_kernels.errors import InputError

_WORK_PER_CALL = 10**10  # some 50 ms with AVX-512, so that a request to stop is soon heard
_UNTIMED = np.empty(0)


class OperatorTime(NamedTuple):
    name: str
    seconds: float
    flops: float


class HalfStep(Exception):
    """A step with a recorded update has met a fault, and may have changed some tensors already."""

    def __init__(self, after: int) -> None:
        self.after = after  # whole steps


@contextmanager
def _naming_bad_data(run: RunState) -> Iterator[None]:
    try:
        with torch_threads(1):  # the bits of a foreign call must not depend on them
            yield
    except IndexError as error:
        # A check that fails is an index fault too, as is a foreign call's error. PyTorch tells them apart.
        bindings = run.compiled.bindings.values()
        if any(each.plan.may_raise for each in bindings):
            raise Departure(run.compiled.draws) from None
        if checked := [each.checked for each in bindings if each.checked]:
            raise Departure(any(each.drawn for each in checked)) from None
        raise InputError(f"{run.loss.where or 'the loss'}: {error}") from None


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


def _builtin(run: RunState) -> BuiltinOptimizer:
    return run.builtin or BuiltinOptimizer("sgd")


def _optimizer(run: RunState, counts: np.ndarray) -> tuple[Any, ...]:
    """As C++ takes it, but for the lr factors."""
    builtin = _builtin(run)
    first_decay = builtin.momentum if builtin.rule == "sgd" else builtin.betas[0]
    numbers = float(first_decay), float(builtin.betas[1]), float(builtin.eps)
    moments = [(float(s.lr), float(s.wd), s.first.numpy(), s.second.numpy()) for s in builtin.slots.values()]
    return builtin.rule, *numbers, None if run.clip is None else float(run.clip), moments, counts


def _key(run: RunState, draw: int) -> int:
    return derive_key(run.key, draw) if draw else run.key


def _recorded(run: RunState, update: BoundUpdate, table: Table, plans: Iterator[Any], span: slice) -> Any:
    return (
        [[next(plans) for _ in parts] for parts in update.tapes],
        table.choices[span],
        as_rows(table.numbers[span]),
        [each.numpy() for each in update.gradients],
        update.loss.numpy(),
        [_key(run, draw) for draw in range(max(map(len, update.tapes)))],
    )


def train_steps(
    run: RunState,
    lr_factors: np.ndarray,
    executor: Executor,
    recorded: tuple[BoundUpdate, Table] | None = None,
) -> np.ndarray:
    """Whole steps from `run.step` on: a built-in optimiser, a recorded update, or both. Safe on any thread.

    Returns their losses, cut after the first that is not finite, before a Departure, or once the job stops.
    With a recorded update, any fault is a HalfStep.
    """
    bindings, slots = list(run.compiled.bindings.values()), list(run.slots.values())
    parts = recorded[0].parts if recorded else []
    counts = np.array([slot.count for slot in slots], np.int64)
    optimizer, factors = _optimizer(run, counts), np.ascontiguousarray(lr_factors, np.float64)
    losses = np.full(len(factors), np.nan, np.float32)
    work = bindings[0].plan.work + sum(part.plan.work for part in parts)
    useful = bindings[0].plan.useful_threads
    done = 0
    try:
        with _naming_bad_data(run), lent(bindings + parts, _written(bindings + parts)) as lent_plans:
            plans = lent_plans[: len(bindings)]
            while done < len(losses) and not executor.stop.is_set():
                with executor.cores(useful) as threads:
                    chunk = max(1, min(threads * _WORK_PER_CALL // work, 2**18 // run.order.batch_size))
                    span = slice(done, min(done + chunk, len(losses)))
                    steps = _steps(run, run.step + done, span.stop - done)
                    update = recorded and _recorded(run, *recorded, iter(lent_plans[len(bindings) :]), span)
                    done += _native.train(
                        plans, steps, (*optimizer, factors[span]), losses[span], _UNTIMED, threads, update
                    )
                if not np.isfinite(losses[done - 1]):
                    break
    except (Departure, InputError):  # the next call raises it again, once the steps so far are on record
        done = int(np.isfinite(losses).sum())
        if recorded:
            raise HalfStep(done) from None
        if not done:
            raise
    for slot, count in zip(slots, counts.tolist(), strict=True):
        slot.count = count
    return losses[:done]


def _written(bindings: list[Binding]) -> list[Tensor]:
    """The first is a plan of the loss."""
    return [*bindings[0].parameters, *(each for binding in bindings for each in binding.updated)]


def changed_by(run: RunState, update: BoundUpdate) -> list[Tensor]:
    """All that `train_steps` writes to."""
    moments = [moment for slot in run.slots.values() for moment in (slot.first, slot.second)]
    written = _written([*run.compiled.bindings.values(), *update.parts])
    return list({id(each): each for each in written + moments}.values())


def backward(run: RunState, draw: int, executor: Executor) -> Tensor:
    """As `loss.backward()` on the next batch; returns the loss. Each `draw` has its own dropout."""
    compiled: Compiled = run.compiled
    rows = run.order.indices(run.step)
    binding, key = compiled.bindings[len(rows)], _key(run, draw)
    with _naming_bad_data(run), executor.cores(binding.plan.useful_threads) as threads:
        loss, gradients = differentiate(
            binding, compiled.columns, rows, run.progress(run.step), key, run.step, threads
        )
    for parameter, gradient in zip(binding.parameters, gradients, strict=True):
        if gradient is not None:
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
    return torch.tensor(loss, dtype=torch.float32)


def graph_text(run: RunState) -> str:
    """The full batch's step, before and after the kernels are chosen, and the parts of a recorded update."""
    plan = run.compiled.bindings[run.order.batch_size].plan
    texts = {"as recorded, with its gradients": as_text(plan.source), "as it runs": as_text(plan.graph)}
    for branch, parts in enumerate(bind(run).tapes if run.update else (), 1):
        for number, part in enumerate(parts, 1):
            texts[f"branch {branch} of the update, after pass {number}"] = as_text(part.plan.graph)
    return "\n\n".join(f"# {heading}\n{text}" for heading, text in texts.items())


def profile(run: RunState, steps: int) -> list[OperatorTime]:
    """A full batch's step on one core, by operator. The caller is to take the steps back."""
    size, recorded, passes = run.order.batch_size, None, [1] * steps
    if table := run.update and run.update.latest:  # its steps are repeated: the next may be past the budget
        again = np.arange(steps) % len(table.choices)
        recorded = bind(run), table._replace(choices=table.choices[again], numbers=table.numbers[again])
        passes = [len(recorded[0].tapes[choice]) for choice in table.choices[again]]
    binding, parts = run.compiled.bindings[size], recorded[0].parts if recorded else []
    # Other batches may leave the plan's path, and so may other weights.
    rows = np.resize(
        run.order.indices(run.order.one_of_each_size(run.step)[0]) if binding.checked else run.order.epoch(0),
        steps * size,
    )
    optimizer = *_optimizer(run, np.zeros(len(_builtin(run).slots), np.int64)), np.zeros(steps)
    batches = run.compiled.columns, rows, np.full(steps, size), np.zeros(steps, np.float32), run.key, 0
    costs = [(each.op, flops_of(each)) for each in binding.plan.graph.instructions]
    costs += [("batch", 0), ("optimiser", 0)]
    times = np.zeros(len(costs))
    with _naming_bad_data(run), lent([binding, *parts], []) as (plan, *others):
        update = recorded and _recorded(run, *recorded, iter(others), slice(steps))
        done = _native.train([plan], batches, optimizer, np.empty(steps, np.float32), times, 1, update)
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    evaluations = sum(passes[:done])
    for (name, flops), seconds in zip(costs, times, strict=True):
        totals[name] += seconds, flops * evaluations
    if run.has_own_update and not recorded:
        del totals["optimiser"]
    return [OperatorTime(name, *(total / done).tolist()) for name, total in totals.items()]
