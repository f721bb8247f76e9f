"""Tells in seconds whether a training idea beats a tuned baseline."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stagebench.version import __version__ as __version__

if TYPE_CHECKING:  # `as` marks a re-export
    from stagebench.gain import Cyclic as Cyclic
    from stagebench.gain import Dihedral as Dihedral
    from stagebench.gain import GainGraph as GainGraph
    from stagebench.study import Arm as Arm
    from stagebench.study import Signature as Signature
    from stagebench.study import Study as Study
    from stagebench.tracks.own import track_from_arrays as track_from_arrays
    from stagebench.tracks.own import track_from_file as track_from_file
    from stagebench.tracks.own import track_from_function as track_from_function
    from stagebench.tracks.real import diabetes_track as diabetes_track
    from stagebench.tracks.real import digits_track as digits_track
    from stagebench.tracks.text import text_track as text_track
    from stagebench.tracks.track import Splits as Splits
    from stagebench.tracks.track import Track as Track
    from stagebench.training.api import train as train
    from stagebench.training.handle import Handle as Handle
    from stagebench.training.handle import Run as Run
    from stagebench_kernels.attention import Pattern as Pattern
    from stagebench_kernels.attention import SparseSelfAttention as SparseSelfAttention
    from stagebench_kernels.attention import sparse_attention as sparse_attention
    from stagebench_kernels.errors import InputError as InputError
    from stagebench_kernels.permutation import permutation_test as permutation_test

# The public interface: name -> the module that defines it. Loaded on first use, since most need torch.
_EXPORTS = {
    "Arm": "stagebench.study",
    "Cyclic": "stagebench.gain",
    "Dihedral": "stagebench.gain",
    "GainGraph": "stagebench.gain",
    "Handle": "stagebench.training.handle",
    "InputError": "stagebench_kernels.errors",
    "Pattern": "stagebench_kernels.attention",
    "Run": "stagebench.training.handle",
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
    "train": "stagebench.training.api",
}

__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'stagebench' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_EXPORTS[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
