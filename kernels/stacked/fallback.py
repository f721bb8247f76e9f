"""A fast path that only a GPU takes is used once it has matched the plain one there."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from ..closeness import is_close, norm
from ..errors import Unsupported

_TOLERANCE = 1e-4  # of a tensor's norm

_announce: ContextVar[Callable[[str], None]] = ContextVar("announce", default=lambda line: None)
_faults: dict[Hashable, str] = {}


@contextmanager
def announcing(announce: Callable[[str], None]) -> Iterator[None]:
    token = _announce.set(announce)
    try:
        yield
    finally:
        _announce.reset(token)


def fall_back(name: str, cause: Exception | str) -> None:
    _announce.get()(f"training without {name}, which is slower: {_first_line(cause)}")


def works(name: str, variant: Hashable, compare: Callable[[], None]) -> bool:
    """Whether `compare`, which is called once for each variant, raised nothing."""
    if (name, variant) not in _faults:
        try:
            with torch._C.DisableTorchFunction():
                compare()
            _faults[name, variant] = ""
        except Exception as error:  # from a compiler, a driver or a missing package
            _faults[name, variant] = _first_line(error)
    if fault := _faults[name, variant]:
        fall_back(name, fault)
    return not fault


def require_close(found: Iterable[Tensor], expected: Iterable[Tensor]) -> None:
    for ours, plain in zip(found, expected, strict=True):
        ours, plain = ours.detach().cpu(), plain.detach().cpu()
        if not is_close(ours, plain, _TOLERANCE * norm(plain) * plain.is_floating_point()):
            raise Unsupported("its result differs from PyTorch's")


def _first_line(cause: Exception | str) -> str:
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
