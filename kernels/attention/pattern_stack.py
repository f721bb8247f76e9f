"""Patterns that differ between the runs of one vmap."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..errors import InputError
from .pattern import Pattern


class PatternStack:
    """One pattern per run, all of one shape. Inside the vmap, `select(run)` stands in for a Pattern."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        if len({pattern.shape for pattern in patterns}) != 1:
            raise InputError("the patterns of a stack must have one shape")
        self.patterns = tuple(patterns)
        self._joined: dict[tuple[int, ...], Pattern] = {}

    def select(self, run: Tensor) -> "RunPattern":
        """`run` is an index that vmap has batched, such as its view of torch.arange(runs)."""
        return RunPattern(self, run)

    def block_diagonal(self, runs: tuple[int, ...]) -> Pattern:
        """One pattern over the positions of these runs, laid end to end."""
        if runs not in self._joined:
            queries, keys = self.patterns[0].shape
            corner = torch.tensor([[queries], [keys]], device="cpu")
            pairs = [self.patterns[run].pairs + block * corner for block, run in enumerate(runs)]
            self._joined[runs] = Pattern(torch.cat(pairs, dim=1), (len(runs) * queries, len(runs) * keys))
        return self._joined[runs]

    @cached_property
    def pair_count(self) -> int:
        if len({pattern.pair_count for pattern in self.patterns}) != 1:
            raise InputError(
                "the runs' patterns differ in their number of pairs, so nothing per pair can be stacked"
            )
        return self.patterns[0].pair_count


@dataclass(frozen=True, eq=False)
class RunPattern:
    """The pattern of the run that `run` names, with those attributes of Pattern that vmap can batch."""

    stack: PatternStack
    run: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.stack.patterns[0].shape

    @property
    def pair_count(self) -> int:
        return self.stack.pair_count

    @property
    def pairs(self) -> Tensor:
        return self._own([pattern.pairs for pattern in self.stack.patterns])

    def to_mask(self) -> Tensor:
        return self._own([pattern.to_mask() for pattern in self.stack.patterns])

    def _own(self, per_run: list[Tensor]) -> Tensor:
        # Plain indexing would read `run` as a Python number, which vmap forbids.
        return torch.stack(per_run).to(self.run.device).index_select(0, self.run.reshape(1))[0]
