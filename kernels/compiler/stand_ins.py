"""Which value of the graph each PyTorch tensor stands for while a step is recorded.

What varies from step to step is an uninitialised stand-in with its value's strides. Tensors are known by
their storage, so views and in-place writes alias as they do in PyTorch. Any other tensor is a constant.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from .graph import Graph
from .layout import View
from .operators.movement import assign
from .value import FLOAT, Value, constant, resident


@dataclass
class _Storage:
    buffer: int  # its latest contents
    tracked: bool
    keepalive: Tensor  # or another storage could take its address
    trained: bool = False


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def require_plain(tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu or tensor.layout != torch.strided:
        raise NotImplementedError("a tensor that is not a plain one on the CPU")


class StandIns:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.made_here: dict[int, Tensor] = {}  # constants that the step itself creates, by address
        self.foreign: list[Value] = []  # constants that want a gradient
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
        value = resident(self.graph, tensor)
        value.tracked = trained and tensor.requires_grad
        self._storages[address(tensor)] = _Storage(value.view.buffer, value.tracked, tensor, trained)
        return value

    def stand_in(self, value: Value) -> Tensor:
        """For a value that is a whole buffer which no other tensor stands for."""
        # requires_grad makes a custom autograd.Function leave its mark on what it returns.
        tensor = torch.empty_strided(
            value.shape, value.view.strides, dtype=value.dtype, requires_grad=value.tracked
        )
        self._storages[address(tensor)] = _Storage(value.view.buffer, value.tracked, tensor)
        return tensor

    def note_view(self, view: Tensor, base: Tensor, detached: bool) -> None:
        if view is not base and (detached or id(base) in self._detached):
            self._detached[id(view)] = view

    def value_of(self, tensor: Tensor) -> Value:
        if isinstance(tensor.grad_fn, BackwardCFunction):
            raise NotImplementedError("the result of a custom autograd.Function or a backward hook")
        storage = self._storages.get(address(tensor))
        if storage is None:
            known = self._constant(tensor)
            value = Value(self.graph, known.view, known.dtype, known.tracked)
        else:
            view = View(storage.buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
            value = Value(
                self.graph, view, tensor.dtype, storage.tracked and id(tensor) not in self._detached
            )
        value.origin = tensor
        return value

    def _constant(self, tensor: Tensor) -> Value:
        key = id(tensor), tensor._version
        if key not in self._constants:
            require_plain(tensor)
            # The step may still change one of its own; others are read afresh whenever the plan runs.
            value = constant(
                self.graph, tensor.detach().clone() if address(tensor) in self.made_here else tensor
            )
            value.origin = tensor  # keeps its id from being reused
            # Nobody can read the gradient of the step's own leaf, such as the zero that starts a penalty.
            if tensor.requires_grad and not (tensor.is_leaf and address(tensor) in self.made_here):
                value.tracked = True
                self.foreign.append(value)
            self._constants[key] = value
        return self._constants[key]

    def overwrite(self, tensor: Tensor, contents: Value, fresh: bool) -> None:
        """An in-place write. `fresh` says that no tensor stands for the contents' buffer."""
        if not self.varies(tensor):
            self._start_varying(tensor)
        storage, target = self._storages[address(tensor)], self.value_of(tensor)
        if storage.trained:
            raise NotImplementedError("a parameter is changed in place")
        if storage.tracked and not (target.tracked and self.graph.tracking):
            raise NotImplementedError("an in-place change that autograd does not see")
        same_layout = contents.shape == target.shape and contents.permute(target.order).is_contiguous
        if not (fresh and same_layout and contents.is_whole and target.is_whole):
            contents = assign(target, contents)
        storage.buffer, storage.tracked = contents.view.buffer, contents.tracked

    def _start_varying(self, tensor: Tensor) -> None:
        if address(tensor) not in self.made_here:
            self.written[address(tensor)] = tensor
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        flat = constant(self.graph, tensor.detach().as_strided((elements,), (1,), 0).clone())
        self._storages[address(tensor)] = _Storage(flat.view.buffer, False, tensor)
