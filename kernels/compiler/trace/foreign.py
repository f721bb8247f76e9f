"""Records a call that has no rule as a foreign one, if a probe on made-up values shows that to be sound."""

import warnings
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

from ...modes import leaves, mapped
from ..ir.graph import FLOAT
from ..ir.strides import memory_order
from ..ops.foreign import Bound, Slot, as_stored, foreign
from ..ops.operators import Result
from ..ops.value import Value
from .lowering.rules import require
from .stand_ins import StandIns, address, require_plain

_PLAIN = (bool, int, float, complex, str, type(None), type(...), torch.Size, range)
_PLAIN += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
_TYPES = (FLOAT, torch.float64, torch.complex64, torch.bool, torch.uint8)
_TYPES += (torch.int8, torch.int16, torch.int32, torch.int64)  # type: ignore[assignment]
# PyTorch says that their shapes depend on the data. That holds only for rare uses, or for inner results.
_MOSTLY_STATIC = ("aten::_ctc_loss", "aten::linalg_lstsq", "aten::index")
_MASKS = (torch.bool, torch.uint8)


class _Probe(TorchDispatchMode):
    """Notes what rules a call out, from the operators that it comes down to."""

    objection = ""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or this would import it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func._schema.name
        masks = name == "aten::index" and any(x.dtype in _MASKS for x in leaves(args[1], Tensor))
        if func.namespace != "aten":
            self.objection = "an operator from outside PyTorch"
        elif torch.Tag.nondeterministic_seeded in func.tags:
            self.objection = "no native operator for this random draw"
        elif masks or (torch.Tag.dynamic_output_shape in func.tags and name not in _MOSTLY_STATIC):
            self.objection = "the result's shape depends on the data"
        require(not self.objection, self.objection)
        return func(*args, **(kwargs or {}))


def is_pytorchs(function: Any) -> bool:
    """Whether it is PyTorch's own, and so runs no code of the user's. An attribute is not."""
    if type(function) in (MethodDescriptorType, WrapperDescriptorType):
        return function.__objclass__ is torch._C.TensorBase
    if isinstance(function, OpOverload | OpOverloadPacket):
        return str(function).startswith("aten.")
    if type(function) is BuiltinFunctionType:
        return (function.__module__ or "").partition(".")[0] == "torch"
    if type(function) is FunctionType:
        return function.__code__.co_filename.startswith(torch.__path__[0]) and all(
            is_pytorchs(cell.cell_contents)
            for cell in function.__closure__ or ()
            if callable(cell.cell_contents)
        )
    return False


