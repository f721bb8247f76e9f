"""Gives each buffer a place in the arena, reusing the memory of those that are no longer needed."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass

from .slicing import Scheduled

_LINE = 16  # floats in a cache line


@dataclass(frozen=True)
class Arena:
    offsets: dict[int, int]
    one_slice: set[int]  # buffers that every slice reuses, since they never leave their stage
    size: int
    slice_floats: int  # the most that those take at any moment


def _padded(size: int) -> int:
    """An odd number of lines, so that buffers of equal size do not meet in the same cache sets."""
    return (-(-size // _LINE) | 1) * _LINE


def lay_out(
    stages: list[list[Scheduled]], slices: int, sizes: list[int], inputs: Set[int], results: Set[int]
) -> Arena:
    """`inputs` stay for the whole step and beyond; `results` from their making to its end."""
    uses: dict[int, list[tuple[int, range | None, bool]]] = defaultdict(list)  # position, loop, local
    end = 0
    for stage in stages:
        loop = range(end, end + len(stage)) if stage[0].sliced else None
        for each in stage:
            for access in each.present():
                uses[access.view.buffer].append((end, loop, access.local))
            end += 1

    one_slice, lives = set(), dict.fromkeys(sorted(inputs), (-1, end))
    for buffer, places in uses.items():
        if buffer in inputs:
            continue
        (first, first_loop, _), (last, last_loop, _) = places[0], places[-1]
        if buffer not in results and first_loop == last_loop and all(local for _, _, local in places):
            one_slice.add(buffer)
        else:
            first, last = first_loop[0] if first_loop else first, last_loop[-1] if last_loop else last
        lives[buffer] = first, end if buffer in results else last

    offsets: dict[int, int] = {}
    alive: list[tuple[int, int, int]] = []  # offset, size, buffer; by offset
    size = slice_floats = 0
    for buffer, (first, _) in sorted(lives.items(), key=lambda item: item[1][0]):
        alive = [entry for entry in alive if lives[entry[2]][1] >= first]
        wanted = _padded(sizes[buffer] // slices if buffer in one_slice else sizes[buffer])
        offset = 0
        for start, taken, _ in alive:
            if start - offset >= wanted:
                break
            offset = start + taken
        offsets[buffer] = offset
        alive = sorted([*alive, (offset, wanted, buffer)])
        size = max(size, offset + wanted)
        slice_floats = max(slice_floats, sum(taken for _, taken, each in alive if each in one_slice))
    return Arena(offsets, one_slice, size, slice_floats)
