"""The vmap engine: runs that take the same step are stacked with torch.func, on any device."""

from .admission import admit
from .engine import Request, serve

__all__ = ["Request", "admit", "serve"]
