"""Hands tasks to the workers as they fall idle, and their messages to whoever asked for the task."""

import contextlib
import contextvars
import math
import multiprocessing
import os
import pickle
import shutil
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Protocol, TypeVar

import greenlet

from stagebench.options import Options
from stagebench.runner.pool import keeper
from stagebench.runner.pool.nursery import nursery, surroundings
from stagebench_kernels import resources

PATIENCE_S = 3.0  # the least training, done and foreseen, that is worth starting workers for
_FORESIGHT_FROM_S = 0.5  # before that, the first runs' set-up would pass for the pace of all
_STUDY_S = 1.0  # what one of several studies is expected to take at least
_WORTH_WAITING = 10  # times the patience, for each core: so much ahead is not trained here meanwhile
_IDLE_WORKER_BYTES = 1 << 26
_NO_START = keeper.Raised("a worker did not start")

Value = TypeVar("Value")

_open: contextvars.ContextVar["Pool | None"] = contextvars.ContextVar("pool", default=None)


@dataclass(eq=False)
class Task:
    work: keeper.Work
    subject: Any  # what it is for, in the terms of its order
    host: object = None  # if any, the task needs a fork of this very process, made since the host was


class Order(Protocol):
    """A source of tasks. Each message on one of them joins its `inbox`, and so does an error in `take`."""

    inbox: deque[tuple[Task | None, Any]]

    def take(self) -> Task | None: ...


class Slot:
    """The command's end of one worker."""

    def __init__(self, task: Task) -> None:
        self.host, self.has_answered, self._allowed = task.host, False, 0
        self.connection, theirs = multiprocessing.Pipe()
        keeper.private(self.connection)
        self._cores = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            if task.host is None:
                nursery().fork(theirs, self._cores.fileno(), for_scripts=task.work.prepare is not None)
                self.send(surroundings())
            else:  # from a new thread: OpenMP hangs in the child of one that has used it
                starter = threading.Thread(target=keeper.forked, args=(keeper.keep, theirs, -1))
                starter.start()
                starter.join()

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # the next read shows that it is dead
            self.connection.send_bytes(message)

    def allow(self, cores: int) -> None:
        if cores != self._allowed:
            os.pwrite(self._cores.fileno(), cores.to_bytes(2), 0)
            self._allowed = cores

    def close(self) -> None:
        self.connection.close()
        self._cores.close()


