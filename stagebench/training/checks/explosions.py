"""Tells a run that has exploded from a mistake. Some PyTorch calls raise on NaN, where most pass it on."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from stagebench_kernels.errors import InputError
from stagebench_kernels.modes import keywords_of

# As against a slip, such as a wrong name.
_ON_VALUES = (RuntimeError, ValueError, AssertionError, ArithmeticError)
_TIDYING = ("__set__", "_set_grad_enabled")  # calls that follow a failure, as its contexts unwind
_CALLS_OF_A_CHECK = 6  # a check in Python looks at a tensor through a few calls, and then raises


def exploded(model: nn.Module, failed: Callable[[], Any]) -> bool:
    """Repeats the call that has just failed, to see whether what raises has been given NaN or infinity."""
    broken = _overflowed([(parameter, parameter.grad) for parameter in model.parameters()])
    watcher = _OverflowWatcher()
    try:
        with watcher:
            failed()
    except Exception as error:
        cause = error.__cause__ if isinstance(error, InputError) else error
        return isinstance(cause, _ON_VALUES) and (broken or (watcher.made and any(watcher.given)))
    return broken


class _OverflowWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.made = False  # from sound values: NaN may also mark missing data
        self.given: deque[bool] = deque(maxlen=_CALLS_OF_A_CHECK)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), keywords_of(func, kwargs)
        if name in _TIDYING:
            return func(*args, **kwargs)
        self.given.append(given := _overflowed((args, kwargs)))
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.given = deque([given], _CALLS_OF_A_CHECK)
            raise
        computes = any(isinstance(each, Tensor) for each in args) and "empty" not in name
        self.made |= computes and not given and _overflowed(result)
        return result


def _overflowed(values: Any) -> bool:
    """Minus infinity is an ordinary mask."""
    leaves = tree_leaves(values)
    tensors = (
        each.detach().to_dense() for each in leaves if isinstance(each, Tensor) and each.is_floating_point()
    )
    numbers = (each for each in leaves if isinstance(each, float))
    return not (all(each < math.inf for each in numbers) and all((each < math.inf).all() for each in tensors))
