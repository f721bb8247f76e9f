"""The calls with which PyTorch's own Python checks its arguments."""

from torch import Tensor

from .table import RULES, lowers

lowers("_is_all_true")(lambda x: RULES[Tensor.all].lower(x))
lowers("_is_any_true")(lambda x: RULES[Tensor.any].lower(x))
