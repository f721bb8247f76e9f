"""The losses and metrics of regression and classification, and what a constant prediction scores."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagebench_kernels.errors import InputError

from .track import Splits, Track

METRICS = {"regression": ("loss",), "classification": ("loss", "accuracy")}
_INPUTS_AT_ONCE, _TOKENS_AT_ONCE = 1 << 18, 1 << 13


def supervised_track(name: str, data: Splits | Callable[..., Splits], task: str, metric: str) -> Track:
    check_metric(task, metric)
    if task == "regression":
        return Track(name, data, mse, metric_name="MSE", constant=constant_mse)
    track = Track(name, data, cross_entropy, metric_name="cross-entropy", constant=constant_cross_entropy)
    if metric == "loss":
        return replace(track, side_metrics={"accuracy": accuracy})
    return replace(
        track,
        metric=accuracy,
        metric_name=metric,
        higher_is_better=True,
        constant=constant_accuracy,
        side_metrics={track.metric_name: cross_entropy},
    )


def check_task(task: str) -> None:
    if task not in METRICS:
        raise InputError(f"unknown task {task!r}; choose from {', '.join(METRICS)}")


def check_metric(task: str, metric: str) -> None:
    check_task(task)
    if metric not in METRICS[task]:
        raise InputError(f"unknown metric {metric!r} for {task}; choose from {', '.join(METRICS[task])}")


def logits_of(output: Any) -> Tensor:
    """What a model returns: a tensor, or an object or a dict that has it as `logits`."""
    if isinstance(output, Tensor):
        return output
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if not isinstance(logits, Tensor):
        raise InputError(
            f"the model returns a {type(output).__name__}, not a tensor or an object with .logits"
        )
    return logits


def predict(model: nn.Module, x: Tensor) -> Tensor:
    """A large split is evaluated in batches, since its activations might not fit in memory."""
    if torch.is_grad_enabled() or getattr(model, "training", True):
        return logits_of(model(x))
    most = _INPUTS_AT_ONCE if x.is_floating_point() else _TOKENS_AT_ONCE
    batches = x.tensor_split(max(1, min(x.numel() // most, len(x) // 2)))
    outputs = [logits_of(model(batch)) for batch in batches]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def mse(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """One target may be predicted as [n] or [n, 1]. Any other mismatch would broadcast, so it is refused."""
    prediction = predict(model, x)
    if prediction.shape != y.shape:
        if y.shape[1:] != (1,) or prediction.shape != y.shape[:1]:
            raise InputError(
                f"the model predicts {list(prediction.shape)}, but the targets are {list(y.shape)}"
            )
        prediction = prediction.unsqueeze(1)
    return F.mse_loss(prediction, y)


def cross_entropy(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Labels are [n] or [n, positions]; the model gives a score per class for each."""
    _check_scores(scores := predict(model, x), y)
    return F.cross_entropy(scores, y) if y.ndim == 1 else F.cross_entropy(scores.flatten(0, -2), y.flatten())


def accuracy(model: nn.Module, x: Tensor, y: Tensor) -> float:
    return accuracy_of(predict(model, x), y)


def accuracy_of(scores: Tensor, y: Tensor) -> float:
    """NaN for scores that are not finite, so that such a run counts as diverged."""
    _check_scores(scores, y)
    if scores.isnan().any() or not scores.amax(-1).isfinite().all():
        return float("nan")
    return int((scores.argmax(-1) == y).sum()) / y.numel()


def constant_mse(data: Splits) -> float:
    return float((data.test[1] - data.train[1].mean(0)).square().mean())


def constant_cross_entropy(data: Splits) -> float:
    counts = _label_counts(data).double() + 0.5  # a class may be absent from the training split
    return float(-(counts / counts.sum()).log()[data.test[1]].mean())


def constant_accuracy(data: Splits) -> float:
    return int((data.test[1] == _label_counts(data).argmax()).sum()) / data.test[1].numel()


def _label_counts(data: Splits) -> Tensor:
    return torch.bincount(data.train[1].flatten(), minlength=data.outputs)


def _check_scores(scores: Tensor, y: Tensor) -> None:
    if scores.shape[:-1] != y.shape:
        raise InputError(
            f"the model gives {list(scores.shape)}, but labels of shape {list(y.shape)} need a score per "
            f"class: [{', '.join(map(str, y.shape))}, classes]"
        )
