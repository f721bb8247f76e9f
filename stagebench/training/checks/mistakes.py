"""Turns a failure in the user's code into one message with the user's own line."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from stagebench.user_code import definition_line, failing_line
from stagebench_kernels.errors import InputError


@contextmanager
def reported(function: Any = None, passing: Any = ()) -> Iterator[None]:
    """Raises InputError for an exception that passed through the user's code, or arose in calling `function`.

    Any other exception is a fault of this project, and keeps its traceback, as do those that are `passing`.
    """
    try:
        yield
    except passing:
        raise
    except Exception as error:
        found = as_input_error(error, function)
        if found is error or (not found.where and function is None):
            raise
        raise found from error


def as_input_error(error: Exception, function: Any = None) -> InputError:
    if isinstance(error, InputError) and error.where:
        return error
    return InputError(describe_error(error), where=failing_line(error) or definition_line(function))


def describe_error(error: BaseException) -> str:
    return error.cause if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def check_loss(value: Any) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"the loss must return a scalar tensor, not {type(value).__name__}")
    if value.numel() != 1:
        raise InputError(f"the loss must be a scalar, but has the shape {list(value.shape)}; take its mean")
    if not value.requires_grad:
        raise InputError("the loss does not depend on any parameter that can be trained")
