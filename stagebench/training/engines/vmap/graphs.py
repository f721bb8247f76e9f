"""Takes a stack's steps by replaying CUDA graphs, each checked against a step that is not captured."""

import functools
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from stagebench.training.engines.vmap.fallback import fall_back

Step = Callable[[], None]

_STEPS_BEFORE_CAPTURE = 4  # a stack that takes no more would not repay it
_TOLERANCE = 0.01  # of what a step changes: sums by atomics vary, and Adam amplifies that
_ROUNDING = 1e-6


class Graphs:
    def __init__(self, device: torch.device, written: list[Tensor]) -> None:
        """`written` is all that a step leaves behind. Steps share their other memory."""
        self._device = device
        self._written = written
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._checked: set[Hashable] = set()
        self._waited: set[Hashable] = set()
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
        with _on_side_stream(self._device):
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
        graph, pool = torch.cuda.CUDAGraph(), next((each.pool() for each in self._graphs.values()), None)
        generator = torch.cuda.default_generators[self._device.index]
        spare, collects = generator.clone_state(), gc.isenabled()
        gc.disable()  # to destroy an older graph meanwhile would break the capture
        try:
            with torch.cuda.graph(graph, pool, torch.cuda.current_stream(), "thread_local"):
                step()
        except Exception:
            generator.graphsafe_set_state(spare)  # a broken capture leaves its state refusing to draw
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


def _agree(found: Tensor, expected: Tensor, before: Tensor) -> bool:
    """Row by row, so that a run that explodes does not hide the others."""
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    found, expected, before = (
        each[..., None].flatten(1).double().nan_to_num(0, 0, 0) for each in (found, expected, before)
    )
    error, change, size = (each.norm(dim=1) for each in (found - expected, expected - before, expected))
    return bool((error <= _TOLERANCE * change + _ROUNDING * size).all())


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
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured. The step before a capture gives cuBLAS a workspace here."""
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
