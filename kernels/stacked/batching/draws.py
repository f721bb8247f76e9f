"""Random draws inside a vmap that come from each run's own generator, whatever else is in the stack.

They use it as PyTorch's CPU operators would, so that a run meets the same draws on vmap and on eager.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import Unsupported


class Draws:
    def __init__(self, random_states: Sequence[Tensor], device: torch.device) -> None:
        self.run = torch.zeros((), dtype=torch.int64, device="cpu")  # or the vmap's view of arange(runs)
        self.count = 0
        self.device = device
        self.restart(random_states)

    def restart(self, random_states: Sequence[Tensor]) -> None:
        self.generators: list[torch.Generator] = []  # made at the first draw
        self._random_states = random_states

    def begin(self, keys: Callable[[], Tensor], evaluation: int) -> None:
        """Before each call of the loss. `keys()` are the runs' for this step, which a generator ignores."""

    def call(self, function: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        """What the function, which takes a `generator`, gives each run for its own slice of the arguments."""
        refuse_own_generator(keywords)
        generators, count = self._generators(), len(arguments)

        def draw(run: int, stacked: Sequence[Any]) -> Tensor:
            own = [each[run] if isinstance(each, Tensor) else each for each in stacked]
            return function(
                *own[:count], **dict(zip(keywords, own[count:], strict=True)), generator=generators[run]
            )

        def draw_all(*stacked: Any) -> Tensor:
            return torch.stack([draw(run, stacked) for run in range(len(generators))])

        values = [
            each.detach() if isinstance(each, Tensor) else each for each in (*arguments, *keywords.values())
        ]
        return across_runs(self.run, draw_all, *values)

    def like(
        self,
        fill: str,
        tensor: Tensor,
        *arguments: Any,
        dtype: torch.dtype | None = None,
        device: Any = None,
        layout: Any = None,
        memory_format: Any = None,
        **keywords: Any,
    ) -> Tensor:
        """A new tensor of this one's kind on the run's device, filled by the in-place method of that name."""
        blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype, device="meta")

        def filled(*values: Any, **named: Any) -> Tensor:
            return getattr(torch.empty_like(blank, device=self.device, memory_format=memory_format), fill)(
                *values, **named
            )

        return self.call(filled, *arguments, **keywords)

    def dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, spatial: int = 0
    ) -> Tensor:
        """As F.dropout. With that many `spatial` dimensions, a channel's positions share one draw."""
        if not training or p == 0:
            return input
        # dropout2d reads three dimensions as batch, channel and length, like dropout1d.
        own = 2 if input.dim() == spatial + 2 or spatial == 2 else 1
        like = input.new_empty(*input.shape[:own], *[1] * (input.dim() - own)) if spatial else input
        result = input * (0 if p == 1 else self.mask(like, 1 - p))
        return input.copy_(result) if inplace else result

    def mask(self, like: Tensor, keep: float) -> Tensor:
        return self.like("bernoulli_", like, keep) / keep

    def _generators(self) -> list[torch.Generator]:
        self.count += 1
        if not self.generators:
            self.generators = [torch.Generator(self.device).set_state(each) for each in self._random_states]
        return self.generators


def refuse_own_generator(keywords: dict[str, Any]) -> None:
    if keywords.pop("generator", None) is not None:
        raise Unsupported("a draw from a generator of its own")


def across_runs(run: Tensor, function: Callable[..., Tensor], *values: Any) -> Tensor:
    """This run's part of what the function gives for all runs' tensors, stacked. `run` is the vmap's index.

    Outside a vmap, the stack has one run.
    """
    return _AcrossRuns.apply(run, function, *values)


class _AcrossRuns(torch.autograd.Function):
    """Its vmap rule is the one place inside a vmap from which the runs can be told apart."""

    @staticmethod
    def forward(run: Tensor, function: Any, *values: Any) -> Tensor:
        return function(*(each[None] if isinstance(each, Tensor) else each for each in values))[0].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)  # the rule below bypasses this, and keeps the function's graph

    @staticmethod
    def vmap(info: Any, in_dims: Any, run: Tensor, function: Any, *values: Any) -> tuple[Tensor, int]:
        if in_dims[0] is None:
            raise Unsupported("a draw inside another vmap")

        def stacked(value: Any, dim: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)

        return function(*map(stacked, values, in_dims[2:])), 0
