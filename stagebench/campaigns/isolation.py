"""An object in a clean process, so that a crash, a hang or a change of global state ends with that."""

import functools
import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rich.console import Console

from stagebench.runner.pool import keeper
from stagebench.runner.pool.scheduler import Slot, Task
from stagebench_kernels.errors import InputError

Tell = Callable[[Any], None]

_hosted: list[Any] = []  # in that process


class Limit(NamedTuple):
    """News from the object: it is hung if no further limit comes within so many seconds. None lifts it."""

    seconds: float | None


class Isolated:
    def __init__(self, kind: Callable[..., Any], *arguments: Any) -> None:
        """The process has the environment of this moment. Its object is `kind(tell, *arguments)`."""
        self._make = functools.partial(_make, kind, arguments)
        self._slot = Slot(Task(keeper.Work(self._make), None))

    def call(self, method: str, *arguments: Any) -> Iterator[Any]:
        """Yields what the method tells. Raises an InputError if it raises, dies or hangs."""
        self._slot.send(pickle.dumps(keeper.Work(functools.partial(_call, self._make, method, arguments))))
        limit: float | None = None
        since = 0.0
        while self._slot.connection.poll(limit and max(since + limit - time.monotonic(), 0)):
            try:
                is_last, message = keeper.received(self._slot.connection)
            except (EOFError, OSError):
                raise InputError("its process was lost") from None
            match message:
                case Limit():
                    limit, since = message.seconds, time.monotonic()
                case keeper.Returned(None):
                    return
                case keeper.Returned(error):
                    raise error
                case _ if is_last:
                    raise InputError(message.error if isinstance(message, keeper.Raised) else str(message))
                case _:
                    yield message
        raise InputError(f"it finished no run in {limit:.3g} s, which is its timeout")

    def close(self) -> None:
        """Ends the process, with all that it has started. So does the end of this one, however it comes."""
        self._slot.close()
        Console(stderr=True, force_jupyter=False).show_cursor()  # which a progress bar may have hidden


def _make(kind: Callable[..., Any], arguments: tuple[Any, ...], link: keeper.Link) -> Any:
    return kind(link.tell, *arguments)


def _call(make: Callable[..., Any], method: str, arguments: tuple[Any, ...], link: keeper.Link) -> Any:
    try:
        if not _hosted:
            _hosted.append(make(link))
        getattr(_hosted[0], method)(*arguments)
    except InputError as error:
        return type(error)(str(error))
    except Exception:  # a fault of ours, or of something that the idea has changed
        traceback.print_exc()
        raise
    return None
