"""A track's data, seed by seed."""

import functools
from collections.abc import Callable

from stagebench.runner.mistakes import blame
from stagebench.runner.randomness import seeded
from stagebench.tracks.track import Splits, Track
from stagebench_kernels.errors import InputError

DataOf = Callable[[int], Splits]

_SEEDS_KEPT = 16  # enough for all arms to share the default seeds and the tuning seeds


def data_of(track: Track) -> DataOf:
    return functools.lru_cache(_SEEDS_KEPT)(functools.partial(make_data, track))


def make_data(track: Track, seed: int) -> Splits:
    if isinstance(track.data, Splits):
        return track.data
    with blame(f"the data of track {track.name!r}", track.data), seeded(seed, "data"):
        splits = track.data(seed)
        if not isinstance(splits, Splits):
            raise InputError(f"expected Splits(train, validation, test), but got a {type(splits).__name__}")
    return splits
