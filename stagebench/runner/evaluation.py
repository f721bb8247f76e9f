"""Scores a run: at its end, or at the point that was best on validation."""

import contextlib
import copy
import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from stagebench.options import FIRST_TUNING_SEED
from stagebench.runner import blocks
from stagebench.runner.blame import StudyError, blame
from stagebench.runner.runs import VERSIONS, Result, plain
from stagebench.runner.seeding import DataOf
from stagebench.runner.selection import Select
from stagebench.spec import Arm, StudySpec
from stagebench.statistics.summary import finite_or_none
from stagebench.tracks.supervised import accuracy_of, predict
from stagebench.training.interface import Handle, MetricWatcher, Run, exploded, seeded
from stagebench_kernels import _native
from stagebench_kernels.errors import InputError

# stage2 has no use for validation data, and scoring it costs a third as much as native training. So one seed
# alone, the first that does not tune, draws the report's validation curve.
CURVE_SEED = 4
_FIRST_STEPS, _STRETCHES = 4, 50

Metric = Callable[..., Any]
Columns = tuple[torch.Tensor, ...]


class Scoring(NamedTuple):
    """What all arms of a study have in common."""

    select: Select
    blocks: blocks.Blocks | None


class Weights:
    """A copy of the parameters and buffers of a run's two models, far cheaper than one of the models."""

    def __init__(self, model: nn.Module, evaluated: nn.Module) -> None:
        self.models = model, evaluated
        self._values = [tensor.detach().clone() for tensor in self._tensors()]

    def put_back(self) -> bool:
        """Returns whether the models still have such tensors."""
        tensors = self._tensors()
        if [tensor.shape for tensor in tensors] != [values.shape for values in self._values]:
            return False
        for tensor, values in zip(tensors, self._values, strict=True):
            if tensor.layout is torch.strided and not torch.equal(tensor, values):
                tensor.data.copy_(values)
        return True

    def _tensors(self) -> list[torch.Tensor]:
        return [
            tensor
            for model in dict.fromkeys(self.models)
            for tensor in (*model.parameters(), *model.buffers())
        ]


@dataclass
class Point:
    """The state at a validation. Only the best so far has the last three, where they are needed."""

    step: int
    validation: float
    of_model: weakref.ref[nn.Module]
    best: bool = False
    weights: Weights | None = None
    test: dict[str, Any] | None = None  # the fields of a `Result`
    models: tuple[nn.Module, nn.Module] | None = None  # copies of the trained and the evaluated model


class Scored(NamedTuple):
    run: Run  # with the model that was tested, if the run is a source or has a signature
    result: Result


