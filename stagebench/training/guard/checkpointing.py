"""`torch.utils.checkpoint` changes no result, so a plan leaves it out, and keeps the activations."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from stagebench.training.guard.values import Saved
from stagebench.user_code import user_line
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.modes import leaves

# Of the checkpointed parts' inputs in one step. Their activations are some tens of times as large.
_MOST_BYTES = 1 << 24


class WithoutCheckpoints:
    """A context for one pass. Inside, `checkpoint(function, ...)` only calls the function.

    The parts must leave the `buffers` alone, since PyTorch would run them twice. Raises Unsupported.
    """

    def __init__(self, buffers: Sequence[Tensor] = ()) -> None:
        self.where: str | None = None  # the line of the latest checkpoint
        self._buffers, self._bytes = buffers, 0

    def __enter__(self) -> None:
        # Importing it here would cost those who never use it.
        self._scope = vars(module) if (module := sys.modules.get("torch.utils.checkpoint")) else {}
        stand_ins = {
            "CheckpointFunction": SimpleNamespace(apply=self._reentrant),
            "_checkpoint_without_reentrant_generator": self._around,
        }
        self._replaced = {name: self._scope[name] for name in stand_ins.keys() & self._scope.keys()}
        self._scope.update({name: stand_ins[name] for name in self._replaced})
        self._bytes = 0

    def __exit__(self, *error: object) -> None:
        self._scope.update(self._replaced)

    def _reentrant(self, function: Callable[..., Any], same_draws: bool, *args: Any) -> Any:
        """It takes a gradient only if one of its arguments does."""
        tracks = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)
        with torch.set_grad_enabled(tracks), contextmanager(self._around)(function, same_draws, None, *args):
            return function(*args)

    def _around(
        self, function: Any, same_draws: bool, contexts: Any, *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        self.where = user_line()
        with torch._C.DisableTorchFunction():
            self._bytes += sum(x.numel() * x.itemsize for x in leaves((args, kwargs), Tensor))
            before = Saved(self._buffers)
        if not same_draws or contexts not in (None, self._scope["noop_context_fn"]):
            raise Unsupported("`checkpoint` with `preserve_rng_state=False` or a `context_fn`", self.where)
        if self._bytes > _MOST_BYTES:
            raise Unsupported("`checkpoint` saves much memory here, which a plan would not", self.where)
        yield
        with torch._C.DisableTorchFunction():
            if not before.holds():
                raise Unsupported("a checkpointed part changes a buffer, and does so twice", self.where)
