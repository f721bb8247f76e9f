"""Rewrites PyTorch's many spellings into calls that change no argument and take any number as a tensor."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from stagebench.training.guard.watch import Refused
from stagebench.training.updates.numbers import Number, plain

_FOREACH: dict[str, Callable[..., Any]] = {
    "norm": torch.linalg.vector_norm,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "maximum_": Tensor.clamp_min_,
    "minimum_": Tensor.clamp_max_,
}
_AUGMENTED = {f"__i{name}__": f"bitwise_{name}_" for name in ("and", "or", "xor")}
_AUGMENTED |= {"__ilshift__": "bitwise_left_shift_", "__irshift__": "bitwise_right_shift_"}
_SCALED = {"add": 2, "sub": 2, "addcmul": 3, "addcdiv": 3}  # and how many operands they have
# They change a tensor's shape or its part in autograd, or an argument other than the first.
_UNTAPED = frozenset(
    "t_ transpose_ squeeze_ unsqueeze_ resize_ resize_as_ as_strided_ swapaxes_ swapdims_ detach_ "  # noqa: SIM905
    "requires_grad_ backward grad batch_norm instance_norm embedding embedding_bag "
    "native_batch_norm cudnn_batch_norm batch_norm_update_stats fused_moving_avg_obs_fake_quant".split()
)


class Speller(Protocol):
    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Of any spelling."""

    def apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Of a spelling that goes on the tape as it is."""

    def write(self, target: Tensor, source: Any) -> Tensor: ...


def spell(recorder: Speller, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = _AUGMENTED.get(function.__name__, function.__name__)
    in_place = name.endswith("_") and not name.endswith("__")
    if name.startswith("_foreach_"):
        return _for_each(recorder, name.removeprefix("_foreach_"), args, kwargs)
    if name in _UNTAPED or kwargs.get("inplace") or (name[0] == "_" and name[1] != "_"):
        raise Refused(f"it calls `{name}`")
    if isinstance(function, OpOverload | OpOverloadPacket):  # their names do not say what they change
        raise Refused(f"it calls `torch.ops.{function}`")
    if (out := kwargs.pop("out", None)) is not None:
        result = recorder.call(function, *args, **kwargs)
        if not isinstance(out, Tensor) or out.shape != result.shape:
            raise Refused(f"`{name}` resizes its `out`")
        return recorder.write(out, result)
    if name == "__setitem__":
        return _assign(recorder, *args)
    if name in ("copy_", "fill_", "zero_"):
        return recorder.write(args[0], (*args, *kwargs.values(), 0)[1])
    if in_place:
        if not hasattr(Tensor, name[:-1]) or not args:
            raise Refused(f"it calls `{name}`")
        return recorder.write(args[0], recorder.call(getattr(Tensor, name[:-1]), *args, **kwargs))
    if name in _SCALED and args and isinstance(args[0], Tensor):
        return _unscaled(recorder, name, args, kwargs)
    if name == "__rpow__":
        return recorder.apply(torch.pow, *args[::-1])
    if name == "__rdiv__":  # as PyTorch rounds it
        return recorder.apply(Tensor.mul, recorder.apply(Tensor.reciprocal, args[0]), args[1])
    if name in ("clamp", "clip") and args:
        x, bounds = args[0], dict(zip(("min", "max"), args[1:], strict=False)) | kwargs
        for side, bounded in (("min", torch.clamp_min), ("max", torch.clamp_max)):
            x = x if bounds.get(side) is None else recorder.apply(bounded, x, bounds[side])
        return x
    if "fill_value" in kwargs and len(args) == 1 + (name == "new_full"):
        args = *args, kwargs.pop("fill_value")
    if name in ("full", "full_like", "new_full") and args and type(args[-1]) is Number:
        return recorder.write(
            recorder.apply(function, *args[:-1], type(plain(args[-1]))(0), **kwargs), args[-1]
        )
    return recorder.apply(function, *args, **kwargs)


def _for_each(recorder: Speller, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    function = _FOREACH.get(name) or getattr(Tensor, name, None)
    if function is None or not isinstance(args[0], list | tuple):
        raise Refused(f"it calls `_foreach_{name}`")
    if name.startswith("addc") and (len(args) == 4 or "scalars" in kwargs):
        args, kwargs = args[:3], {"value": (*args, *kwargs.values())[3]}

    def part(item: Any, index: int) -> Any:
        listed = isinstance(item, list | tuple) or (isinstance(item, Tensor) and item.ndim)
        return item[index] if listed else item

    return [
        recorder.call(
            function, *[part(each, index) for each in args], **{k: part(v, index) for k, v in kwargs.items()}
        )
        for index in range(len(args[0]))
    ]


def _assign(recorder: Speller, target: Tensor, index: Any, contents: Any) -> None:
    if isinstance(index, Tensor) and index.dtype is torch.bool and index.shape == target.shape:
        if isinstance(contents, Tensor) and contents.ndim:
            raise Refused("it assigns through a mask")
        recorder.write(target, recorder.apply(torch.where, index, contents, target))
    elif (part := recorder.apply(Tensor.__getitem__, target, index))._is_view():
        recorder.write(part, contents)
    else:
        raise Refused("it assigns through an index")


def _unscaled(recorder: Speller, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) > _SCALED[name]:  # the old order, with the scale first
        args, kwargs = (args[0], *args[2:]), {"alpha" if _SCALED[name] == 2 else "value": args[1]}
    x, scale = args[0], kwargs.get("alpha", kwargs.get("value"))
    if scale is None or len(args) < _SCALED[name] or (x.itemsize < 4 and type(scale) is not Number):
        return recorder.apply(getattr(Tensor, name), *args, **kwargs)
    term = args[1]
    if isinstance(term, Tensor):
        wide = torch.promote_types(x.dtype, term.dtype)
        term = recorder.apply(
            Tensor.mul, term if term.dtype == wide else recorder.apply(Tensor.to, term, wide), scale
        )
    else:
        term = recorder.apply(Tensor.mul, scale, term) if isinstance(scale, Tensor) else term * scale
    if len(args) == 3:
        term = recorder.apply(Tensor.mul if name == "addcmul" else Tensor.div, term, args[2])
    return recorder.apply(Tensor.sub if name == "sub" else Tensor.add, x, term)
