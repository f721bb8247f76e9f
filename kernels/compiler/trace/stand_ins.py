"""Which value of the graph each PyTorch tensor stands for while a step is recorded.

What varies from step to step is an uninitialised stand-in with its value's strides. Tensors are known by
their storage, so views and in-place writes alias as they do in PyTorch. Any other tensor is a constant.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from ..ir.graph import FLOAT
from ..ir.strides import Shape, View, dense_strides
from ..ops.movement import Mosaic, assemble
from ..ops.value import Builder, Value


@dataclass
class _Storage:
    contents: Value  # any whole view of its latest buffer
    keepalive: Tensor  # or another storage could take its address
    trained: bool = False
    pending: Mosaic | None = None  # parts that were written since
    # Empty, but depends on all that was written. In autograd a part that is not read gets zeros, not None.
    link: Value | None = None

    @property
    def tracked(self) -> bool:
        return (self.link or self.contents).tracked

    def _linked(self, size: int, base: Value | None, parts: list[Any]) -> Value:
        builder = self.contents.builder
        with builder.grad_mode(True):  # the writes are recorded late, under whatever mode reads them
            links = [((0, (0,), (1,)), self.link)] if self.link else []
            return assemble(builder, size, self.contents.dtype, base, parts + links)

    def settle(self) -> None:
        """Puts the pending parts into a new buffer."""
        if self.pending:
            size = self.contents.size
            self.contents = self._linked(
                size, self.contents.restrided((size,), (1,)), list(self.pending.parts.items())
            )
            self.pending = self.link = None

    def read(self, offset: int, shape: Shape, strides: Shape) -> Value:
        """A part comes from where it was written, so that `out[:, t]` does not copy all of `out`."""
        if self.pending and 0 not in shape:
            view = View(self.contents.view.buffer, offset, shape, strides)
            if part := self.contents.viewing(view) if self.pending.misses(view) else self.pending.get(view):
                return self._linked(part.size, None, [((0, shape, dense_strides(shape)), part)]).reshape(
                    *shape
                )
        self.settle()
        return self.contents.viewing(View(self.contents.view.buffer, offset, shape, strides))

    def write(self, view: View, part: Value) -> None:
        if 0 not in view.shape and not (self.pending and self.pending.put(view, part)):
            self.settle()
            self.pending = Mosaic(self.contents.size)
            self.pending.put(view, part)
        self.pending = self.pending or Mosaic(self.contents.size)
        nothing = [((0, (0,), (1,)), each.restrided((0,), (1,))) for each in (self.contents, part)]
        self.link = self._linked(0, None, nothing)


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def require_plain(tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu or tensor.layout != torch.strided:
        raise NotImplementedError("a tensor that is not a plain one on the CPU")


def require_ordinary(tensor: Tensor) -> None:
    if isinstance(tensor.grad_fn, BackwardCFunction):
        raise NotImplementedError("the result of a custom autograd.Function or a backward hook")


class StandIns:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.made_here: dict[int, Tensor] = {}  # constants that the step itself creates, by address
        self.written: dict[int, Tensor] = {}  # tensors from before the step that it writes to
        self._storages: dict[int, _Storage] = {}
        self._detached: dict[int, Tensor] = {}
        self._constants: dict[tuple[int, int], Value] = {}

    def varies(self, tensor: Tensor) -> bool:
        return address(tensor) in self._storages

    def keep(self, tensor: Tensor, trained: bool) -> Value:
        """Makes a parameter, or a buffer that the step updates, a resident."""
        require_plain(tensor)
        whole = tensor.untyped_storage().nbytes() == tensor.nbytes
        if not whole or not tensor.is_contiguous() or self.varies(tensor):
            raise NotImplementedError("a parameter or buffer that is a view of another tensor")
        if (trained or tensor.is_floating_point()) and tensor.dtype != FLOAT:
            raise NotImplementedError(f"a parameter or buffer in {tensor.dtype}")
        value = self.builder.resident(tensor)
        value.tracked = trained and tensor.requires_grad
        self._storages[address(tensor)] = _Storage(value, tensor, trained)
        return value

    def stand_in(self, value: Value) -> Tensor:
        """For a value that is a whole buffer which no other tensor stands for."""
        # requires_grad makes a custom autograd.Function leave its mark on what it returns.
        tensor = torch.empty_strided(
            value.shape, value.view.strides, dtype=value.dtype, requires_grad=value.tracked
        )
        self._storages[address(tensor)] = _Storage(value, tensor)
        return tensor

    def note_view(self, view: Tensor, base: Tensor, detached: bool) -> None:
        if view is not base and (detached or id(base) in self._detached):
            self._detached[id(view)] = view

    def value_of(self, tensor: Tensor) -> Value:
        require_ordinary(tensor)
        storage = self._storages.get(address(tensor))
        if storage is None:
            known = self._constant(tensor)
            value = known.viewing(known.view)
        else:
            value = storage.read(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
            value.tracked = value.tracked and id(tensor) not in self._detached
        value.origin = tensor
        return value

    def _constant(self, tensor: Tensor) -> Value:
        key = id(tensor), tensor._version
        if key not in self._constants:
            require_plain(tensor)
            # The step may still change one of its own; others are read afresh whenever the plan runs.
            value = self.builder.constant(
                tensor.detach().clone() if address(tensor) in self.made_here else tensor
            )
            value.origin = tensor  # keeps its id from being reused
            # Nobody can read the gradient of the step's own leaf, such as the zero that starts a penalty.
            value.tracked = tensor.requires_grad and not (
                tensor.is_leaf and address(tensor) in self.made_here
            )
            self._constants[key] = value
        return self._constants[key]

    def overwrite(self, tensor: Tensor, contents: Value, fresh: bool) -> None:
        """An in-place write. `fresh` says that no tensor stands for the contents' buffer."""
        if not self.varies(tensor):
            self._start_varying(tensor)
        storage, tracking = self._storages[address(tensor)], self.builder.tracking
        if storage.trained:
            raise NotImplementedError("a parameter is changed in place")
        if storage.tracked and (id(tensor) in self._detached or not tracking):
            raise NotImplementedError("an in-place change that autograd does not see")
        view = View(
            storage.contents.view.buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        )
        contents = contents if tracking else contents.detach()
        same_layout = contents.shape == view.shape and contents.permute(view.order).is_contiguous
        if fresh and same_layout and contents.is_whole and storage.contents.viewing(view).is_whole:
            storage.contents, storage.pending, storage.link = contents, None, None
        else:
            storage.write(view, contents.expand(view.shape))

    def _start_varying(self, tensor: Tensor) -> None:
        if address(tensor) not in self.made_here:
            self.written[address(tensor)] = tensor
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        flat = self.builder.constant(tensor.detach().as_strided((elements,), (1,), 0).clone())
        self._storages[address(tensor)] = _Storage(flat, tensor)
