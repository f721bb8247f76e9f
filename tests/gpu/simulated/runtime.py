"""The part of torch.cuda that training uses. A graph repeats its launches on the same memory."""

import sys
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch

from stagebench import user_code
from stagebench.training.engines.vmap.window import Window
from stagebench_kernels.stacked.batching.draws import Draws
from tests.gpu.simulated.device import Capture, Runtime


class Stream:
    cuda_stream = 0

    current = None

    def __init__(self, device=None):
        self.workspace = object()  # cuBLAS's

    def wait_stream(self, other):
        pass


class Graph:
    def pool(self):
        return 0, 1

    def __del__(self):
        """As from torch 2.13 on."""
        if hasattr(self, "stream"):
            self.stream.workspace = object()

    def replay(self):
        assert self.workspace is self.stream.workspace, "the graph uses a workspace that has been freed"
        with torch.no_grad():
            for kernel in self.launches:
                kernel()


@contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    capture = Runtime.capture = Capture()
    try:
        yield
    finally:
        Runtime.capture = None
        for tensor, values in reversed(capture.undo):
            tensor.copy_(values)
    graph.launches, graph.stream, graph.workspace = capture.launches, stream, stream.workspace


@contextmanager
def on_stream(stream):
    before, Stream.current = Stream.current, stream
    try:
        yield
    finally:
        Stream.current = before


def _end_pool(device, pool):
    raise RuntimeError("endAllocatePool: not currently recording to mempool_id")


class Generator(torch.Generator):
    def clone_state(self):
        return self.get_state()

    def graphsafe_set_state(self, state):
        self.set_state(state)


def _cpu_generators(draws, real=Draws._generators, generator=torch.Generator):
    with mock.patch.object(torch, "Generator", lambda device: generator()):
        return real(draws)


def _with_a_spare_row(window, *arguments, real=Window.__init__):
    """A capture here computes, and then takes that back. So it needs a valid row after the last step's."""
    real(window, *arguments)
    window.length -= 1


def install():
    Runtime.generator = Generator()
    vars(torch.cuda).update(
        {name: lambda *_: None for name in ("init", "_lazy_init", "synchronize", "manual_seed_all")},
        **{name: type(name, (nullcontext,), {}) for name in ("device", "device_of")},
        **{name: lambda *_: 0 for name in ("current_device", "memory_reserved", "memory_allocated")},
        is_available=lambda: True,
        is_current_stream_capturing=lambda: Runtime.capture is not None,
        device_count=lambda: 1,
        get_device_name=lambda *_: "simulated",
        mem_get_info=lambda *_: (1 << 32, 1 << 32),
        default_generators=(Runtime.generator,),
        get_sync_debug_mode=lambda: Runtime.sync_debug_mode,
        set_sync_debug_mode=lambda mode: setattr(Runtime, "sync_debug_mode", mode),
        current_stream=lambda *_: Stream.current or Stream(),
        stream=on_stream,
        graph_pool_handle=lambda: (0, 1),
        Stream=Stream,
        CUDAGraph=Graph,
        graph=capturing,
    )
    torch._C._cuda_endAllocateToPool = _end_pool
    Draws._generators, Window.__init__ = _cpu_generators, _with_a_spare_row
    # To the guard, the simulator's state is no part of a user's step.
    user_code._LIBRARIES += (sys.modules[__name__].__package__,)
    warnings.filterwarnings("ignore", "PyTorch was compiled without cuDNN")
