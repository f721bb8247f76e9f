"""Turns an exception in a study's own code into one message that names the part and the user's line."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from stagebench import user_code
from stagebench.training.interface import describe_error
from stagebench_kernels.errors import InputError


class StudyError(InputError):
    """A mistake in a study, already located."""


@contextlib.contextmanager
def blame(what: str, *suspects: Any, catching: Any = (Exception, SystemExit)) -> Iterator[None]:
    """Reports a failure in the block as a StudyError in `what`.

    The line shown is the innermost of the user's that was running. If none was, as when a stock loss meets a
    stock model of the wrong width, it is where the user defined the first of the `suspects` that is theirs.
    """
    try:
        yield
    except StudyError:
        raise
    except catching as error:
        where = error.where if isinstance(error, InputError) else ""
        if not user_code.is_users_line(where):
            where = _running_line(error) or next(filter(None, map(_users_definition, suspects)), where)
        raise StudyError(f"{what}: {InputError(describe_error(error), where=where)}") from error


def _running_line(error: BaseException | None) -> str:
    seen = set()  # a chain of causes can be a cycle
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            return user_code.describe_line(error.filename, error.lineno)
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            # "<string>" is where a dataclass's generated methods come from.
            if user_code.origin(file := frame.f_code.co_filename) == user_code.USER and file != "<string>":
                return user_code.describe_line(file, line)
        error = error.__cause__
    return ""


def _users_definition(function: Any) -> str:
    where = user_code.definition_line(
        vars(function).get("__init__") if isinstance(function, type) else function
    )
    return where if user_code.is_users_line(where) else ""
