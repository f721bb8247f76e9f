"""Refuses a prediction and a target whose shapes would broadcast, which gives a wrong number in silence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from stagebench_kernels.errors import InputError
from stagebench_kernels.modes import keywords_of

PAIRED_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
DIFFERENCES = ("sub", "rsub", "subtract")
_COMPARISONS = ("eq", "ne", "not_equal", "isclose")


def check_paired_loss(name: str, prediction: Tensor, target: Tensor) -> None:
    paired = torch.broadcast_tensors(prediction, target)[0].numel()
    if target.numel() > 1 and not prediction.numel() == target.numel() == paired:
        raise _refusal(name, prediction, target)


def check_row_by_row(name: str, prediction: Tensor, target: Tensor, rows: int) -> None:
    if rows > 1 and {prediction.shape, target.shape} == {(rows, 1), (rows,)}:
        raise _refusal(name, prediction, target)


def _refusal(name: str, prediction: Tensor, target: Tensor) -> InputError:
    return InputError(
        f"a prediction of shape {list(prediction.shape)} meets a target of shape "
        f"{list(target.shape)} in {name}, which would broadcast them; give both the same shape"
    )


class MetricWatcher(TorchFunctionMode):
    """Without gradients to tell by, a prediction is whatever was computed from a parameter.

    Two predictions may broadcast, and so may two targets, as in a metric over all pairs of rows.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self._predictions = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), keywords_of(func, kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        predicted = [isinstance(tensor, nn.Parameter) or tensor in self._predictions for tensor in tensors]
        if name in PAIRED_LOSSES:
            check_paired_loss(name, *tensors[:2])
        elif name in (*DIFFERENCES, *_COMPARISONS) and sorted(predicted) == [False, True]:
            check_row_by_row(name, tensors[predicted[1]], tensors[predicted[0]], self._rows)
        result = func(*args, **kwargs)
        if any(predicted):
            self._predictions.update((leaf, True) for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        return result
