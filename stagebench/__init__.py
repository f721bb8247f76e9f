"""Tells in seconds whether a training idea beats a tuned baseline."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# The public interface: name -> the module that defines it. Loaded on first use, since most need torch.
_EXPORTS = {
    "Arm": "stagebench.study",
    "Cyclic": "stagebench.gain",
    "Dihedral": "stagebench.gain",
    "GainGraph": "stagebench.gain",
    "Handle": "stagebench_kernels.training.handle",
    "InputError": "stagebench_kernels.errors",
    "Pattern": "stagebench_kernels.attention",
    "Run": "stagebench_kernels.training.handle",
    "Signature": "stagebench.study",
    "SparseSelfAttention": "stagebench_kernels.attention",
    "Splits": "stagebench.tracks.track",
    "Study": "stagebench.study",
    "Track": "stagebench.tracks.track",
    "diabetes_track": "stagebench.tracks.real",
    "digits_track": "stagebench.tracks.real",
    "permutation_test": "stagebench_kernels.permutation",
    "sparse_attention": "stagebench_kernels.attention",
    "text_track": "stagebench.tracks.text",
    "track_from_arrays": "stagebench.tracks.own",
    "track_from_file": "stagebench.tracks.own",
    "track_from_function": "stagebench.tracks.own",
    "train": "stagebench_kernels.training.api",
}

__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'stagebench' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_EXPORTS[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