def record_foreign(
    stand_ins: StandIns, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Returns what the function does, with stand-ins. Raises NotImplementedError."""
    require(is_pytorchs(function), "no native operator")
    tensors: list[Tensor] = []

    def slotted(item: Any) -> Any:
        if isinstance(item, Tensor):
            tensors.append(item)
            return Slot(len(tensors) - 1)
        item = item.item() if isinstance(item, np.generic) else item
        require(type(item) in _PLAIN, f"a {type(item).__name__} as an argument")
        return item

    arguments = mapped(slotted, (args, kwargs))
    bound = Bound(function, repr(arguments), tuple([x.dtype for x in tensors]), arguments)
    operands = [_operand(stand_ins, each) for each in tensors]
    tracked = [x.tracked and stand_ins.builder.tracking for x in operands]
    returned, probes = _probed(bound, tensors, tracked, stand_ins.varies)
    results = leaves(returned, Tensor)
    operands = [
        x if flows else x.detach() for x, flows in zip(operands, _reached(results, probes), strict=True)
    ]
    values = iter(foreign(bound, operands, list(map(_described, results))))

    def exposed(item: Any) -> Any:
        if isinstance(item, Tensor):
            value = next(values)
            return stand_ins.stand_in_as(value if item.requires_grad else value.detach(), item.dtype)
        require(item is None or isinstance(item, tuple | list), "Python reads a value that varies")
        return item and type(item)(list(map(exposed, item)))

    return exposed(returned)


def _operand(stand_ins: StandIns, tensor: Tensor) -> Value:
    require_plain(tensor)
    require(tensor.is_cpu and tensor.dtype in _TYPES, f"a tensor in {tensor.dtype}")
    if tensor.dtype is torch.float64:
        require(not tensor.requires_grad, f"a gradient in {tensor.dtype}")
        return stand_ins.bits_of(tensor)
    if not tensor.is_complex():
        return stand_ins.value_of(tensor)
    conjugated = tensor.is_conj()
    pairs = stand_ins.value_of(
        stand_ins.viewed(tensor, lambda z: torch.view_as_real(z.conj() if conjugated else z))
    )
    return pairs * stand_ins.builder.constant(torch.tensor([1.0, -1.0])) if conjugated else pairs


def _described(result: Tensor) -> Result:
    require(result.layout is torch.strided and result.dtype in _TYPES, f"a result in {result.dtype}")
    require(not result.requires_grad or result.dtype is not torch.float64, f"a gradient in {result.dtype}")
    stored = as_stored(result)
    shape = tuple(stored.shape)
    return Result(shape, stored.dtype, None if result.is_complex() else memory_order(shape, stored.stride()))


def _probed(
    bound: Bound,
    tensors: Sequence[Tensor],
    tracked: Sequence[bool],
    varies: Callable[[Tensor], bool],
) -> tuple[Any, list[Tensor]]:
    """What the call returns on the first values that it accepts, and those. An integer may decide a shape."""
    failure: Exception | None = None
    accepted: list[tuple[Any, list[Tensor]]] = []
    counts = any(varies(x) and not (x.is_floating_point() or x.is_complex()) for x in tensors)
    for whole in (1, 0, 2) if counts else (1,):
        given = [_made_up(x, whole) if varies(x) else x.detach().clone() for x in tensors]
        probes = [
            as_stored(x).contiguous().detach().requires_grad_(t) for x, t in zip(given, tracked, strict=True)
        ]
        before, watch = [x.detach().clone() for x in probes], _Probe()
        try:
            with warnings.catch_warnings(action="ignore"), torch.enable_grad(), watch:
                returned = bound.returned(probes)
        except Exception as error:
            require(not watch.objection, watch.objection)
            failure = error
            continue
        results = leaves(returned, Tensor)
        require(results, "Python reads a value that varies")
        unchanged = [not x._version and _same(x, old) for x, old in zip(probes, before, strict=True)]
        require(all(unchanged), "no native operator for this write in place")
        memory = [address(x) for x in (*results, *probes)]
        require(len(set(memory)) == len(memory), "no native operator for this view")
        accepted.append((returned, probes))
    if not accepted:
        raise NotImplementedError("no native operator for these arguments") from failure
    shapes = {tuple([x.shape for x in leaves(returned, Tensor)]) for returned, _ in accepted}
    require(len(shapes) == 1, "the result's shape depends on the data")
    return accepted[0]


def _same(now: Tensor, before: Tensor) -> bool:
    return bool(((now == before) | (before != before)).all())


def _made_up(like: Tensor, whole: int) -> Tensor:
    """A square matrix is positive definite, and every float is a probability."""
    if not (like.is_floating_point() or like.is_complex()):
        return torch.full(like.shape, whole, dtype=like.dtype, device="cpu")
    values = torch.full(like.shape, 0.25, dtype=like.dtype, device="cpu")
    if like.ndim > 1:
        values.diagonal(dim1=-2, dim2=-1).fill_(0.75)
    return values.clone()  # which has not been written to


def _reached(results: Sequence[Tensor], probes: Sequence[Tensor]) -> list[bool]:
    """Whether a gradient flows to each probe."""
    outputs, inputs = ([x for x in side if x.requires_grad] for side in (results, probes))
    if not outputs:
        return [False] * len(probes)
    try:
        found = torch.autograd.grad(outputs, inputs, list(map(torch.zeros_like, outputs)), allow_unused=True)
    except RuntimeError:  # the step may never ask for it, or do so on other values
        return [x.requires_grad for x in probes]
    require(all(g is None or g.layout is torch.strided for g in found), "a sparse gradient")
    reached = {id(x) for x, g in zip(inputs, found, strict=True) if g is not None}
    return [id(x) in reached for x in probes]
