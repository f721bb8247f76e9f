"""The vmap engine: runs that take the same step are stacked with torch.func, on any device."""

from .engine import Request, admit, serve

__all__ = ["Request", "admit", "serve"]
