"""Keeps on the GPU what a step would upload each time.

The guard has shown that the step's Python does not change, and its draws are made on the GPU. So whatever it
computes on the CPU is a constant.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...modes import keywords_of, leaves, mapped

_MOVES = (Tensor.to, Tensor.cuda, Tensor.type_as)
_LITERALS = (torch.tensor, torch.as_tensor)


class Uploads(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._copies: dict[tuple[Any, ...], list[tuple[Tensor, Tensor]]] = {}  # the bytes, and their copy

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = keywords_of(func, kwargs)
        if func is Tensor.new_tensor:
            func, args, kwargs = (
                torch.tensor,
                args[1:],
                {"dtype": args[0].dtype, "device": args[0].device, **kwargs},
            )
        if (
            func in _LITERALS
            and _names_gpu(kwargs.get("device"))
            and not any(map(_names_gpu, leaves(args, Tensor)))
        ):
            return self._copy(func(*args, **kwargs | {"device": "cpu"}))
        if func in _MOVES:
            if func is Tensor.cuda or any(map(_names_gpu, (*args[1:], *kwargs.values()))):
                args = self._copy(args[0]), *args[1:]
        elif any(each.is_cuda for each in leaves((args, kwargs), Tensor)) and "out" not in kwargs:
            if func in (Tensor.__getitem__, Tensor.__setitem__):
                args = args[0], _with_tensors_for_lists(args[1]), *args[2:]
            if func is Tensor.__setitem__:
                args = *args[:2], _assigned(*args)
            written = int(_writes(getattr(func, "__name__", "")))  # a copy would lose what is written
            args, kwargs = (
                (*args[:written], *mapped(self._operand, args[written:])),
                mapped(self._operand, kwargs),
            )
        return func(*args, **kwargs)

    def _operand(self, value: Any) -> Any:
        """A CPU tensor without dimensions goes into the launch as a number."""
        return self._copy(value) if isinstance(value, Tensor) and value.is_cpu and value.dim() else value

    def _copy(self, tensor: Tensor) -> Tensor:
        if not _is_constant(tensor):
            return tensor
        contents = tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        known = self._copies.setdefault((tensor.shape, tensor.dtype), [])
        copy = next((copy for other, copy in known if torch.equal(other, contents)), None)
        if copy is None:
            known.append((contents, copy := tensor.to(self._device)))
        return copy.clone()  # the step may write to it


def _assigned(target: Tensor, index: Any, value: Any) -> Any:
    """PyTorch uploads a number that goes to indexed places, and waits. Through a mask it does not."""
    indices = leaves(index, Tensor)
    is_number = np.isscalar(value) or (_is_constant(value) and not value.dim())
    if is_number and indices and [each.dtype for each in indices] != [torch.bool]:
        return torch.full((), value, dtype=target.dtype, device=target.device)
    return value


def _is_constant(value: Any) -> bool:
    if not (isinstance(value, Tensor) and value.is_cpu and value.layout is torch.strided):
        return False
    return not value.requires_grad and not torch._C._functorch.is_functorch_wrapped_tensor(value)


def _names_gpu(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_cuda
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _writes(name: str) -> bool:
    return name == "__setitem__" or (name.startswith("__i") if name.endswith("__") else name.endswith("_"))


def _with_tensors_for_lists(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(map(_with_tensors_for_lists, index))
    plain = type(index) is list and index and all(type(each) is int for each in index)
    return torch.tensor(index, device="cpu") if plain else index
