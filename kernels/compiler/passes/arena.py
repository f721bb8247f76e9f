"""Gives each buffer a place in the arena, reusing the memory of those that are no longer needed."""

import heapq
from bisect import bisect_left, insort
from collections import defaultdict
from typing import NamedTuple

from ..ir.graph import Graph
from .slice import Scheduled

_LINE = 16  # floats in a cache line


class Arena(NamedTuple):
    offsets: dict[int, int]
    one_slice: set[int]  # buffers that every slice reuses, since they never leave their stage
    size: int
    slice_floats: int  # the most that those take at any moment


def _padded(size: int) -> int:
    """An odd number of lines, so that buffers of equal size do not meet in the same cache sets."""
    return (-(-size // _LINE) | 1) * _LINE


class _Gaps:
    """The free stretches of an arena that grows as needed."""

    def __init__(self) -> None:
        self.size = 0
        self._by_length: list[tuple[int, int]] = []  # length, start
        self._ends: dict[int, int] = {}  # by start
        self._starts: dict[int, int] = {}  # by end

    def _remove(self, start: int) -> int:
        end = self._ends.pop(start)
        del self._starts[end], self._by_length[bisect_left(self._by_length, (end - start, start))]
        return end

    def take(self, length: int) -> int:
        """From the shortest gap that fits, or else at the end."""
        found = bisect_left(self._by_length, (length, 0))
        fits = found < len(self._by_length)
        start = self._by_length[found][1] if fits else self._starts.get(self.size, self.size)
        end = self._remove(start) if start in self._ends else start
        self.size = max(self.size, start + length)
        if start + length < end:
            self.free(start + length, end)
        return start

    def free(self, start: int, end: int) -> None:
        if start in self._starts:
            self._remove(start := self._starts[start])
        if end in self._ends:
            end = self._remove(end)
        self._ends[start], self._starts[end] = end, start
        insort(self._by_length, (end - start, start))


def _lives(graph: Graph, stages: list[list[Scheduled]]) -> tuple[dict[int, tuple[int, int]], set[int]]:
    """The first and last position at which each buffer is needed, and those that never leave their slice."""
    uses: dict[int, list[tuple[int, range | None, bool]]] = defaultdict(list)  # position, loop, local
    end = 0
    for stage in stages:
        loop = range(end, end + len(stage)) if stage[0].sliced else None
        for each in stage:
            for access in each.present():
                uses[access.view.buffer].append((end, loop, access.local))
            end += 1

    # Inputs stay for the whole step and beyond; results from their making to its end.
    results, inputs = graph.results, {view.buffer for view in (*graph.columns, graph.progress)}
    inputs |= {
        r.view.buffer for r in graph.residents if r.role in ("parameter", "state") or r.view.buffer in uses
    }
    lives = dict.fromkeys(sorted(inputs), (-1, end))
    lives |= dict.fromkeys(results - inputs - uses.keys(), (end, end))
    one_slice = set()
    for buffer, places in uses.items():
        if buffer in inputs:
            continue
        (first, first_loop, _), (last, last_loop, _) = places[0], places[-1]
        if buffer not in results and first_loop == last_loop and all(local for _, _, local in places):
            one_slice.add(buffer)
        else:
            first, last = first_loop[0] if first_loop else first, last_loop[-1] if last_loop else last
        lives[buffer] = first, end if buffer in results else last
    return lives, one_slice


def lay_out(graph: Graph, stages: list[list[Scheduled]], slices: int) -> Arena:
    lives, one_slice = _lives(graph, stages)
    gaps = _Gaps()
    offsets: dict[int, int] = {}
    alive: list[tuple[int, int, int]] = []  # a heap of last position, buffer, length
    in_slice = slice_floats = 0
    for buffer, (first, last) in sorted(lives.items(), key=lambda item: item[1][0]):
        while alive and alive[0][0] < first:
            _, ended, length = heapq.heappop(alive)
            gaps.free(offsets[ended], offsets[ended] + length)
            in_slice -= length * (ended in one_slice)
        floats = graph.buffers[buffer].size * graph.buffers[buffer].floats_each
        length = _padded(floats // slices if buffer in one_slice else floats)
        offsets[buffer] = gaps.take(length)
        heapq.heappush(alive, (last, buffer, length))
        in_slice += length * (buffer in one_slice)
        slice_floats = max(slice_floats, in_slice)
    return Arena(offsets, one_slice, gaps.size, slice_floats)
