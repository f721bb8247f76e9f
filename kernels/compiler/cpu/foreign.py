"""Makes a plan's foreign calls when C++ asks for them. None of the user's Python runs here."""

import ctypes
import threading
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..ir.graph import Graph, Instruction, is_wide
from ..ir.strides import View
from ..ops.foreign import Pullback


class ForeignError(IndexError):
    """PyTorch has raised an error, or given another shape than the plan's. Like a fault, it ends the step."""


class _Frame(threading.local):
    """Each thread has an arena of its own."""

    address = 0
    operands: list[tuple[list[Tensor], list[Tensor]]]  # of each call: its inputs and its outputs
    results: dict[int, list[Tensor]]  # with their graphs, by the call that will differentiate them


class ForeignCalls:
    def __init__(self, graph: Graph, offsets: dict[int, int]) -> None:
        """`graph` is in the order of execution, and `offsets` place its buffers in the arena."""
        self._calls = [each for each in graph.instructions if each.op == "foreign"]
        self._functions = [each.attribute("function") for each in self._calls]
        self._buffers, self._offsets, self._frame = graph.buffers, offsets, _Frame()
        self._pullbacks = _pullbacks(self._calls)
        self._forwards = {pullback: forward for forward, pullback in self._pullbacks.items()}

    def __call__(self, number: int, address: int) -> None:
        frame, function, enabled = self._frame, self._functions[number], torch.is_grad_enabled()
        if frame.address != address:
            frame.operands = [self._operands(each, address) for each in range(len(self._calls))]
            frame.address, frame.results = address, {}
        inputs, outputs = frame.operands[number]
        try:
            torch._C._set_grad_enabled(number in self._pullbacks)
            if number in self._forwards:
                primals, kept = frame.operands[self._forwards[number]][0], frame.results.pop(number)
                results = function.through(primals, kept, inputs[len(primals) :], again=False)
            else:
                results = function(inputs)
            if number in self._pullbacks:
                frame.results[self._pullbacks[number]] = results
                torch._C._set_grad_enabled(False)
            for output, result in zip(outputs, results, strict=True):
                if result.shape != output.shape:
                    raise ValueError("a result's shape depends on the data")
                output.copy_(result)
        except Exception as error:
            raise ForeignError(str(error)) from None
        finally:
            torch._C._set_grad_enabled(enabled)

    def _operands(self, number: int, address: int) -> tuple[list[Tensor], list[Tensor]]:
        call = self._calls[number]
        inputs, outputs = (
            [self._tensor(view, address) for view in side] for side in (call.reads, call.writes)
        )
        if number in self._pullbacks:
            for tensor, wanted in zip(inputs, self._functions[self._pullbacks[number]].wanted, strict=True):
                tensor.requires_grad_(wanted)
        return inputs, outputs

    def _tensor(self, view: View, address: int) -> Tensor:
        """With a storage of its own, so that autograd does not take a write to another for a change."""
        buffer = self._buffers[view.buffer]
        dtype = torch.int64 if is_wide(buffer.dtype) else torch.float32
        if not view.size:
            return torch.empty(view.shape, dtype=dtype, device="cpu")
        start = address + 4 * self._offsets[view.buffer] + view.offset * dtype.itemsize
        memory = (ctypes.c_char * ((buffer.size - view.offset) * dtype.itemsize)).from_address(start)
        return torch.frombuffer(memory, dtype=dtype).as_strided(view.shape, view.strides).detach()


def _pullbacks(calls: Sequence[Instruction]) -> dict[int, int]:
    """For a call, a later one that differentiates it, and so need not repeat it."""
    latest, found = dict[Hashable, int](), dict[int, int]()
    for number, call in enumerate(calls):
        function = call.attribute("function")
        if isinstance(function, Pullback):
            forward = latest.pop((function.forward, call.inputs[: len(function.wanted)]), None)
            if forward is not None:
                found[forward] = number
                continue
        latest[function, call.inputs] = number
    return found
