"""Random draws inside a vmap that come from each run's own generator, whatever else is in the stack."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stagebench.training.state import derive_key
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.source import user_line


class Draws:
    def __init__(self, keys: Sequence[int], device: torch.device) -> None:
        self.run: Tensor  # the vmap's view of arange(runs)
        self.used = False
        self._keys = keys
        self._device = device
        self._generators: list[torch.Generator] = []
        self._moment: tuple[Sequence[int], int] | None = None

    def begin(self, steps: Sequence[int], draw: int) -> None:
        """A step's draws depend on the run's key, its step and the call's number in that step."""
        self._moment = (steps, draw)

    def call(self, function: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        """What the function, which takes a `generator`, gives each run for its own slice of the arguments."""
        if keywords.pop("generator", None) is not None:
            raise Unsupported("a draw from a generator of its own", user_line())
        generators, count = self._seeded(), len(arguments)

        def draw(run: int, values: Sequence[Any]) -> Tensor:
            named = dict(zip(keywords, values[count:], strict=True))
            return function(*values[:count], **named, generator=generators[run])

        values = [
            each.detach() if isinstance(each, Tensor) else each for each in (*arguments, *keywords.values())
        ]
        return _PerRun.apply(self.run, draw, *values)

    def like(self, fill: str, tensor: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        """A new tensor of this one's kind, filled by the in-place method of the given name."""
        shape, dtype, device = tensor.shape, keywords.pop("dtype", None) or tensor.dtype, tensor.device

        def filled(*values: Any, **named: Any) -> Tensor:
            return getattr(torch.empty(shape, dtype=dtype, device=device), fill)(*values, **named)

        return self.call(filled, *arguments, **keywords)

    def dropout(
        self, tensor: Tensor, p: float, training: bool = True, mask_dims: int | None = None
    ) -> Tensor:
        """With `mask_dims`, the later dimensions share one draw."""
        if not training or p == 0:
            return tensor
        shape = [size if mask_dims is None or i < mask_dims else 1 for i, size in enumerate(tensor.shape)]
        kept = self.call(torch.rand, shape, device=tensor.device) >= p
        return tensor * (kept.to(tensor.dtype) / (1 - p) if p < 1 else 0)

    def _seeded(self) -> list[torch.Generator]:
        self.used = True
        self._generators = self._generators or [torch.Generator(self._device) for _ in self._keys]
        if self._moment is not None:
            (steps, draw), self._moment = self._moment, None
            for generator, key, step in zip(self._generators, self._keys, steps, strict=True):
                generator.manual_seed(derive_key(key, step, draw))
        return self._generators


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
