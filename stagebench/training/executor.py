"""Runs each run's Python as a coroutine on the calling thread, and the heavy work beside or between them.

A run waits in one of two ways: for a call on the thread pool (native), or for its turn in a stack (vmap).
"""

import contextvars
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import greenlet
import torch

from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.process import Streams, torch_threads

LARGEST_WAVE = 256
_LARGE_MODEL = 1 << 18  # parameters
_LARGEST_STACK_BYTES = 1 << 28  # on a CPU, larger stacks only fall out of the caches

Serve = Callable[[list[Any]], list[Any]]  # requests -> their results


class Entangled(BaseException):
    """Another run changed Python state that this one reads, so runs cannot take turns."""


class Indivisible(BaseException):
    """The runs would train in a stack, whose size changes their rounding, and not all of them are here."""


@dataclass(frozen=True)
class Share:
    """A job as one of many that processes may divide. PyTorch gets one thread, since more round otherwise."""

    runs: int  # of the whole, whose size decides between vmap and eager
    is_whole: bool = True
    cores: Callable[[], int] | None = None  # how many the process may use just now, beyond the job's threads


@dataclass(eq=False)
class Task:
    coroutine: Any
    seconds: float = 0.0  # its own Python, its calls on the pool and its share of each stack
    bytes: int = 0  # its working memory, once known


