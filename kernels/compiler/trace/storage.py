"""What one PyTorch storage holds as a step is recorded, through all writes to it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..ir.strides import View, dense_strides
from ..ops.movement import Mosaic, assemble
from ..ops.value import Value

_NOWHERE = 0, (0,), (1,)


@dataclass
class Storage:
    contents: Value  # any whole view of its latest buffer
    keepalive: Tensor  # or another storage could take its address
    read_only: str = ""  # why
    pending: Mosaic | None = None  # parts that were written since
    # Empty, but depends on all that was written. In autograd a part that is not read gets zeros, not None.
    link: Value | None = None
    readers: list[Tensor] = field(default_factory=list)  # that passed on a gradient since the last write
    bypassed: bool = False  # one of them took a pending part, not the buffer
    # One storage in PyTorch, but a `view` had to be a copy here. A write to one outdates the others.
    twins: list["Storage"] = field(default_factory=list)
    outdated: bool = False

    @property
    def tracked(self) -> bool:
        return (self.link or self.contents).tracked

    def view_of(self, tensor: Tensor) -> View:
        if self.outdated:
            raise NotImplementedError("a tensor changed in place through a `view` that is a copy here")
        if tensor.is_complex():
            raise NotImplementedError(f"a tensor in {tensor.dtype}")
        offset = int(tensor.storage_offset())
        return View(self.contents.view.buffer, offset, tuple(tensor.shape), tensor.stride())

    def _linked(self, size: int, base: Value | None, parts: list[Any]) -> Value:
        builder = self.contents.builder
        with builder.grad_mode(True):  # the writes are recorded late, under whatever mode reads them
            links = [(_NOWHERE, self.link)] if self.link else []
            return assemble(builder, size, self.contents.dtype, base, parts + links)

    def flat(self) -> Value:
        """All of it, with the pending parts in their places."""
        flat = self.contents.restrided((self.contents.size,), (1,))
        if self.link:
            parts = list(self.pending.parts.items()) if self.pending else []
            self.contents = flat = self._linked(flat.size, flat, parts)
            self.pending = self.link = None
        return flat

    def read(self, tensor: Tensor) -> Value:
        """A part comes from where it was written, so that `out[:, t]` does not copy all of `out`."""
        if self.pending and 0 < tensor.numel() < self.contents.size:
            view = self.view_of(tensor)
            if part := self.contents.viewing(view) if self.pending.misses(view) else self.pending.get(view):
                self.bypassed, place = True, (0, view.shape, dense_strides(view.shape))
                return self._linked(part.size, None, [(place, part)]).reshape(*view.shape)
        return (self.flat() if self.link else self.contents).viewing(self.view_of(tensor))

    def write(self, tensor: Tensor, part: Value, fresh: bool) -> None:
        """`fresh` says that no tensor stands for the part's buffer."""
        view, self.readers, self.bypassed = self.view_of(tensor), [], False
        for twin in self.twins:
            twin.outdated |= twin is not self
        same_layout = part.shape == view.shape and part.permute(view.order).is_contiguous
        if fresh and same_layout and part.is_whole and self.contents.viewing(view).is_whole:
            self.contents, self.pending, self.link = part, None, None
            return
        part = part.expand(view.shape)
        if part.size and not (self.pending and self.pending.put(view, part)):
            self.flat()
            self.pending = Mosaic(self.contents.size)
            self.pending.put(view, part)
        self.link = self._linked(0, None, [(_NOWHERE, self.contents.emptied()), (_NOWHERE, part.emptied())])
