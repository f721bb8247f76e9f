"""Tells a run that has exploded from a mistake. Some PyTorch calls raise on NaN, where most pass it on."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


def exploded(model: nn.Module, failed: Callable[[], Any]) -> bool:
    """Whether the model is past saving, or the call that has just failed overflows on its way there."""
    if _overflowed([(parameter, parameter.grad) for parameter in model.parameters()]):
        return True
    watcher = _OverflowWatcher()
    with suppress(Exception), watcher:
        failed()
    return watcher.found


class _OverflowWatcher(TorchFunctionMode):
    """Looks for a call that makes NaN or infinity from sound values: NaN may also mark missing data."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        computes = any(isinstance(each, Tensor) for each in args) and "empty" not in getattr(
            func, "__name__", ""
        )
        sound = computes and not self.found and not _overflowed((args, kwargs))
        result = func(*args, **kwargs or {})
        self.found |= sound and _overflowed(result)
        return result


def _overflowed(values: Any) -> bool:
    """Minus infinity is an ordinary mask."""
    leaves = tree_leaves(values)
    tensors = (
        each.detach().to_dense() for each in leaves if isinstance(each, Tensor) and each.is_floating_point()
    )
    numbers = (each for each in leaves if isinstance(each, float))
    return not (all(each < math.inf for each in numbers) and all((each < math.inf).all() for each in tensors))
