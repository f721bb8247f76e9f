"""Gives each call of a study's functions its own random stream, so that their order changes no result."""

import contextlib
from collections.abc import Iterator

from stagebench.training.process import borrowed, resolve_device
from stagebench.training.state import derive_key
from stagebench.training.streams import Streams, seed_all


@contextlib.contextmanager
def seeded(seed: int, purpose: str, device: str = "cpu") -> Iterator[None]:
    """Seeds the global generators of PyTorch, NumPy and Python for the block, and restores them after it.

    The block has gradients enabled and one thread, since PyTorch's rounding varies with their number.
    """
    streams = Streams(resolve_device(device))
    with borrowed(streams, threads=1):
        seed_all(derive_key(seed, purpose), streams.device)
        yield
