"""Refuses data that would not fit in memory, before it is read."""

from rich.filesize import decimal

from stagebench_kernels import resources
from stagebench_kernels.errors import InputError

_COPIES = 2  # the track's own, and one while it is cut, digested or scored


def require_memory(what: str, size: int, advice: str) -> None:
    """`size` is the bytes that the track's tensors will have."""
    if _COPIES * size > (available := resources.available_memory()):
        raise InputError(
            f"{what} would need about {decimal(_COPIES * size)} of memory, and {decimal(available)} is "
            f"available: {advice}"
        )