class Executor:
    def __init__(
        self,
        threads: int,
        streams: Streams,
        memory: int,
        shared: Callable[[], Snapshot],
        share: Share | None = None,
    ) -> None:
        """`shared()` takes a snapshot of the Python state that the runs have in common."""
        self._take_shared = shared
        self.shared = self._settled = shared()  # the second is as the latest finished run left it
        self._out_of_turn = False  # whether a run has changed it before an earlier run had finished
        self.entangled = ""  # names the shared state that a run has changed
        self.stop = threading.Event()
        self.alone = False  # one run at a time, each to its end, as on the eager engine
        self._waits = True
        self.task: Task  # the one that is running
        self.threads = threads
        self.torch_threads = 1 if share else threads
        self._share = share
        self.streams = streams
        self._memory = memory // 2
        cpu = streams.device.type == "cpu"
        self._stack_memory = min(self._memory, _LARGEST_STACK_BYTES) if cpu else self._memory
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="stagebench")
        self._tasks: list[Task] = []  # in the order of the jobs
        self._ready: deque[tuple[Task, Any]] = deque()
        self._returned: queue.SimpleQueue[tuple[Task, Any]] = queue.SimpleQueue()
        self._on_pool = 0
        self._sharing = threads  # the runs among which the cores are shared
        self._lent = 0  # cores that work for a run beside its own
        self._lending = threading.Lock()
        self._stacks: dict[tuple[Serve, Hashable], list[tuple[Task, Any]]] = {}

    def run(self, bodies: Iterator[Callable[[], Any]]) -> Iterator[tuple[Any, float]]:
        """Yields what each body returns, and the seconds that it took, in the order that they finish."""
        body = next(bodies, None)
        while body is not None or self._tasks:
            starts = body is not None and not self._ready and self._has_room()
            self._sharing = self.threads if starts else len(self._tasks)
            if self._ready:
                task, answer = self._ready.popleft()
            # Before the returned runs, or the pool would stand empty while a wave of them is scored.
            elif starts:
                task, answer = Task(greenlet.greenlet(lambda _, body=body: body())), None
                task.coroutine.gr_context = contextvars.copy_context()  # or it would start with none
                self._tasks.append(task)
                if (body := next(bodies, None)) is None or self.alone:
                    self._sharing = len(self._tasks)
            elif self._stacks and self._returned.empty():
                self._serve_stacks()
                continue
            else:
                task, answer = self._take_returned()
            result = self._resume(task, answer)
            if task.coroutine.dead:
                if len(self._tasks) > 1:
                    self._check_shared()
                self._tasks.remove(task)
                self.streams.current = None  # nobody will draw from it again
                yield result, task.seconds
                # The caller may have changed shared state too, as it scored the run.
                name = self.entangled if self.alone else self.shared.change()
                if name and self._tasks:
                    raise Entangled(name)
                self.shared = self._settled = self._take_shared() if name and not self.alone else self.shared

    def close(self) -> None:
        """Stops the pool and unwinds the unfinished runs."""
        self.stop.set()
        self._pool.shutdown(cancel_futures=True)
        for task in self._tasks:
            if not task.coroutine.dead:
                task.coroutine.parent = greenlet.getcurrent()
                task.coroutine.throw()
        if self._out_of_turn:
            self._settled.restore()

    @property
    def takes_turns(self) -> bool:
        """Whether other runs go on while this one waits."""
        return self._waits and not self.alone

    def go_alone(self, name: str) -> None:
        """This run changes shared state. It goes on to its end, and the others start again after it."""
        if not self.alone:
            self.alone, self.entangled, self._sharing = True, name, 1

    @contextmanager
    def without_waiting(self) -> Iterator[None]:
        """Inside, the work is done at once, on this thread and in a stack of one."""
        waits, self._waits = self._waits, False
        try:
            yield
        finally:
            self._waits = waits

    def offload(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function that releases the GIL on the pool, and lets other runs go on meanwhile."""
        if not self._waits:
            return function(*arguments)
        if not self._may_wait():
            return self._call_alone(function, *arguments)
        task = self.task

        def call() -> None:
            start = time.perf_counter()
            try:
                answer = function(*arguments)
            except BaseException as error:
                answer = error
            self._returned.put((task, (answer, time.perf_counter() - start)))

        self._pool.submit(call)
        self._on_pool += 1
        return self._suspend()

    @contextmanager
    def cores(self, useful: int) -> Iterator[int]:
        """How many threads a call may use: its own, and a share of those that no run has. For any thread."""
        if self._share and self._share.cores:
            yield min(useful, self._share.cores())
            return
        with self._lending:
            helpers = helpers_for(useful, self._sharing, self.threads, self._lent)
            self._lent += helpers
        try:
            yield 1 + helpers
        finally:
            with self._lending:
                self._lent -= helpers

    def checking(self, model: torch.nn.Module) -> AbstractContextManager[None]:
        """PyTorch gets a run's share of the idle cores, for a check that leaves no numbers behind."""
        share = 1 + helpers_for(self.threads, self._sharing, self.threads, self._lent)
        gains = share > torch.get_num_threads() and sum(map(torch.numel, model.parameters())) >= _LARGE_MODEL
        return torch_threads(share if gains else None)

    def stack(self, serve: Serve, key: Hashable, request: Any) -> Any:
        """Waits until no run can go on; `serve` then answers all requests with this key in one call."""
        if self._share and not self._share.is_whole:
            raise Indivisible
        if not self._may_wait():
            return _unwrap(serve([request])[0])
        self._stacks.setdefault((serve, key), []).append((self.task, request))
        return self._suspend()

    def _call_alone(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Still on the pool, so that this thread can answer Ctrl-C. That ends the job, even if caught."""
        try:
            if self.stop.is_set():
                raise KeyboardInterrupt
            return self._pool.submit(function, *arguments).result()
        except KeyboardInterrupt:
            self.stop.set()
            raise

    def _may_wait(self) -> bool:
        if self.takes_turns:
            self._check_shared()
        return self.takes_turns

    def _check_shared(self) -> None:
        """Before other runs go on. They must find shared state as a loop over the runs would leave it."""
        if self.alone or not (name := self.shared.change()):
            return
        if len(self._tasks) == 1 and self.shared is self._settled:
            self.shared = self._take_shared()  # it may only have filled a cache, and no other run has begun
        elif self.task is self._tasks[0]:
            self.go_alone(name)
        else:
            self._out_of_turn = True  # so `close` takes the change back, and all start again in order
            raise Entangled(name)

    def _has_room(self) -> bool:
        if not self._tasks:
            return True
        sizes = [task.bytes for task in self._tasks]
        fits = sum(sizes) + max(sizes) <= (self._stack_memory if self._stacks else self._memory)
        # A thread that finishes finds its next call queued, even while this one is busy with a set-up.
        return fits and not self.alone and self._on_pool < 2 * self.threads and len(sizes) < LARGEST_WAVE

    def _take_returned(self) -> tuple[Task, Any]:
        task, (answer, seconds) = self._returned.get()
        self._on_pool -= 1
        task.seconds += seconds
        return task, answer

    def _serve_stacks(self) -> None:
        stacks, self._stacks = self._stacks, {}
        for (serve, _), members in stacks.items():
            start = time.perf_counter()
            answers = serve([request for _, request in members])
            share = (time.perf_counter() - start) / len(members)
            for (task, _), answer in zip(members, answers, strict=True):
                task.seconds += share
                self._ready.append((task, answer))

    def _resume(self, task: Task, answer: Any) -> Any:
        self.task = task
        task.coroutine.parent = greenlet.getcurrent()
        start = time.perf_counter()
        result = task.coroutine.switch(answer)
        task.seconds += time.perf_counter() - start
        return result

    def _suspend(self) -> Any:
        # Coroutines share the thread's gradient mode and the process's generators.
        stream, gradients = self.streams.current, torch.is_grad_enabled()
        torch.set_grad_enabled(True)
        answer = self.task.coroutine.parent.switch(None)
        torch.set_grad_enabled(gradients)
        self.streams.use(stream)
        return _unwrap(answer)


def helpers_for(useful: int, runs: int, cores: int, lent: int) -> int:
    idle = cores - runs
    return max(min(useful - 1, -(-idle // max(runs, 1)), idle - lent), 0)


def _unwrap(answer: Any) -> Any:
    if isinstance(answer, BaseException):
        raise answer
    return answer
