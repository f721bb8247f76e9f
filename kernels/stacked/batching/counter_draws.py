"""A GPU's draws: one launch for all runs, and no generator whose state a CUDA graph would have to follow.

A draw depends on the run's key, the step and the number of draws before it in that step. It agrees with
PyTorch's in distribution. Gamma and Poisson draws still come from each run's generator.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..draws import Distribution, reference_draw, triton_draw
from ..fallback import require_close, works
from .draws import Draws, across_runs, refuse_own_generator

_CALLS_PER_EVALUATION = 1 << 20


def draws_for(random_states: Sequence[Tensor], device: torch.device) -> Draws:
    return (CounterDraws if device.type == "cuda" else Draws)(random_states, device)


class CounterDraws(Draws):
    def begin(self, keys: Callable[[], Tensor], evaluation: int) -> None:
        self._keys, self._call = keys, evaluation * _CALLS_PER_EVALUATION

    def call(self, function: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        sampler = getattr(self, f"_{function.__name__}", None)
        if sampler is None:
            return super().call(function, *arguments, **keywords)
        refuse_own_generator(keywords)
        for ignored in ("device", "layout", "pin_memory"):
            keywords.pop(ignored, None)
        if function.__name__ in ("rand", "randn", "normal") and not any(
            map(torch.is_tensor, (*arguments, *keywords.values()))
        ):
            keywords["dtype"] = keywords.get("dtype") or torch.get_default_dtype()
        dtype = keywords.pop("dtype", None)
        drawn = sampler(*arguments, **keywords).detach()
        return drawn.to(dtype or drawn.dtype)

    def like(self, fill: str, tensor: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if fill == "random_" and not arguments:  # over its type's whole range
            return super().like(fill, tensor, **keywords)
        refuse_own_generator(keywords)
        dtype = keywords.pop("dtype", None) or tensor.dtype
        for ignored in ("device", "layout", "memory_format"):
            keywords.pop(ignored, None)
        return getattr(self, f"_{fill}")(tensor.shape, *arguments, **keywords).detach().to(dtype)

    def mask(self, like: Tensor, keep: float) -> Tensor:
        return self._draw("mask", like.shape, keep).to(like.dtype)

    def _draw(self, kind: Distribution, shape: Sequence[int], keep: float = 1.0) -> Tensor:
        def all_runs() -> Tensor:
            keys = self._keys()
            trusted = works(
                "the draws' Triton kernel", (kind, keys.device), lambda: _compare(kind, keys.device)
            )
            drawn = (triton_draw if trusted else reference_draw)(
                kind, keys, self._call, math.prod(shape), keep
            )
            return drawn.view(len(keys), *shape)

        self.count += 1
        self._call += 1
        return across_runs(self.run, all_runs)

    # The rest have the names and arguments of PyTorch's samplers, with a shape in place of a fill's tensor.

    def _rand(self, *sizes: Any, size: Any = None) -> Tensor:
        return self._draw("uniform", _shape(sizes, size))

    def _randn(self, *sizes: Any, size: Any = None) -> Tensor:
        return self._draw("normal", _shape(sizes, size))

    def _randint(self, *given: Any, **named: Any) -> Tensor:
        for name in [name for name in ("size", "high", "low") if name not in named][: len(given)]:
            *given, named[name] = given  # type: ignore[assignment]
        return self._random_(named["size"], named.get("low", 0), named["high"])

    def _randperm(self, n: int) -> Tensor:
        return self._draw("bits", (n,)).argsort()

    def _normal(self, mean: Any, std: Any = 1.0, size: Any = None) -> Tensor:
        tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
        if not tensors:
            return self._normal_(size, mean, std)
        return self._normal_(torch.broadcast_tensors(*tensors)[0].shape, mean, std).to(tensors[0].dtype)

    def _bernoulli(self, input: Tensor, p: float | None = None) -> Tensor:
        return self._bernoulli_(input.shape, input if p is None else p).to(input.dtype)

    def _multinomial(self, input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
        if replacement and num_samples > 1:
            sums = input.cumsum(-1)
            levels = self._draw("uniform", (*input.shape[:-1], num_samples)) * sums[..., -1:]
            return torch.searchsorted(sums, levels.to(sums.dtype), right=True).clamp(max=input.shape[-1] - 1)
        return (input / self._exponential_(input.shape)).topk(num_samples).indices  # the first to arrive

    def _uniform_(self, shape: Sequence[int], low: float = 0.0, to: float = 1.0) -> Tensor:
        drawn = self._draw("uniform", shape)
        return drawn if (low, to) == (0, 1) else drawn * (to - low) + low

    def _normal_(self, shape: Sequence[int], mean: Any = None, std: Any = None) -> Tensor:
        drawn = self._draw("normal", shape)
        drawn = drawn if std is None else drawn * std
        return drawn if mean is None else drawn + mean

    def _bernoulli_(self, shape: Sequence[int], p: Any = 0.5) -> Tensor:
        return self._draw("uniform", shape) < p

    def _exponential_(self, shape: Sequence[int], lambd: float = 1.0) -> Tensor:
        """Never 0, whose logarithm a Gumbel draw would take."""
        return (-self._draw("uniform", shape).clamp(min=2.0**-25)).log1p() / -lambd

    def _random_(self, shape: Sequence[int], *bounds: int) -> Tensor:
        low, high = (0, *bounds)[-2:]
        return self._draw("bits", shape) % (high - low) + low


def _shape(sizes: tuple[Any, ...], size: Any) -> Sequence[int]:
    return size if size is not None else sizes[0] if isinstance(sizes[0], Sequence) else sizes


def _compare(kind: Distribution, device: torch.device) -> None:
    keys = torch.tensor([-3, 1 << 62], device="cpu")
    require_close(
        [triton_draw(kind, keys.to(device), 7, 1040, 0.75)], [reference_draw(kind, keys, 7, 1040, 0.75)]
    )
