"""Stands in for the PyTorch calls that vmap cannot batch, or that would share a draw between runs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagebench.training.engines.vmap import recurrent
from stagebench.training.engines.vmap.draws import Draws
from stagebench.user_code import user_line
from stagebench_kernels.attention.pattern import Pattern
from stagebench_kernels.compiler.trace.calls import selects_by_tensor
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.modes import body_of, keywords_of
from stagebench_kernels.stacked.recurrent import CELLS


class StackingMode(TorchFunctionMode):
    def __init__(self, draws: Draws, only_draws: bool = False) -> None:
        """With `only_draws`, PyTorch keeps its layers, and can be held against a stack on the same draws."""
        super().__init__()
        self.draws = draws
        self._rules = _DRAWS if only_draws else _RULES
        self._patterns: set[Pattern] = set()  # kept alive, since a captured step reads their layouts

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = keywords_of(func, kwargs)
        self._patterns.update(each for each in args if type(each) is Pattern)
        rule = self._rules.get(func)
        if rule is not None:
            return rule(self.draws, *args, **kwargs)
        if func in _COMPOSITES:
            with self:
                return _COMPOSITES[func](*args, **kwargs)
        return func(*args, **kwargs)


class CheckingMode(StackingMode):
    """Also refuses one run's own weights, which code that kept a reference would use for the whole stack.

    And `x[x.argmax()]` is a view to PyTorch but a copy to vmap, so neither it nor `x` may change in place.
    """

    def __init__(self, draws: Draws, weights: list[Tensor]) -> None:
        super().__init__(draws)
        self.refusal: Unsupported | None = None  # kept here, since the user's code may catch the error
        self._addresses = set(map(_address, weights)) - {0}
        self._selections: list[tuple[Tensor, int]] = []  # each side, with its version

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            if self._addresses.intersection(map(_address, torch.utils._pytree.tree_leaves((args, kwargs)))):
                raise Unsupported("a weight is used through a reference kept outside its module", user_line())
            result = super().__torch_function__(func, types, args, kwargs)
            if any(tensor._version != version for tensor, version in self._selections):
                raise Unsupported("a tensor changes in place after another has selected from it", user_line())
            if func == Tensor.__getitem__ and selects_by_tensor(args[1]):
                base, part = map(torch.func.debug_unwrap, (args[0], result))
                if _address(base) != _address(part):
                    self._selections += [
                        (each, each._version) for each in (base, part) if not each.is_inference()
                    ]
            return result
        except Exception as error:
            unbatchable = Unsupported(f"`{getattr(func, '__name__', func)}` cannot be batched", user_line())
            self.refusal = self.refusal or (error if isinstance(error, Unsupported) else unbatchable)
            raise


def _address(value: Any) -> int:
    """Of a plain tensor's memory, or 0."""
    if not isinstance(value, Tensor) or torch._C._functorch.is_functorch_wrapped_tensor(value):
        return 0
    return value.untyped_storage().data_ptr() if value.layout is torch.strided else 0