class Pool:
    """No process starts until there is a task."""

    def __init__(self, cores: int) -> None:
        self.cores = self._most_workers = cores
        self.has_begun = False  # to train in its workers
        self._is_wanted, self._spent, self._memory = False, 0.0, math.inf
        self._idle: list[Slot] = []
        self._busy: dict[Connection, tuple[Slot, Order, Task]] = {}
        self._orders: list[Order] = []
        self._awaited: dict[Any, Order | None] = {}  # by each coroutine of `overlapping`
        self._folder: Path | None = None

    def expect(self, studies: int) -> None:
        """Several are seldom short, so the workers may start while they are being checked."""
        if self.cores > 1 and studies > 1 and studies * _STUDY_S >= PATIENCE_S:
            self._is_wanted = True
            self.takes_over(0, 0)

    def takes_over(self, seconds: float, ahead: float) -> bool:
        """Is told of more CPU seconds of training in this process, and of those foreseen. Never waits."""
        self._spent += seconds
        known = self._spent + ahead * (self._spent >= _FORESIGHT_FROM_S)
        self._is_wanted |= known >= PATIENCE_S
        if self._is_wanted and not self.has_begun:
            try:
                self.has_begun = nursery().is_ready or known >= _WORTH_WAITING * PATIENCE_S * self.cores
            except OSError:  # shipping a study will meet it again, and say so
                self.has_begun = True
        return self.has_begun

    def make_room(self, run_bytes: int) -> None:
        """From now on there are no more workers than the memory holds such runs."""
        self._memory = resources.available_memory() if self._memory == math.inf else self._memory
        fitting = int(self._memory // (2 * run_bytes + _IDLE_WORKER_BYTES))
        self._most_workers = max(1, min(self._most_workers, fitting))

    @property
    def folder(self) -> Path:
        """For files that the workers read. Only this user can open it, and it goes even if we are killed."""
        if self._folder is None or not self._folder.is_dir():
            self._folder = Path(tempfile.mkdtemp(dir=nursery().folder))
        return self._folder

    @contextlib.contextmanager
    def serving(self, order: Order) -> Iterator[None]:
        """Leaving the block kills the order's unfinished tasks."""
        self._orders.append(order)
        try:
            yield
        finally:
            self._orders.remove(order)
            for connection in [key for key, (_, its, _) in self._busy.items() if its is order]:
                self._busy.pop(connection)[0].close()

    def wait(self, order: Order) -> None:
        """Until its inbox has something."""
        coroutine = greenlet.getcurrent()
        while not order.inbox:
            if coroutine in self._awaited:
                self._awaited[coroutine] = order
                coroutine.parent.switch()
            else:
                self.step(None)

    def step(self, timeout: float | None) -> None:
        """Hands out tasks, and takes the messages that have come by then."""
        self._hand_out()
        if any(order.inbox for order in self._orders):
            timeout = 0
        for connection in wait(list(self._busy), timeout):
            slot, order, task = self._busy[connection]  # type: ignore[index]
            try:
                is_last, message = keeper.received(slot.connection)
                self._idle += [slot] * is_last
                slot.has_answered = True
            except (EOFError, OSError):
                is_last, message = True, keeper.Died(-signal.SIGKILL) if slot.has_answered else _NO_START
                slot.close()
            if is_last:
                del self._busy[slot.connection]
            order.inbox.append((task, message))
        self._hand_out()

    def overlapping(self, calls: Mapping[str, Callable[[], Value]]) -> dict[str, Value]:
        """Each call goes on whenever the earlier ones wait for workers. An error ends them all."""
        coroutines, values = [greenlet.greenlet(call) for call in calls.values()], {}
        for coroutine in coroutines:
            coroutine.gr_context = contextvars.copy_context()
            self._awaited[coroutine] = None
        try:
            while waiting := [each for each in coroutines if not each.dead]:
                ready = (each for each in waiting if not (order := self._awaited[each]) or order.inbox)
                if (coroutine := next(ready, None)) is not None:
                    values[coroutine] = coroutine.switch()
                    self.step(0)
                else:
                    self.step(None)
        finally:
            for coroutine in coroutines:
                coroutine.throw()
                del self._awaited[coroutine]
        return {name: values[coroutine] for name, coroutine in zip(calls, coroutines, strict=True)}

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _hand_out(self) -> None:
        for order in self._orders:
            try:
                while len(self._busy) < self._most_workers and (task := order.take()) is not None:
                    self._assign(task, order)
            except Exception as error:  # it is the order's own, which another coroutine may be serving
                order.inbox.append((None, error))
        self._share_cores()

    def _share_cores(self) -> None:
        each, extra = divmod(self.cores, len(self._busy) or 1)
        for position, (slot, _, _) in enumerate(self._busy.values()):
            slot.allow(each + (position < extra))

    def _assign(self, task: Task, order: Order) -> None:
        try:
            slot = self._slot_for(task)
        except OSError as error:
            order.inbox.append((task, keeper.Raised(f"{_NO_START.error}: {error}")))
        else:
            self._busy[slot.connection] = slot, order, task
            self._share_cores()
            slot.send(pickle.dumps(task.work))

    def _slot_for(self, task: Task) -> Slot:
        for slot in self._idle[::-1]:  # the latest has most likely seen such a task
            if slot.host is task.host:
                self._idle.remove(slot)
                if not slot.connection.poll():
                    return slot
                slot.close()  # it has died meanwhile
        if len(self._idle) + len(self._busy) >= self._most_workers and self._idle:
            self._idle.pop(0).close()
        return Slot(task)


@contextlib.contextmanager
def pool_of(options: Options, studies: int = 1) -> Iterator[Pool]:
    """The pool of the enclosing block, if there is one."""
    with contextlib.ExitStack() as stack:
        if (pool := _open.get()) is None:
            pool = stack.enter_context(contextlib.closing(Pool(options.cores)))
            stack.callback(_open.reset, _open.set(pool))
        pool.expect(studies if options.device == "cpu" and options.ray is None else 1)
        yield pool
