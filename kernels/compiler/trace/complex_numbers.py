"""Complex arithmetic, written in PyTorch on the real and imaginary parts. The recorder runs these.

A complex tensor that varies is a view of a float32 stand-in, so no graph holds a complex number.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .calls import functions
from .lowering.rules import require


def _parts(z: Any) -> tuple[Any, Any]:
    if not isinstance(z, Tensor):
        return z.real, z.imag
    if not z.is_complex():
        return z, torch.zeros(())
    require(z.dtype == torch.complex64, f"a tensor in {z.dtype}")
    real, imaginary = torch.view_as_real(z.conj() if z.is_conj() else z).unbind(-1)
    return real, -imaginary if z.is_conj() else imaginary


def _joined(real: Tensor, imag: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imag), -1).contiguous())


def holds_pairs(x: Tensor) -> bool:
    """Whether it can be viewed as complex. Our layouts need not be PyTorch's."""
    return x.stride(-1) == 1 and not any(n % 2 for n in (*x.stride()[:-1], int(x.storage_offset())))


def _polar(abs: Tensor, angle: Tensor) -> Tensor:
    return _joined(abs * angle.cos(), abs * angle.sin())


def _times(z: Any, other: Any) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(other)
    return _joined(a * c - b * d, a * d + b * c)


def _exp(z: Tensor) -> Tensor:
    real, imaginary = _parts(z)
    return _polar(real.exp(), imaginary)


def _plus(sign: int, z: Any, other: Any) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(other)
    return _joined(a + sign * c, b + sign * d)


def on_each_part(function: Callable[..., Tensor], z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For a function that is linear, with real coefficients."""
    return _joined(*(function(part, *args, **kwargs) for part in _parts(z)))


def _over(z: Tensor, other: Any) -> Tensor:
    require(not (other.is_complex() if isinstance(other, Tensor) else other.imag), "a complex divisor")
    return on_each_part(torch.div, z, other.real)


def _together(function: Callable[..., Tensor], tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    require(all(z.is_complex() for z in tensors), "real among complex tensors")
    return _joined(*(function(parts, dim) for parts in zip(*map(_parts, tensors), strict=True)))


def _cast(z: Tensor, target: Any = None, *, device: Any = None, dtype: Any = None) -> Tensor:
    for each in (target, device, dtype):
        if isinstance(each, Tensor | torch.dtype):
            require(getattr(each, "dtype", each) == z.dtype, "a cast to or from complex numbers")
        else:
            require(each is None or torch.device(each).type == "cpu", f"a move to {each}")
    return z


_MAKERS: dict[Any, Callable[..., Tensor]] = {
    torch.complex: _joined,
    torch.polar: _polar,
    torch.view_as_complex: lambda x: _joined(*x.unbind(-1)),
}
_BY_NAME: dict[str, Callable[..., Tensor]] = {
    "to": _cast,
    "mul multiply": _times,
    "div divide true_divide": _over,
    "add": partial(_plus, 1),
    "sub subtract": partial(_plus, -1),
    "exp": _exp,
    "abs": lambda z: torch.stack(_parts(z), -1).norm(dim=-1),
}
_LINEAR = functions("neg clone sum mean index_select gather flip roll __getitem__")
_RULES: dict[Any, Callable[..., Tensor]] = {
    Tensor.imag.__get__: lambda z: _parts(z)[1],  # type: ignore[attr-defined]
    torch.imag: lambda z: _parts(z)[1],
    **{each: rule for names, rule in _BY_NAME.items() for each in functions(names)},
    **{each: partial(_together, each) for each in (torch.cat, torch.stack)},
    **{each: partial(on_each_part, each) for each in _LINEAR},
}


def rule_for(function: Any, arguments: Sequence[Any]) -> Callable[..., Tensor] | None:
    """`arguments` include the tensors in the call's lists."""
    given = (x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex) for x in arguments)
    return _RULES[function] if function in _RULES and any(given) else _MAKERS.get(function)