def _attention(
    draws: Draws,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    if attn_mask is None:
        return draws.dropout(scores.softmax(-1), dropout_p) @ value
    scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype is torch.bool else scores + attn_mask
    no_keys = (scores == -math.inf).all(-1, keepdim=True)  # such a query gets zeros, not NaN
    weights = scores.masked_fill(no_keys, 0).softmax(-1).masked_fill(no_keys, 0)
    return draws.dropout(weights, dropout_p) @ value


def _binary_cross_entropy(draws: Draws, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch raises on NaN, so that one diverged run would end its whole stack."""
    return F.binary_cross_entropy(input.nan_to_num(0.5), *args, **kwargs) + 0 * input.detach().sum()


def _gamma(draws: Draws, input: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """The one draw that PyTorch differentiates."""
    sample = draws.call(torch._standard_gamma, input, generator=generator)
    if not torch.func.debug_unwrap(input).requires_grad:
        return sample
    return sample + (input - input.detach()) * torch._standard_gamma_grad(input.detach(), sample)


def _select_scatter(draws: Draws, input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """Under PyTorch's own batching rule, the source's gradient is too large by the axis's length."""
    start = index % input.shape[dim]
    return input.slice_scatter(src.unsqueeze(dim), dim, start, start + 1)


def _reaching(result: Tensor, *ignored: Any) -> Tensor:
    """As in autograd, a learned argument gets a gradient of zero, so weight decay still reaches it."""
    for each in ignored if result.is_floating_point() else ():
        if isinstance(each, Tensor) and torch.func.debug_unwrap(each).requires_grad:
            result = result.where(result.new_ones((), dtype=torch.bool), each.sum())
    return result


def _sampler(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda draws, *args, **kwargs: _reaching(
        draws.call(function, *args, **kwargs), *args, *kwargs.values()
    )


def _added_product(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyTorch's own batching rules drop the input if beta is 0, and let a float factor promote integers."""

    def product(draws: Draws, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(input, Tensor) and not (input.is_floating_point() or input.is_complex()):
            kwargs |= {
                name: int(kwargs[name]) for name in ("alpha", "beta") if type(kwargs.get(name)) is float
            }
        result = function(input, *args, **kwargs)
        return _reaching(result, input) if kwargs.get("beta") == 0 else result

    return product


def _fill(method: str) -> Callable[..., Tensor]:
    return lambda draws, tensor, *args, **kwargs: tensor.copy_(draws.like(method, tensor, *args, **kwargs))


def _like(method: str) -> Callable[..., Tensor]:
    return lambda draws, input, *args, **kwargs: draws.like(method, input, *args, **kwargs)


_SAMPLERS = (
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.poisson),
    *(torch.bernoulli, Tensor.bernoulli, torch.multinomial, Tensor.multinomial),
)
_FILLS = ("uniform_", "normal_", "bernoulli_", "exponential_", "random_")

_DRAWS: dict[Any, Callable[..., Any]] = {
    **{function: _sampler(function) for function in _SAMPLERS},
    **{getattr(Tensor, method): _fill(method) for method in _FILLS},
    torch.rand_like: _like("uniform_"),
    torch.randn_like: _like("normal_"),
    torch.randint_like: _like("random_"),
    torch._standard_gamma: _gamma,
}
_RULES: dict[Any, Callable[..., Any]] = {
    **_DRAWS,
    **{
        getattr(owner, name): _added_product(getattr(owner, name))
        for owner in (torch, Tensor)
        for name in ("addmm", "addbmm", "baddbmm", "addmv", "addr")
    },
    **{getattr(torch, name): functools.partial(recurrent.layers, cell) for name, cell in CELLS.items()},
    **{
        getattr(torch, f"{name}_cell"): functools.partial(recurrent.single_step, cell)
        for name, cell in CELLS.items()
    },
    torch.dropout: lambda draws, input, p, train: draws.dropout(input, p, train),
    torch.select_scatter: _select_scatter,
    Tensor.select_scatter: _select_scatter,
    **{
        function: functools.partial(Draws.dropout, spatial=spatial)
        for spatial, function in enumerate((F.dropout, F.dropout1d, F.dropout2d, F.dropout3d))
    },
    F.scaled_dot_product_attention: _attention,
    F.binary_cross_entropy: _binary_cross_entropy,
    # vmap's wrapper always says no.
    Tensor.requires_grad.__get__: lambda draws, tensor: torch.func.debug_unwrap(tensor).requires_grad,  # type: ignore[attr-defined]
}
# Written in Python on top of calls that have a rule.
_COMPOSITES = {
    getattr(F, name): body_of(getattr(F, name))
    for name in ("multi_head_attention_forward", "gumbel_softmax", "linear_cross_entropy")
    if hasattr(F, name)
}
