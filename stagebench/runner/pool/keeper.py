"""A worker is a keeper and its children. The keeper runs no task itself, so it can always be forked.

It has one child that takes task after task, and a new one for each task that must leave nothing behind. When
the command's end of its connection closes, for whatever reason, it kills them with all that they started.
"""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import threadpoolctl
import torch

from stagebench.training.interface import describe_error

_POLL_S = 0.2  # a dead child's own children can keep its pipe open
_LINGERING_S = 60  # for which a child that has answered may go on, as with writing its own logs
_NEWS, _END = b"n", b"e"

_private: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class Link:
    """What a task has of the command: `tell` sends it news, and `cores` is how many it may use just now."""

    tell: Callable[[Any], None]
    cores: Callable[[], int]


@dataclass(frozen=True)
class Work:
    """With `prepare`, which the keeper calls first, `call` gets a process of its own."""

    call: Callable[[Link], Any]
    prepare: Callable[[], Any] | None = None


@dataclass(frozen=True)
class Returned:
    value: Any
    seconds: float


@dataclass(frozen=True)
class Raised:
    error: str


@dataclass(frozen=True)
class Died:
    status: int  # as `Process.exitcode`
    seconds: float = 0.0

    def __str__(self) -> str:
        if self.status < 0:
            return f"its process was ended by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"its process ended with status {self.status}, and returned nothing"


def private(end: Any) -> Any:
    """No fork inherits this end of a connection, so the other side learns when this process is gone."""
    os.set_inheritable(end.fileno(), False)
    _private.add(end)
    return end


def _close_private() -> None:
    for end in list(_private):
        end.close()


os.register_at_fork(after_in_child=_close_private)


def forked(target: Callable[..., None], *arguments: Any) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    return process


def received(connection: Connection) -> tuple[bool, Any]:
    """The next message of a keeper, and whether it ends the task."""
    message = connection.recv_bytes()
    return message[:1] == _END, pickle.loads(message[1:])


def keep(connection: Connection, cores_file: int) -> None:
    private(connection)
    os.setpgid(0, 0)  # Ctrl-C is for the command
    os.dup2(2, 1)  # stdout is for results
    sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.argv = sys.argv[:1]  # a script's argparse must not meet our flags
    os.environ["OMP_NUM_THREADS"] = "1"
    threadpoolctl.threadpool_limits(1)
    torch.set_num_threads(1)
    children: dict[bool, _Child] = {}  # by whether it serves one task only
    try:
        while True:
            work = pickle.loads(message := connection.recv_bytes())
            try:
                if once := work.prepare is not None:
                    work.prepare()
                if once not in children:
                    children[once] = _Child(cores_file, once)
            except Exception as error:
                connection.send_bytes(_END + pickle.dumps(Raised(describe_error(error))))
                continue
            ending = children[once].carry_out(message, connection)
            if once or not children[once].process.is_alive():
                children.pop(once).end()
            connection.send_bytes(ending)
    except (EOFError, OSError):
        pass
    finally:
        for child in children.values():
            child.end()
        os._exit(0)


class _Child:
    def __init__(self, cores_file: int, once: bool) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        private(self._pipe)
        self.process, self._once = forked(_serve, theirs, cores_file, once), once
        theirs.close()

    def carry_out(self, work: bytes, command: Connection) -> bytes:
        """Passes its news on, and returns its last message. Raises EOFError if the command hangs up."""
        started = time.perf_counter()
        with contextlib.suppress(OSError):  # it died while it was idle
            self._pipe.send_bytes(work)
        while (message := self._next(command)).startswith(_NEWS):
            command.send_bytes(message)
        deadline = time.perf_counter() + _LINGERING_S
        while (self._once or not message) and self.process.is_alive() and time.perf_counter() < deadline:
            if command in wait([command, self.process.sentinel], _POLL_S):
                raise EOFError
        if message:
            return message
        self.end()
        return _END + pickle.dumps(Died(self.process.exitcode or 0, time.perf_counter() - started))

    def _next(self, command: Connection) -> bytes:
        """Nothing, if the child is dead."""
        while not (ready := wait([command, self._pipe], _POLL_S)):
            if not self.process.is_alive() and not self._pipe.poll():
                return b""
        if command in ready:
            raise EOFError
        try:
            return self._pipe.recv_bytes()
        except (EOFError, OSError):
            return b""

    def end(self) -> None:
        """With whatever it started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # type: ignore[arg-type]
        self.process.kill()
        self.process.join()
        self._pipe.close()


def _serve(pipe: Connection, cores_file: int, once: bool) -> None:
    private(pipe)
    os.setpgid(0, 0)
    sending = threading.Lock()

    def send(kind: bytes, value: Any) -> None:
        with sending:
            pipe.send_bytes(kind + pickle.dumps(value))

    link = Link(functools.partial(send, _NEWS), lambda: int.from_bytes(os.pread(cores_file, 2, 0)) or 1)
    with contextlib.suppress(EOFError):
        while True:
            work, started = pickle.loads(pipe.recv_bytes()), time.perf_counter()
            try:
                send(_END, Returned(work.call(link), time.perf_counter() - started))
            except Exception as error:
                send(_END, Raised(describe_error(error)))
            if once:
                return
