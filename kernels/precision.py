"""What bf16 computes, in plain PyTorch: the reference for the kernels, and the way of the other engines.

A wide product rounds both operands to bf16 and sums in their own type. Its gradients are products too, and
so round the gradient that reaches them. A bias is added unrounded.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import prod
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import _native
from .einsum import explicit
from .modes import body_of, keywords_of

Precision = Literal["fp32", "bf16"]


def bf16_is_faster() -> bool:
    """Whether the native engine has fast bf16 products here. If not, it rounds alike and gains nothing."""
    return _native.multiplies_pairs()


def is_worth_rounding(depth: int, columns: int) -> bool:
    """Narrower products gain nothing, and are where raw inputs enter a model and its results leave."""
    return min(depth, columns) >= 16


class _Operand(torch.autograd.Function):
    """Rounds. The gradient that passes back through it is a product's result."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.to(torch.bfloat16).to(x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Result.apply(gradient) if torch.is_grad_enabled() else gradient

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.clone()


class _Result(_Operand):
    """Changes nothing. The gradient that passes back through it is a product's operand."""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Operand.apply(gradient)


# Each of these gives None for a call that is left as it is.


def _rounded(
    product: Callable[..., Tensor], a: Tensor, b: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    if any(x.layout != torch.strided or x.dtype not in (torch.float32, torch.float64) for x in (a, b)):
        return None
    result = _Result.apply(product(_Operand.apply(a), _Operand.apply(b)))
    return result if bias is None else result + bias


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    wide = weight.ndim == 2 and is_worth_rounding(*weight.shape)
    return _rounded(F.linear, input, weight, bias) if wide else None


def _matmul(input: Tensor, other: Any = None, mat2: Any = None, product: Any = torch.matmul) -> Tensor | None:
    right = mat2 if other is None else other
    return (
        _rounded(product, input, right) if right.ndim > 1 and is_worth_rounding(*right.shape[-2:]) else None
    )


def _added(multiply: Callable[..., Any], input: Tensor, *factors: Tensor, **named: Any) -> Tensor | None:
    beta, alpha = named.pop("beta", 1), named.pop("alpha", 1)
    if (product := multiply(*factors, *[named[name] for name in sorted(named)])) is None:
        return None
    # With a beta of zero, the input counts for nothing even where it is NaN.
    return product * alpha + (input * beta if beta else input.where(input.new_zeros((), dtype=torch.bool), 0))


def _einsum(equation: str, *given: Any) -> Tensor | None:
    operands = given if isinstance(given[0], Tensor) else given[0]
    if len(operands) != 2:
        return None
    terms, output = explicit(equation, [x.ndim for x in operands])
    left, right = (
        {letter: n for letter, n in zip(term, x.shape, strict=True) if n != 1}
        for term, x in zip(terms, operands, strict=True)
    )
    depth = prod(n for letter, n in right.items() if letter in left and letter not in output)
    columns = prod(n for letter, n in right.items() if letter not in left and letter in output)
    return _rounded(partial(torch.einsum, equation), *operands) if is_worth_rounding(depth, columns) else None


def _convolution(
    function: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None, *settings: Any, **named: Any
) -> Tensor | None:
    groups = settings[3] if len(settings) > 3 else named.get("groups", 1)
    if not is_worth_rounding(len(weight) // groups, weight.shape[1]):
        return None
    by_channel = None if bias is None else bias.reshape(-1, *[1] * (weight.ndim - 2))
    return _rounded(lambda x, w: function(x, w, None, *settings, **named), input, weight, by_channel)


def _attention(*arguments: Any, **named: Any) -> Any:
    """nn.MultiheadAttention's own code, with only its projections rounded."""
    with _Rounding({F.linear: _linear}):
        return _ATTENTION(*arguments, **named)


_ATTENTION = body_of(F.multi_head_attention_forward)
_CONVOLUTIONS = F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d
_RULES: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.multi_head_attention_forward: _attention,
    torch.einsum: _einsum,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.linalg.matmul], _matmul),
    **dict.fromkeys([torch.mm, Tensor.mm], partial(_matmul, product=torch.mm)),
    **dict.fromkeys([torch.bmm, Tensor.bmm], partial(_matmul, product=torch.bmm)),
    **dict.fromkeys([torch.addmm, Tensor.addmm, torch.baddbmm, Tensor.baddbmm], partial(_added, _matmul)),
    **dict.fromkeys([torch.addbmm, Tensor.addbmm], partial(_added, partial(_einsum, "bij,bjk->ik"))),
    **{function: partial(_convolution, function) for function in _CONVOLUTIONS},
}
_IN_PLACE = {Tensor.addmm_: torch.addmm, Tensor.baddbmm_: torch.baddbmm, Tensor.addbmm_: torch.addbmm}
_BACKWARD = {function: body_of(function) for function in (Tensor.backward, torch.autograd.backward)}


class _Rounding(TorchFunctionMode):
    def __init__(self, rules: dict[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._rules = rules

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rule = keywords_of(func, kwargs), self._rules.get(_IN_PLACE.get(func, func))
        if func in _BACKWARD:
            with self:
                return _BACKWARD[func](*args, **kwargs)
        if not rule or kwargs.get("out") is not None or (result := rule(*args, **kwargs)) is None:
            return func(*args, **kwargs)
        return args[0].copy_(result) if func in _IN_PLACE else result


def rounding(precision: Precision) -> AbstractContextManager[Any]:
    """For the forward pass, within any other mode. The gradients then round by themselves.

    `backward` needs it only where checkpointing repeats a part of the forward pass.
    """
    return _Rounding(_RULES) if precision == "bf16" else nullcontext()
