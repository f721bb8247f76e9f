"""Takes a stack's steps by replaying CUDA graphs, each checked against a step that is not captured."""

import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ..closeness import distance, is_close, norm
from .fallback import fall_back

Step = Callable[[], None]

_STEPS_BEFORE_CAPTURE = 4  # a stack that takes no more would not repay it
_TOLERANCE = 0.01  # of what a step changes: sums by atomics vary, and Adam amplifies that
_ROUNDING = 1e-6
_STREAMS = 32  # in PyTorch's pool

_broken: list[torch.cuda.CUDAGraph] = []  # torch 2.11's allocator of pinned memory goes on referring to them


class _Lease:
    """A stream that no other stack captures on while these graphs live.

    From torch 2.13, the end of any graph frees the cuBLAS workspace of the stream that it was captured on.
    """

    def __init__(self, free: list[torch.cuda.Stream]) -> None:
        self.stream = free.pop()
        weakref.finalize(self, free.append, self.stream)


class Graphs:
    def __init__(self, device: torch.device, written: list[Tensor]) -> None:
        """`written` is all that a step leaves behind. Steps share their other memory."""
        self._device = device
        self._written = written
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._checked: set[Hashable] = set()
        self._waited: set[Hashable] = set()
        self._lease: _Lease | None = None
        self._steps = 0
        self._abandoned = False

    def take(self, kind: Hashable, step: Step) -> None:
        """Takes one step. Those of one kind make the same launches."""
        self._steps += 1
        if kind in self._checked:
            self._graphs[kind].replay()
        elif self._abandoned or self._steps <= _STEPS_BEFORE_CAPTURE:
            step()
        elif kind in self._graphs:  # at a later step than its capture, which shows what was frozen in it
            self._check(kind, step)
        else:
            self._take_and_capture(kind, step)

    def abandon(self, cause: Exception | str) -> None:
        self._abandoned = True
        self._checked.clear()
        self._graphs.clear()
        fall_back("a CUDA graph", cause)

    def _take_and_capture(self, kind: Hashable, step: Step) -> None:
        if self._lease is None:
            if not (free := _free_streams(self._device)):
                gc.collect()  # a cycle may hold a stack that has ended
            if not free:
                self.abandon(f"{_STREAMS} other stacks have one")
                return step()
            self._lease = _Lease(free)
        with _on_side_stream(self._device, self._lease.stream):
            # A wait would break the capture half way. A first one is forgiven, as it may fill a cache.
            if _waits_for_the_host(step):
                if kind in self._waited:
                    self.abandon("the step waits for the GPU, or uploads to it")
                self._waited.add(kind)
                return
            try:
                self._graphs[kind] = self._capture(step)
            except Exception as error:
                self.abandon(error)

    def _capture(self, step: Step) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        vars(graph)["lease"] = self._lease
        pool = next((each.pool() for each in self._graphs.values()), torch.cuda.graph_pool_handle())
        generator = torch.cuda.default_generators[self._device.index]
        spare, collects = generator.clone_state(), gc.isenabled()
        gc.disable()  # to destroy an older graph meanwhile would break the capture
        try:
            with torch.cuda.graph(graph, pool, torch.cuda.current_stream(), "thread_local"):
                step()
        except Exception:
            generator.graphsafe_set_state(spare)  # a broken capture leaves its state refusing to draw
            if _leave_pool(self._device, pool):
                _broken.append(graph)
            raise
        finally:
            if collects:
                gc.enable()
        return graph

    def _check(self, kind: Hashable, step: Step) -> None:
        before = [tensor.clone() for tensor in self._written]
        step()
        expected = [tensor.clone() for tensor in self._written]
        torch._foreach_copy_(self._written, before)
        try:
            self._graphs[kind].replay()
            if all(map(_agree, self._written, expected, before)):
                self._checked.add(kind)
            else:
                self.abandon("its replay differs from the step")
        except RuntimeError as error:
            self.abandon(error)
        torch._foreach_copy_(self._written, expected)


def _leave_pool(device: torch.device, pool: Any) -> bool:
    """Whether a failed capture had left the allocator in its pool, as in torch 2.11."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
        return True
    return False


def _agree(found: Tensor, expected: Tensor, before: Tensor) -> bool:
    """Row by row, so that a run that explodes does not hide the others."""
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    found, expected, before = (each.nan_to_num(0, 0, 0) for each in (found, expected, before))
    allowed = _TOLERANCE * distance(expected, before, by_row=True) + _ROUNDING * norm(expected, by_row=True)
    return is_close(found, expected, allowed, by_row=True)


def _waits_for_the_host(step: Step) -> bool:
    """Takes the step."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(each.message) for each in caught or ())


@contextmanager
def _on_side_stream(device: torch.device, side: torch.cuda.Stream) -> Iterator[None]:
    """The default stream cannot be captured. The step before a capture gives cuBLAS a workspace here."""
    main = torch.cuda.current_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@functools.cache
def _free_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return list({torch.cuda.Stream(device) for _ in range(_STREAMS)})
