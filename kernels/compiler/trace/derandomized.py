"""Takes the randomness out of a step, so that an engine and PyTorch can be compared on it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ...modes import keywords_of
from .composite_draws import COMPOSITE_DRAWS

# Where the layers with dropout inside take its probability.
_DROPOUT_ARGUMENT: dict[Any, int] = {
    F.scaled_dot_product_attention: 4,
    F.multi_head_attention_forward: 10,
    **dict.fromkeys((torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu), 5),
}


class WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = keywords_of(func, kwargs)
        if func in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout):
            return args[0] if args else kwargs["input"]
        if func in _DROPOUT_ARGUMENT:
            place = _DROPOUT_ARGUMENT[func]
            if len(args) > place:
                return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
            return func(*args, **{**kwargs, "dropout_p": 0.0})
        if func in (torch.rand_like, torch.randn_like, torch.randint_like) and args:
            return func(args[0].contiguous(), *args[1:], **kwargs)  # they fill in the order of memory
        return func(*args, **kwargs)


class Derandomized(WithoutDropout):
    """Also answers other draws with the same numbers each time that it is entered anew."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)
        self._simplices: dict[int, tuple[Tensor, Tensor]] = {}  # Dirichlet draws, with their concentrations

    def _draw(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        with torch._C.DisableTorchFunction():
            drawn = function(*args, **{**kwargs, "generator": self._generator})
        return drawn.clone()  # where the recorder sees it made

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = keywords_of(func, kwargs)
        if self._simplices:
            args, kwargs = tree_map_only(Tensor, self._simplex_for, (args, kwargs))
        if func in COMPOSITE_DRAWS:
            with self:
                return COMPOSITE_DRAWS[func](*args, **{k: v for k, v in kwargs.items() if k != "generator"})
        if func is torch._standard_gamma:
            return args[0] * (self._draw(torch.rand, args[0].shape) + 0.5)
        if func is torch._sample_dirichlet:
            token = self._draw(torch.rand, args[0].shape)
            self._simplices[id(token)] = token, args[0]
            return token
        if kwargs.get("requires_grad") and func is not Tensor.requires_grad_:
            made = self.__torch_function__(func, types, args, kwargs | {"requires_grad": False})
            return made.requires_grad_()
        if func in (torch.rand, torch.randn, torch.randperm, torch.randint):
            return self._draw(func, *args, **kwargs)
        if func in (torch.rand_like, torch.randn_like):
            return self._draw(torch.rand if func is torch.rand_like else torch.randn, args[0].shape)
        if func in (Tensor.uniform_, Tensor.normal_):
            return args[0].copy_(self._draw(func, torch.empty(args[0].shape), *args[1:], **kwargs))
        if func in (torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_):
            return self._bernoulli(func is Tensor.bernoulli_, *args, **kwargs)
        if func is torch.normal:
            return self._normal(*args, **kwargs)
        return super().__torch_function__(func, types, args, kwargs)

    def _simplex_for(self, tensor: Tensor) -> Tensor:
        """A Dirichlet draw is made inside an autograd.Function, so it is replaced where it is used."""
        if id(tensor) not in self._simplices:
            return tensor
        token, concentration = self._simplices[id(tensor)]
        with torch._C.DisableTorchFunction():
            noise, learned = token.detach() + 0.5, token.requires_grad
        parts = (concentration if learned else concentration.detach()) * noise
        return parts / parts.sum(-1, keepdim=True)

    def _bernoulli(self, in_place: bool, x: Tensor, p: Any = None, **_: Any) -> Tensor:
        chance = p if p is not None else 0.5 if in_place else x
        outcome = (self._draw(torch.rand, x.shape) < chance).to(x.dtype)
        return x.copy_(outcome) if in_place else outcome

    def _normal(self, mean: Any, std: Any = 1.0, size: Any = None, **_: Any) -> Tensor:
        shape = size if size is not None else (mean if isinstance(mean, Tensor) else std).shape
        return self._draw(torch.randn, shape) * std + mean
