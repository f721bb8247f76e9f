"""The data of each seed."""

from collections.abc import Callable

from stagebench.runner.blame import blame
from stagebench.tracks.track import Splits, Track
from stagebench.training.interface import seeded
from stagebench_kernels.errors import InputError

DataOf = Callable[[int], Splits]

_SEEDS_KEPT = 16  # at any size: enough for all arms to share the default seeds and the tuning seeds
_BYTES_KEPT = 1 << 27


def data_of(track: Track) -> DataOf:
    """Keeps the data of the seeds that were last asked for."""
    kept: dict[int, Splits] = {}

    def data(seed: int) -> Splits:
        splits = kept[seed] = kept.pop(seed) if seed in kept else make_data(track, seed)
        if len(kept) > _SEEDS_KEPT and len(kept) * _bytes(splits) > _BYTES_KEPT:
            del kept[next(iter(kept))]
        return splits

    return data


def _bytes(splits: Splits) -> int:
    return sum(column.nbytes for column in (*splits.train, *splits.validation, *splits.test))


def make_data(track: Track, seed: int) -> Splits:
    if isinstance(track.data, Splits):
        return track.data
    with blame(f"the data of track {track.name!r}", track.data), seeded(seed, "data"):
        splits = track.data(seed)
        if not isinstance(splits, Splits):
            raise InputError(f"expected Splits(train, validation, test), but got a {type(splits).__name__}")
    return splits
