"""Scores a run: at its end, or under the strict protocol at the point that was best on validation."""

import contextlib
import copy
import dataclasses
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from stagebench.options import FIRST_TUNING_SEED
from stagebench.runner.blame import blame
from stagebench.runner.runs import VERSIONS, Result, plain
from stagebench.runner.seeding import DataOf
from stagebench.spec import Arm, StudySpec
from stagebench.statistics.summary import finite_or_none
from stagebench.training.interface import Handle, MetricWatcher, Run, exploded, natively, seeded
from stagebench_kernels import _native
from stagebench_kernels.errors import InputError

# stage2 has no use for validation data, and scoring it costs a third as much as native training. So one seed
# alone, the first that does not tune, draws the report's validation curve.
CURVE_SEED = 4


@dataclass
class Point:
    """The state at a validation. Only the best so far has `test` and `models`, where they are needed."""

    step: int
    validation: float
    of_model: weakref.ref[nn.Module]
    best: bool = False
    test: dict[str | None, float] | None = None  # by metric; None is the one that decides
    models: tuple[nn.Module, nn.Module] | None = None  # copies of the trained and the evaluated model


class Scored(NamedTuple):
    run: Run  # with the model that was tested, if the evaluator keeps models
    result: Result


@dataclass(frozen=True)
class Evaluator:
    """Every model of a seed meets the same random draws."""

    study: StudySpec
    arm: Arm
    data: DataOf
    device: str
    is_source: bool = False
    observing: bool = False  # whether it is called from within a run

    def watches(self, seed: int) -> bool:
        return self.study.protocol == "strict" or (seed == CURVE_SEED and not self.is_source)

    def measures(self, seed: int) -> bool:
        compared = self.arm in (self.study.baseline, *self.study.ideas)
        return self.study.signature is not None and compared and self._is_tested(seed)

    def observe(self, run: Handle) -> Point | None:
        """The engines call this after each epoch, or every `eval_every` steps."""
        if not self.watches(run.seed):
            return None
        # A procedure's last point is compared with a later one in PyTorch, so it must round alike.
        is_last = bool(self.arm.procedure) and run.step >= run.steps
        with contextlib.nullcontext() if is_last else natively(run, "validation"):
            point = Point(
                run.step, self.metric(run.evaluated, run.seed, "validation"), weakref.ref(run.model)
            )
        if self.study.protocol != "strict":
            return point
        best = _best_of(run.observations)
        if best is not None:
            # Points before a procedure replaced the model do not show the idea, so they do not count.
            if best.of_model() is run.model and not self._beats(point.validation, best.validation):
                return point
            best.best, best.models = False, None
        point.best = True
        if self._is_tested(run.seed):
            with natively(run, "test"):
                point.test = self.tested(run.evaluated, run.seed)
        if self.is_source or self.measures(run.seed):
            point.models = copy.deepcopy((run.model, run.evaluated))
        return point

    def score(self, run: Run) -> Scored:
        points, steps = list(filter(None, run.observations)), run.steps_per_epoch
        best, best_epoch = _best_of(run.observations), None
        if run.diverged:
            values: dict[str | None, float] = {None: math.nan}
        elif best is not None and not self._changed_since(run, points[-1].validation):
            if best.models is not None:
                run = dataclasses.replace(run, model=best.models[0].eval(), evaluated=best.models[1].eval())
            values, best_epoch = best.test or {None: best.validation}, max(1, math.ceil(best.step / steps))
        elif self._is_tested(run.seed):
            values = self.tested(run.evaluated, run.seed)
        else:
            values = {None: self.metric(run.evaluated, run.seed, "validation")}
        value = finite_or_none(values[None])
        epochs = [run.losses[start : start + steps] for start in range(0, len(run.losses), steps)]
        result = Result(
            value=value,
            engine=run.engine,
            isa=_native.active_isa(),
            costs=dataclasses.asdict(run.cost),
            train_curve=[sum(epoch) / len(epoch) for epoch in epochs],
            validation_curve=[point.validation for point in points],
            validation_steps=[point.step for point in points],
            epoch_steps=steps,
            best_epoch=best_epoch,
            metrics={name: finite_or_none(figure) for name, figure in values.items() if name is not None},
            model=type(run.model).__name__,
            measured=self.measure(run) if value is not None and self.measures(run.seed) else None,
            versions=VERSIONS,
        )
        return Scored(dataclasses.replace(run, observations=[]), result)

    def tested(self, model: nn.Module, seed: int, checked: bool = False) -> dict[str | None, float]:
        return {name: self.metric(model, seed, "test", checked, name) for name in (None, *self.study.metrics)}

    def _is_tested(self, seed: int) -> bool:
        return seed < FIRST_TUNING_SEED and not self.is_source

    def metric(
        self, model: nn.Module, seed: int, split: str, checked: bool = False, name: str | None = None
    ) -> float:
        """`checked` watches for shapes that broadcast, which is slower. `name` picks a further metric."""
        study = self.study
        metric = (
            (study.metric or study.track.metric or study.track.loss) if name is None else study.metrics[name]
        )

        def call(gradients: contextlib.AbstractContextManager[Any]) -> Any:
            columns = self._columns(seed, split)
            watcher = MetricWatcher(len(columns[0])) if checked else contextlib.nullcontext()
            with seeded(seed, "evaluation", self.device, self.observing), gradients, watcher:
                return metric(model, *columns)

        def measured() -> Any:
            # Most metrics are quicker without a graph, and some call `.numpy()`, which fails with one.
            try:
                return call(torch.no_grad())
            except RuntimeError:  # it may differentiate, as the residual of a physics-informed model does
                return call(_gradients_set_aside(model))

        with self._blame("the metric" if name is None else f"the metric {name!r}", metric):
            try:
                value = measured()
            except Exception:
                if checked or not exploded(model, measured):
                    raise
                return math.nan
            shape = tuple(getattr(value, "shape", ()))
            if math.prod(shape) != 1 or not hasattr(value, "__float__"):
                found = f"has the shape {list(shape)}" if shape else f"is a {type(value).__name__}"
                raise InputError(f"a metric is one number, but this {found}")
            return float(value.item() if hasattr(value, "item") else value)

    def measure(self, run: Run) -> dict[str, Any]:
        assert self.study.signature is not None
        measure = self.study.signature.measure
        moved: dict[str, Any] = {s: self._columns(run.seed, s) for s in ("train", "validation", "test")}
        with self._blame("the signature", measure), seeded(run.seed, "evaluation", self.device):
            figures = measure(run, dataclasses.replace(self.data(run.seed), **moved))
            return plain(figures, "what `measure` returns")

    def _columns(self, seed: int, split: str) -> tuple[torch.Tensor, ...]:
        return tuple(column.to(self.device, copy=True) for column in getattr(self.data(seed), split))

    def _blame(self, what: str, function: Any) -> contextlib.AbstractContextManager[None]:
        return blame(f"{what} of arm {self.arm.name!r}", function, self.arm.model)

    def _beats(self, value: float, best: float) -> bool:
        if not math.isfinite(value) or not math.isfinite(best):
            return math.isfinite(value)
        return value > best if self.study.prefers_higher else value < best

    def _changed_since(self, run: Run, last_validation: float) -> bool:
        """Whether a procedure did something after its last step, such as pruning, that must be tested."""
        if self.arm.procedure is None:
            return False
        now = self.metric(run.evaluated, run.seed, "validation")
        return math.isfinite(now) and not math.isclose(now, last_validation, rel_tol=1e-5)


@contextlib.contextmanager
def _gradients_set_aside(model: nn.Module) -> Iterator[None]:
    """A metric that calls `backward` neither sees training's gradients nor adds to them."""
    kept = [(parameter, parameter.grad) for parameter in model.parameters()]
    model.zero_grad()
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter, gradient in kept:
            parameter.grad = gradient


def _best_of(observations: list[Point | None]) -> Point | None:
    return next((point for point in reversed(observations) if point is not None and point.best), None)