@dataclass(frozen=True)
class Evaluator:
    """Every model of a seed meets the same random draws.

    The best point's weights are put back and tested once. That misses what a model keeps outside its
    parameters and buffers, so `at_once` tests each best point as it comes instead.
    """

    study: StudySpec
    arm: Arm
    data: DataOf
    device: str
    scoring: Scoring
    is_source: bool = False
    at_once: bool = False
    keeps_model: bool = False  # for the caller, though no arm or signature needs it
    observing: bool = False  # whether it is called from within a run

    def watches(self, seed: int) -> bool:
        draws_curve = self._is_tested(seed) and (self.study.protocol == "strict" or seed == CURVE_SEED)
        return self.scoring.select == "best" or draws_curve

    def measures(self, seed: int) -> bool:
        compared = self.arm in (self.study.baseline, *self.study.ideas)
        return self.study.signature is not None and compared and self._is_tested(seed)

    def observe(self, run: Handle) -> Point | None:
        if not self.watches(run.seed):
            return None
        point = Point(run.step, self.validated(run.evaluated, run.seed), weakref.ref(run.model))
        if self.scoring.select == "last":
            return point
        best = _best_of(run.observations)
        if best is not None:
            # Points before a procedure replaced the model do not show the idea, so they do not count.
            if best.of_model() is run.model and not self._beats(point.validation, best.validation):
                return point
            best.best, best.weights, best.models = False, None, None
        point.best = True
        if not self.at_once and (self._is_tested(run.seed) or self.is_source):
            point.weights = Weights(run.model, run.evaluated)
        if self.at_once and self._is_tested(run.seed):
            point.test = self.tested(run.evaluated, run.seed)
        if self.at_once and (self.is_source or self.keeps_model or self.measures(run.seed)):
            point.models = copy.deepcopy((run.model, run.evaluated))
        return point

    def score(self, run: Run) -> Scored | None:
        """None if the best point cannot be brought back, and the run must be trained again `at_once`."""
        points, steps = list(filter(None, run.observations)), run.steps_per_epoch
        best = None if run.diverged else _best_of(run.observations)
        if best is not None and self._changed_since(run, points[-1].validation):
            best = None
        if best is not None and best is not points[-1]:
            if best.weights is not None and not self._brings_back(best.weights, best.validation, run.seed):
                return None
            if models := best.weights.models if best.weights else best.models:
                run = dataclasses.replace(run, model=_evaluating(models[0]), evaluated=_evaluating(models[1]))
        if run.diverged:
            scores: dict[str, Any] = {"value": None}
        elif self._is_tested(run.seed):
            scores = (best and best.test) or self.tested(run.evaluated, run.seed)
        else:
            scores = {
                "value": finite_or_none(best.validation if best else self.validated(run.evaluated, run.seed))
            }
        epochs = [run.losses[start : start + steps] for start in range(0, len(run.losses), steps)]
        result = Result(
            **scores,
            engine=run.engine,
            isa=_native.active_isa(),
            costs=dataclasses.asdict(run.cost),
            train_curve=[sum(epoch) / len(epoch) for epoch in epochs],
            first_losses=run.losses[:_FIRST_STEPS],
            losses_by_step=_by_stretch(run.losses),
            validation_curve=[point.validation for point in points],
            validation_steps=[point.step for point in points],
            epoch_steps=steps,
            best_epoch=max(1, math.ceil(best.step / steps)) if best else None,
            model=type(run.model).__name__,
            measured=self.measure(run) if scores["value"] is not None and self.measures(run.seed) else None,
            versions=VERSIONS,
        )
        return Scored(dataclasses.replace(run, observations=[]), result)

    def validated(self, model: nn.Module, seed: int, checked: bool = False) -> float:
        return self._metric(model, seed, self.data(seed).validation, checked)

    def tested(self, model: nn.Module, seed: int, checked: bool = False) -> dict[str, Any]:
        """The fields of a `Result` that come from the test split. `checked` tries only the user's metrics."""
        study, data = self.study, self.data(seed)
        if study.metric and study.track.metric_guards:
            own = dataclasses.replace(
                self, study=dataclasses.replace(study, metric=None, higher_is_better=None)
            )
            own._metric(model, seed, data.test)
        value = finite_or_none(self._metric(model, seed, data.test, checked))
        metrics = {name: self._metric(model, seed, data.test, checked, name) for name in study.metrics}
        if checked or value is None:
            return {"value": value, "metrics": {name: finite_or_none(each) for name, each in metrics.items()}}
        for name in self._side_metrics(seed).keys() - metrics.keys():
            with contextlib.suppress(StudyError):  # nobody asked for it, and the model may not suit it
                metrics[name] = self._metric(model, seed, data.test, name=name)
        scores = {"value": value, "metrics": {name: finite_or_none(each) for name, each in metrics.items()}}
        if self.scoring.blocks is not None and blocks.place_of(seed) < blocks.MOST_SEEDS:

            def on_rows(mask: torch.Tensor) -> float:
                return self._metric(model, seed, tuple(column[mask] for column in data.test))

            scores["leave_outs"] = blocks.leave_outs(on_rows, self.scoring.blocks.of(data), value)
        has_targets = data.has_labels or (study.metric and study.track.constant)
        if study.protocol == "strict" and has_targets and len(data.test) == 2:
            inputs, targets = data.test
            order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(seed))
            with contextlib.suppress(StudyError):
                scores["on_shuffled"] = finite_or_none(self._metric(model, seed, (inputs, targets[order])))
        return scores

    def measure(self, run: Run) -> dict[str, Any]:
        assert self.study.signature is not None
        measure, data = self.study.signature.measure, self.data(run.seed)
        moved: dict[str, Any] = {s: self._moved(getattr(data, s)) for s in ("train", "validation", "test")}
        with self._blame("the signature", measure), seeded(run.seed, "evaluation", self.device):
            return plain(measure(run, dataclasses.replace(data, **moved)), "what `measure` returns")

    def _is_tested(self, seed: int) -> bool:
        return seed < FIRST_TUNING_SEED and not self.is_source

    def _side_metrics(self, seed: int) -> Mapping[str, Metric]:
        """A classifier's accuracy beside its loss, or the reverse."""
        study, track = self.study, self.study.track
        own = {"accuracy": _accuracy} if self.data(seed).has_labels and not track.side_metrics else {}
        deciding = study.metric_name or getattr(study.metric, "__name__", track.metric_name)
        return {name: metric for name, metric in {**own, **track.side_metrics}.items() if name != deciding}

    def _metric(
        self, model: nn.Module, seed: int, split: Columns, checked: bool = False, name: str | None = None
    ) -> float:
        """`checked` watches for shapes that broadcast, which is slower. `name` picks a further metric."""
        study = self.study
        if name is None:
            metric = study.metric or study.track.metric or study.track.loss
        else:
            metric = {**self._side_metrics(seed), **study.metrics}[name]

        def call(gradients: contextlib.AbstractContextManager[Any]) -> Any:
            columns = self._moved(split)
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

    def _moved(self, split: Columns) -> Columns:
        return tuple(column.to(self.device, copy=True) for column in split)

    def _blame(self, what: str, function: Any) -> contextlib.AbstractContextManager[None]:
        return blame(f"{what} of arm {self.arm.name!r}", function, self.arm.model)

    def _beats(self, value: float, best: float) -> bool:
        if not math.isfinite(value) or not math.isfinite(best):
            return math.isfinite(value)
        return value > best if self.study.prefers_higher else value < best

    def _brings_back(self, weights: Weights, validation: float, seed: int) -> bool:
        return weights.put_back() and math.isclose(
            self.validated(_evaluating(weights.models[1]), seed), validation, rel_tol=1e-4
        )

    def _changed_since(self, run: Run, last_validation: float) -> bool:
        """Whether a procedure did something after its last step, such as pruning, that must be tested."""
        if self.arm.procedure is None:
            return False
        now = self.validated(run.evaluated, run.seed)
        return math.isfinite(now) and not math.isclose(now, last_validation, rel_tol=1e-5)


def _by_stretch(losses: list[float]) -> list[list[float]]:
    ends = sorted({len(losses) * part // _STRETCHES for part in range(_STRETCHES + 1)})
    return [[end, sum(losses[start:end]) / (end - start)] for start, end in itertools.pairwise(ends)]


def _accuracy(model: nn.Module, x: torch.Tensor, y: torch.Tensor, *others: torch.Tensor) -> float:
    scores = predict(model, x)
    if scores.shape[-1] <= max(1, int(y.max())):
        raise InputError("the model gives no score for each class")
    return accuracy_of(scores, y)


def _evaluating(model: nn.Module) -> nn.Module:
    """A module's own `eval` need not expect a second call, nor return the module."""
    if model.training:
        model.eval()
    return model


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
