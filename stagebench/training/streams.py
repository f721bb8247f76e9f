"""Gives each run its own state of the global generators of PyTorch, NumPy and `random`."""

import ctypes
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

_MT19937_BYTES = 4 * (624 + 1)  # its words and its position
_latest: list[Any] = [None, None]  # those bytes, and NumPy's state that went with them


class GlobalState(NamedTuple):
    python: Any
    numpy: Any
    tensors: tuple[tuple[torch.Generator, torch.Tensor], ...]

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        _latest[:] = _numpy_words(), self.numpy
        for generator, state in self.tensors:
            generator.set_state(state)

    def moved_on(self) -> bool:
        """Whether anything has been drawn since."""
        drew = any(not torch.equal(generator.get_state(), state) for generator, state in self.tensors)
        return drew or random.getstate() != self.python or numpy_state() != self.numpy


def torch_generators(device: torch.device) -> tuple[torch.Generator, ...]:
    if device.type == "cuda":
        return torch.default_generator, torch.cuda.default_generators[device.index]
    return (torch.default_generator,)


def capture(device: torch.device) -> GlobalState:
    tensors = tuple((generator, generator.get_state()) for generator in torch_generators(device))
    return GlobalState(random.getstate(), numpy_state(), tensors)


def numpy_state() -> dict[str, Any]:
    """NumPy is slow to give it, and most runs never draw, so the latest is kept."""
    words, (known, state) = _numpy_words(), _latest
    if words is None or words != known or state["has_gauss"]:  # a spare normal is drawn without a new word
        state = np.random.get_state(legacy=False)
        if "key" in state["state"]:  # NumPy reads a list back twenty times as fast as an array
            state["state"]["key"] = state["state"]["key"].tolist()
        _latest[:] = words, state
    return state


def _numpy_words() -> bytes | None:
    generator = np.random.mtrand.get_bit_generator()
    is_default = type(generator) is np.random.MT19937
    return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES) if is_default else None


def seed_all(seed: int, device: torch.device) -> None:
    """torch.manual_seed, which is slow because it visits every kind of device, and its two counterparts."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in torch_generators(device):
        generator.manual_seed(seed)


@dataclass(eq=False)
class Stream:
    """One run's share of the global generators."""

    parked: GlobalState | None = None  # up to date only while another stream is in use


class Streams:
    """Swaps streams in and out of the global generators, only when their user changes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.current: Stream | None = None

    def use(self, stream: Stream | None) -> None:
        if stream is self.current:
            return
        if self.current is not None:
            self.current.parked = capture(self.device)
        if stream is not None and stream.parked is not None:
            stream.parked.restore()
        self.current = stream

    def copy(self, stream: Stream) -> Stream:
        return Stream(capture(self.device) if stream is self.current else stream.parked)

    @contextmanager
    def using(self, stream: Stream | None) -> Iterator[None]:
        previous = self.current
        self.use(stream)
        try:
            yield
        finally:
            self.use(previous)
