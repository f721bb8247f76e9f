"""Random draws inside a vmap that come from each run's own generator, whatever else is in the stack.

They use it as PyTorch's CPU operators would, so that a run meets the same draws on vmap and on eager.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stagebench_kernels.errors import Unsupported
from stagebench_kernels.source import user_line


class Draws:
    def __init__(self, random_states: Sequence[Tensor], device: torch.device) -> None:
        self.run: Tensor  # the vmap's view of arange(runs)
        self.count = 0
        self.generators: list[torch.Generator] = []  # made at the first draw
        self._random_states = random_states
        self._device = device

    def call(self, function: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        """What the function, which takes a `generator`, gives each run for its own slice of the arguments."""
        if keywords.pop("generator", None) is not None:
            raise Unsupported("a draw from a generator of its own", user_line())
        generators, count = self._generators(), len(arguments)

        def draw(run: int, values: Sequence[Any]) -> Tensor:
            named = dict(zip(keywords, values[count:], strict=True))
            return function(*values[:count], **named, generator=generators[run])

        values = [
            each.detach() if isinstance(each, Tensor) else each for each in (*arguments, *keywords.values())
        ]
        return _PerRun.apply(self.run, draw, *values)

    def like(self, fill: str, tensor: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        """A new tensor of this one's kind, filled by the in-place method of the given name."""
        dtype, device = keywords.pop("dtype", None) or tensor.dtype, tensor.device
        blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")

        def filled(*values: Any, **named: Any) -> Tensor:
            return getattr(torch.empty_like(blank, device=device), fill)(*values, **named)

        return self.call(filled, *arguments, **keywords)

    def dropout(
        self, tensor: Tensor, p: float, training: bool = True, mask_dims: int | None = None
    ) -> Tensor:
        """With `mask_dims`, the later dimensions share one draw."""
        if not training or p == 0:
            return tensor
        if p == 1:
            return tensor * 0
        shared = (slice(None),) * (mask_dims or 0) + (slice(1),) * (tensor.dim() - (mask_dims or 0))
        mask = tensor if mask_dims is None else tensor[shared].contiguous()
        return tensor * (self.like("bernoulli_", mask, 1 - p) / (1 - p))

    def _generators(self) -> list[torch.Generator]:
        self.count += 1
        if not self.generators:
            self.generators = [torch.Generator(self._device).set_state(each) for each in self._random_states]
        return self.generators


class _PerRun(torch.autograd.Function):
    """Its vmap rule is the one place inside a vmap from which the runs can be told apart."""

    @staticmethod
    def forward(run: Tensor, draw: Any, *values: Any) -> Tensor:
        return draw(int(run), values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, in_dims: Any, run: Tensor, draw: Any, *values: Any) -> tuple[Tensor, int]:
        def own(index: int) -> list[Any]:
            pairs = zip(values, in_dims[2:], strict=True)
            return [value.select(dim, index) if isinstance(dim, int) else value for value, dim in pairs]

        return torch.stack([draw(index, own(index)) for index in range(info.batch_size)]), 0
