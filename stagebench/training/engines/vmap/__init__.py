"""The vmap engine: runs that take the same step are stacked with torch.func, on any device."""

from stagebench.training.engines.vmap.admission import admit
from stagebench.training.engines.vmap.engine import Request, serve

__all__ = ["Request", "admit", "serve"]
