"""Memory for the CPU kernel's results.

malloc hands large freed blocks back to the system, and faulting them in again on every call takes longer than
the kernel does. So a block is kept when the last tensor on it dies, and serves the next result of its size.
"""

import math
from collections import deque
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

SMALLEST_BYTES, LARGEST_BYTES = 1 << 20, 1 << 26
MOST_IDLE_BLOCKS = 8


class _Lease(np.ndarray):
    """A view of a block, which PyTorch holds for as long as the storage lives."""

    # The newest last. __del__ may interrupt any line, so there is no lock: whoever pops a block owns it.
    idle: ClassVar[deque[np.ndarray]] = deque(maxlen=MOST_IDLE_BLOCKS)

    def __del__(self) -> None:
        self.idle.append(self.base)  # type: ignore[arg-type]


def empty(like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """As like.new_empty_strided, in fp32 or fp64, for strides that leave no gaps."""
    width = like.element_size()
    size = math.prod(shape) * width
    if not SMALLEST_BYTES <= size <= LARGEST_BYTES:
        return like.new_empty_strided(shape, strides)
    return torch.from_numpy(_Lease(shape, f"f{width}", _take(size), 0, [width * each for each in strides]))


def release() -> None:
    """Frees the idle blocks."""
    _Lease.idle.clear()


def _take(size: int) -> np.ndarray:
    idle = _Lease.idle
    try:
        for _ in range(len(idle)):
            block = idle.pop()
            if len(block) == size:
                return block
            idle.appendleft(block)
    except IndexError:  # another thread took the last one
        pass
    return torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
