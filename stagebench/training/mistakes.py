"""Turns a failure in the user's code into one message with the user's own line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from stagebench_kernels.errors import InputError
from stagebench_kernels.source import definition_line, failing_line


@contextmanager
def reported(function: Any = None) -> Iterator[None]:
    """Raises InputError for an exception that passed through the user's code, or arose in calling `function`.

    Any other exception is a fault of this project, and keeps its traceback.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) and re.match(r".+?:\d+: ", str(error)):
            raise
        where = failing_line(error) or definition_line(function)
        if not where and function is None:
            raise
        raise InputError(located(where, describe_error(error))) from error


def describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def located(where: str, message: str) -> str:
    return f"{where}: {message}" if where else message


def check_loss(value: Any) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"the loss must return a scalar tensor, not {type(value).__name__}")
    if value.numel() != 1:
        raise InputError(f"the loss must be a scalar, but has the shape {list(value.shape)}; take its mean")
    if not value.requires_grad:
        raise InputError("the loss does not depend on any parameter that can be trained")
