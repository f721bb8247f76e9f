"""Tells in seconds whether a training idea beats a tuned baseline."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stagebench.version import __version__ as __version__

if TYPE_CHECKING:  # `as` marks a re-export
    from stagebench.campaigns.campaign import Campaign as Campaign
    from stagebench.gain import Cyclic as Cyclic
    from stagebench.gain import Dihedral as Dihedral
    from stagebench.gain import GainGraph as GainGraph
    from stagebench.grids import Range as Range
    from stagebench.study import Arm as Arm
    from stagebench.study import Signature as Signature
    from stagebench.study import Study as Study
    from stagebench.study import Suite as Suite
    from stagebench.tracks.datasets import track_from_dataset as track_from_dataset
    from stagebench.tracks.graph_data import graph_track as graph_track
    from stagebench.tracks.images import image_track as image_track
    from stagebench.tracks.language import language_track as language_track
    from stagebench.tracks.mnist1d import mnist1d_track as mnist1d_track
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
    from stagebench.workloads.ladder import ladder as ladder
    from stagebench.workloads.standard import standard_suite as standard_suite
    from stagebench_kernels.attention import Pattern as Pattern
    from stagebench_kernels.attention import SparseSelfAttention as SparseSelfAttention
    from stagebench_kernels.attention import sparse_attention as sparse_attention
    from stagebench_kernels.errors import InputError as InputError
    from stagebench_kernels.permutation import permutation_test as permutation_test

# The public interface, by the module that defines it. Loaded on first use, since most need torch.
_BY_MODULE = {
    "stagebench.campaigns.campaign": ("Campaign",),
    "stagebench.gain": ("Cyclic", "Dihedral", "GainGraph"),
    "stagebench.grids": ("Range",),
    "stagebench.study": ("Arm", "Signature", "Study", "Suite"),
    "stagebench.tracks.datasets": ("track_from_dataset",),
    "stagebench.tracks.graph_data": ("graph_track",),
    "stagebench.tracks.images": ("image_track",),
    "stagebench.tracks.language": ("language_track",),
    "stagebench.tracks.mnist1d": ("mnist1d_track",),
    "stagebench.tracks.own": ("track_from_arrays", "track_from_file", "track_from_function"),
    "stagebench.tracks.real": ("diabetes_track", "digits_track"),
    "stagebench.tracks.text": ("text_track",),
    "stagebench.tracks.track": ("Splits", "Track"),
    "stagebench.training.api": ("train",),
    "stagebench.training.handle": ("Handle", "Run"),
    "stagebench.workloads.ladder": ("ladder",),
    "stagebench.workloads.standard": ("standard_suite",),
    "stagebench_kernels.attention": ("Pattern", "SparseSelfAttention", "sparse_attention"),
    "stagebench_kernels.errors": ("InputError",),
    "stagebench_kernels.permutation": ("permutation_test",),
}
_EXPORTS = {name: module for module, names in _BY_MODULE.items() for name in names}

__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'stagebench' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_EXPORTS[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
