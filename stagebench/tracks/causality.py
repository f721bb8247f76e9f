"""Refuses a language model that reads its targets from its input, which would win every study."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagebench.training.process import capture
from stagebench_kernels.errors import InputError

from .supervised import logits_of

_FEWEST_PROBES, _MOST_PROBES = 8, 64
_ROWS_PER_PROBE = 32  # so that the check stays a small part of the metric's work
_FAINT, _AUDIBLE = 0.01, 0.1  # sizes of a tensor's largest weight
# Shares of the largest score.
_ROUNDING, _MOST_NOISE = 1e-4, 1e-3


def check_causal(model: nn.Module, x: Tensor) -> None:
    """Changes the later tokens of a window of x, and expects the earlier predictions to stay."""
    length = x.shape[1]
    positions = torch.arange(length, device=x.device)
    probes = min(max(len(x) // _ROWS_PER_PROBE, _FEWEST_PROBES), _MOST_PROBES)
    # Probe k has other tokens from cuts[k] on. An odd stride also cuts inside a model's blocks. The last
    # probe is unchanged, and measures the noise.
    cuts = positions[1 :: length // probes | 1]
    ahead = positions >= torch.cat([cuts, cuts.new_tensor([length])])[:, None]
    others = (x[0] == 0).to(x.dtype)  # every alphabet has the ids 0 and 1
    call = _with_faint_weights_raised(model)
    plain, changed = (
        _with_the_same_draws(call, tokens)
        for tokens in (x[0].repeat(len(ahead), 1), torch.where(ahead, others, x[0]))
    )
    change = (changed - plain).nan_to_num(0).abs().amax(-1)  # a token that is ruled out scores -inf
    noise, scale = change[-1].max(), plain.nan_to_num(neginf=0).abs().max()
    if noise > max(_MOST_NOISE, 2 * torch.finfo(plain.dtype).eps) * scale:
        raise InputError(
            "the model predicts otherwise each time that it gets the same text, so nothing shows that it "
            "does not look ahead: in evaluation mode, keep no state between calls, and draw from the global "
            "generators alone"
        )
    if (leaks := ((change > 10 * noise + _ROUNDING * scale) & ~ahead).nonzero()).numel():
        raise InputError(
            f"the model looks ahead: its prediction at position {int(leaks[0, 1])} changes with later "
            f"characters; give its attention a causal mask, or a causal pattern"
        )


def _with_the_same_draws(call: Callable[[Tensor], Any], tokens: Tensor) -> Tensor:
    """Dropout that is left on in evaluation would drown a leak in noise."""
    generators = capture(tokens.device)
    try:
        return logits_of(call(tokens)).detach()
    finally:
        generators.restore()


def _with_faint_weights_raised(model: nn.Module) -> Callable[[Tensor], Any]:
    """A layer or a gate that starts at zero would hide a leak until training has opened it."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule | nn.DataParallel):
        return model
    weights = {name: _raised(weight) for name, weight in model.named_parameters()}
    # With gradients enabled, no engine answers the call from its plan of the real weights.
    return torch.enable_grad()(functools.partial(torch.func.functional_call, model, weights))


def _raised(parameter: nn.Parameter) -> Tensor:
    weight = parameter.detach()
    if not parameter.requires_grad or not weight.numel() or not (largest := weight.abs().max()) < _FAINT:
        return weight
    if largest > 0:  # its zeros stay, as they may be a mask
        return weight / largest * _AUDIBLE
    return _AUDIBLE * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)).to(weight)
