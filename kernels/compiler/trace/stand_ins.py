"""Which value of the graph each PyTorch tensor stands for while a step is recorded.

What varies from step to step is an uninitialised stand-in with its value's strides. Tensors are known by
their storage, so views and in-place writes alias as they do in PyTorch. Any other tensor is a constant.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.distributions.dirichlet import _Dirichlet

from ..ir.graph import FLOAT
from ..ir.strides import View
from ..ops.foreign import as_stored, from_stored
from ..ops.movement import Mosaic
from ..ops.value import Builder, Value
from .lowering.rules import require
from .sparse_tensors import dense_parts
from .storage import Storage


def address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage()._cdata
    except NotImplementedError:  # a sparse tensor is known by its values
        return dense_parts(tensor)[-1].untyped_storage()._cdata


def require_plain(tensor: Tensor) -> None:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    require(plain and (tensor.is_cpu or tensor.is_cuda), "a tensor that is not a plain one")


def require_ordinary(tensor: Tensor) -> None:
    node = tensor.grad_fn
    if isinstance(node, BackwardCFunction) and type(node) is not _Dirichlet._backward_cls:
        raise NotImplementedError("the result of a custom autograd.Function or a backward hook")


def _shares_version(tensor: Tensor, base: Tensor) -> bool:
    """A change through `.data` escapes autograd's count of changes, and one through `.detach()` does not."""
    before = base._version
    torch.autograd.graph.increment_version(tensor)
    return base._version != before


