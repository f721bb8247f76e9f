"""Stands in for the PyTorch calls that vmap cannot batch, or that would share a draw between runs."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...attention.pattern import Pattern
from ...compiler.trace.calls import functions, selects_by_tensor
from ...errors import Unsupported
from ...modes import body_of, keywords_of, leaves
from ..recurrent import CELLS
from . import recurrent
from .draws import Draws


class StackingMode(TorchFunctionMode):
    def __init__(self, draws: Draws, only_draws: bool = False) -> None:
        """With `only_draws`, PyTorch keeps its layers, and can be held against a stack on the same draws."""
        super().__init__()
        self.draws = draws
        self._rules = _DRAWS if only_draws else _RULES
        self._patterns: set[Pattern] = set()  # kept alive, since a captured step reads their layouts
        self._checker: _Checker | None = None
        self.error: Exception | None = None  # the latest that a call raised, for any one run of the stack

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = keywords_of(func, kwargs)
        try:
            if self._checker:
                return self._checker.call(self._call, func, args, kwargs)
            return self._call(func, args, kwargs)
        except Exception as error:
            self.error = error
            raise

    @contextmanager
    def checking(self, own: list[Any], locate: Callable[[BaseException], str]) -> Iterator[None]:
        """Raises Unsupported if the step cannot be batched, with the line that `locate` finds in the error.

        `own` are one run's tensors and patterns.
        """
        self._checker = checker = _Checker(own)
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the plain step has worked, so it is vmap that cannot
            call = "a custom autograd Function" if "autograd.Function" in str(error) else "the step"
            checker.refusal = checker.refusal or (f"{call} cannot be batched", error)
        finally:
            self._checker = None
        if checker.refusal:
            raise Unsupported(checker.refusal[0], locate(checker.refusal[1]))

    def _call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._patterns.update(each for each in args if type(each) is Pattern)
        rule = self._rules.get(func)
        if rule is not None:
            return rule(self.draws, *args, **kwargs)
        if func in _COMPOSITES:
            with self:
                return _COMPOSITES[func](*args, **kwargs)
        return func(*args, **kwargs)


class _Checker:
    """Refuses one run's own weights, which code that kept a reference would use for the whole stack.

    And `x[x.argmax()]` is a view to PyTorch but a copy to vmap, so neither it nor `x` may change in place.
    """

    def __init__(self, own: list[Any]) -> None:
        self.refusal: tuple[str, Exception] | None = None  # kept, since the user's code may catch the error
        self._addresses = set(map(_address, own)) - {0}
        self._selections: list[tuple[Tensor, int]] = []  # each side, with its version

    def call(self, make: Callable[..., Any], func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            if self._addresses.intersection(map(_address, leaves((args, kwargs), (Tensor, Pattern)))):
                raise Unsupported("a weight is used through a reference kept outside its module")
            if func in _ON_MEMORY:
                raise Unsupported(f"`{func.__name__}` depends on how a tensor lies in memory")
            result = make(func, args, kwargs)
            if any(tensor._version != version for tensor, version in self._selections):
                raise Unsupported("a tensor changes in place after another has selected from it")
            if func == Tensor.__getitem__ and selects_by_tensor(args[1]):
                base, part = map(torch.func.debug_unwrap, (args[0], result))
                if _address(base) != _address(part):
                    self._selections += [(x, x._version) for x in (base, part) if not x.is_inference()]
            return result
        except Exception as error:
            unbatchable = f"`{getattr(func, '__name__', func)}` cannot be batched"
            self.refusal = self.refusal or (
                error.reason if isinstance(error, Unsupported) else unbatchable,
                error,
            )
            raise


def _address(value: Any) -> int:
    """Of a pattern or a plain tensor's memory, or 0."""
    if type(value) is Pattern:
        return id(value)
    if torch._C._functorch.is_functorch_wrapped_tensor(value):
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


def _embedding(
    draws: Draws, input: Tensor, weight: Tensor, padding_idx: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    """Under PyTorch's own batching rule, only the first run's padding row is kept from its gradient."""
    rows = F.embedding(input, weight, None, *args, **kwargs)
    return (
        rows
        if padding_idx is None
        else rows.where(input[..., None] != padding_idx % len(weight), rows.detach())
    )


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
    F.embedding: _embedding,
    torch.embedding: lambda draws, weight, indices, padding_idx=-1, *rest: _embedding(
        draws, indices, weight, None if padding_idx < 0 else padding_idx, None, 2.0, *rest
    ),
    F.binary_cross_entropy: _binary_cross_entropy,
    # vmap's wrapper always says no.
    Tensor.requires_grad.__get__: lambda draws, tensor: torch.func.debug_unwrap(tensor).requires_grad,  # type: ignore[attr-defined]
}
# A stack lays each run's tensors out in its own way.
_ON_MEMORY = functions("as_strided as_strided_ as_strided_copy as_strided_scatter")
# Written in Python on top of calls that have a rule.
_COMPOSITES = {
    getattr(F, name): body_of(getattr(F, name))
    for name in ("multi_head_attention_forward", "gumbel_softmax", "linear_cross_entropy")
    if hasattr(F, name)
}
