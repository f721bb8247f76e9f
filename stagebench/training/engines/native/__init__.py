"""The native engine: records a step of ordinary PyTorch, plans it, checks it, and runs it in C++."""

from stagebench.training.engines.native.admission import admit, is_stale
from stagebench.training.engines.native.execution import OperatorTime, backward, profile, train_steps

__all__ = ["OperatorTime", "admit", "backward", "is_stale", "profile", "train_steps"]