def _flat(tensor: Tensor) -> Tensor:
    """Its whole storage."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


class StandIns:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.made_here: dict[int, Tensor] = {}  # constants that the step itself creates, by address
        self.written: dict[int, Tensor] = {}  # tensors from before the step that it writes to
        self._storages: dict[int, Storage] = {}
        # These three go by the id of a tensor, which `_bases` or a storage keeps alive.
        self._bases: dict[int, tuple[Tensor, Tensor]] = {}  # each view, with what it was taken from
        self._detached: set[int] = set()
        self._leaves: dict[int, Storage] = {}  # autograd parts a tensor from its aliases at `requires_grad_`
        self._constants: dict[tuple[int, int], Value] = {}

    def _storage(self, tensor: Tensor) -> Storage | None:
        return self._leaves.get(id(tensor)) or self._storages.get(address(tensor))

    def varies(self, tensor: Tensor) -> bool:
        return address(tensor) in self._storages or id(tensor) in self._leaves

    def keep(self, tensor: Tensor, trained: bool) -> Value:
        """Makes a parameter, or a buffer that the step updates, a resident."""
        require_plain(tensor)
        whole = tensor.untyped_storage().nbytes() == tensor.nbytes and tensor.is_contiguous()
        require(whole and not self.varies(tensor), "a parameter or buffer that is a view of another tensor")
        if (trained or tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype != FLOAT:
            raise NotImplementedError(f"a parameter or buffer in {tensor.dtype}")
        value = self.builder.resident(tensor)
        value.tracked = trained and tensor.requires_grad
        self._storages[address(tensor)] = Storage(value, tensor, "a parameter is changed in place" * trained)
        return value

    def stand_in(self, value: Value) -> Tensor:
        """For a value that is a whole buffer which no other tensor stands for."""
        # requires_grad makes a custom autograd.Function leave its mark on what it returns.
        _, _, shape, strides = value.view
        tensor = torch.empty_strided(
            shape, strides, dtype=value.dtype, device=self.builder.device, requires_grad=value.tracked
        )
        self._storages[address(tensor)] = Storage(value, tensor)
        return tensor

    def stand_in_as(self, value: Value, dtype: torch.dtype) -> Tensor:
        """The same, for a value that holds complex numbers as pairs, or doubles as their bits."""
        return self.viewed(self.stand_in(value), lambda stored: from_stored(stored, dtype))

    def viewed(self, tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        view = function(tensor)
        if self.varies(tensor):
            self.note_view(view, tensor, detached=False)
        return view

    def holds_bits(self, tensor: Tensor) -> bool:
        """Whether it is a double that varies. One from the data does not count, being held as a float."""
        storage = self._storage(tensor) if tensor.dtype is torch.float64 else None
        return storage is not None and storage.contents.dtype is torch.int64

    def bits_of(self, double: Tensor) -> Value:
        require(self.holds_bits(double) or not self.varies(double), f"a tensor in {double.dtype}")
        return self.value_of(double if self.varies(double) else as_stored(double))

    def note_view(self, view: Tensor, base: Tensor, detached: bool) -> None:
        if view is not base:
            self._bases[id(view)] = view, base
            if detached or id(base) in self._detached:
                self._detached.add(id(view))
            if id(base) in self._leaves:
                self._leaves[id(view)] = self._leaves[id(base)]

    def note_copy(self, copy: Tensor, base: Tensor, read_only: bool = False) -> None:
        """In PyTorch it is a view, or may be one."""
        if address(copy) == address(base):
            return
        storage, twin = self._storage(base), self._storages[address(copy)]
        twin.read_only = "a write through a view that is a copy here" * read_only
        if storage:
            storage.twins = twin.twins = storage.twins or [storage]
            storage.twins.append(twin)

    def value_of(self, tensor: Tensor) -> Value:
        require_ordinary(tensor)
        storage = self._storage(tensor)
        if storage is None:
            known = self._constant(tensor)
            value = known.viewing(known.view)
        else:
            value = storage.read(tensor)
            value.tracked = value.tracked and id(tensor) not in self._detached
            if value.tracked and self.builder.tracking:
                storage.readers.append(tensor)
        value.origin = tensor
        return value

    def _constant(self, tensor: Tensor) -> Value:
        key = id(tensor), tensor._version
        if key not in self._constants:
            require_plain(tensor)
            once = tensor  # what is expanded stays so
            if 0 in tensor.stride():
                once = tensor.detach()[tuple([slice(None if stride else 1) for stride in tensor.stride()])]
            # The step may still change one of its own; others are read afresh whenever the plan runs.
            once = once.detach().clone() if address(tensor) in self.made_here else once
            value = self.builder.constant(once)
            value.tracked = tensor.requires_grad
            value = value.expand(tuple(tensor.shape))
            value.origin = tensor  # keeps its id from being reused
            self._constants[key] = value
        return self._constants[key]

    def overwrite(self, tensor: Tensor, contents: Value, fresh: bool) -> None:
        """An in-place write. `fresh` says that no tensor stands for the contents' buffer."""
        storage, tracking = self._storage(tensor) or self._start_varying(tensor), self.builder.tracking
        require(not storage.read_only, storage.read_only)
        if storage.tracked and (id(tensor) in self._detached or not tracking):
            # PyTorch has run this step, and would have raised had its backward pass needed the old values.
            harmless = not storage.readers and not (tracking and contents.tracked)
            harmless = harmless and _shares_version(tensor, storage.keepalive)
            require(harmless, "an in-place change that autograd does not see")
            with self.builder.grad_mode(True):
                return storage.write(tensor, contents.with_gradient_of(storage.read(tensor)), fresh=True)
        storage.write(tensor, contents if tracking else contents.detach(), fresh)

    def _start_varying(self, tensor: Tensor) -> Storage:
        if address(tensor) not in self.made_here:
            self.written[address(tensor)] = tensor
        self._storages[address(tensor)] = Storage(
            self.builder.constant(as_stored(_flat(tensor)).clone()), tensor
        )
        return self._storages[address(tensor)]

    def adopt(self, tensor: Tensor) -> None:
        """`Variable(x)` and `nn.Parameter(x)` detach without a call that the recorder could see."""
        storage = self._storages.get(address(tensor))
        if storage and (tensor is storage.keepalive or id(tensor) in self._bases):
            return
        ours = storage or address(tensor) in self.made_here
        if id(tensor) in self._leaves or not tensor.is_leaf or not ours:
            return
        if storage and (tensor.requires_grad or storage.keepalive.requires_grad):
            self.note_view(tensor, storage.keepalive, detached=True)
        if tensor.requires_grad:
            self.make_leaf(tensor)

    def make_leaf(self, tensor: Tensor) -> None:
        """As `tensor.requires_grad_()`. It gets a buffer of its own, which gathers only its gradient."""
        storage, made_here = self._storage(tensor), address(tensor) in self.made_here
        if storage.tracked and id(tensor) not in self._detached if storage else tensor.requires_grad:
            return
        require_plain(tensor)
        require(tensor.dtype == FLOAT, f"a tensor in {tensor.dtype}")
        reason = "a tensor is changed in place after `requires_grad_`"
        if storage := storage or (self._start_varying(tensor) if made_here else None):
            storage.read_only = storage.read_only or reason
            tensor.requires_grad_()
        leaf = (storage.flat() if storage else self.builder.constant(_flat(tensor))).detach().clone()
        leaf.tracked = True
        self._leaves[id(tensor)] = Storage(leaf, tensor, reason)
        self._detached.discard(id(tensor))

    def target_of(self, tensor: Tensor) -> View:
        """The view whose gradient is the tensor's. A buffer gathers the gradients of all its views."""
        storage = self._storage(tensor)
        if storage is None or not storage.tracked:
            raise NotImplementedError(
                "by a tensor from outside the step; use `.detach().requires_grad_()` on it"
            )
        storage.flat()
        view, own = storage.view_of(tensor), Mosaic(storage.contents.size)
        own.put(view, storage.contents)
        readers = [] if tensor is storage.keepalive else storage.readers
        others = [x for x in readers if not self._is_of(x, tensor)]
        if storage.bypassed or view.repeated_axes or not all(own.misses(storage.view_of(x)) for x in others):
            raise NotImplementedError("by a view whose elements the step also reads through another tensor")
        return view

    def _is_of(self, view: Tensor, base: Tensor) -> bool:
        while view is not base and id(view) in self._bases:
            view = self._bases[id(view)][1]
        return view is base
