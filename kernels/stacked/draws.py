"""Counter-based random numbers: a draw depends on its row's key, the call and its own position, alone.

Kinds: "bits" (int64, 63 of them), "uniform" in [0, 1), "normal", and "mask" (1 / keep with probability
`keep`, else 0). Both functions map int64 keys [rows] to [rows, count].
"""

import math
from typing import Literal

import torch
from torch import Tensor

Distribution = Literal["bits", "uniform", "normal", "mask"]

_BLOCK = 512


def reference_draw(kind: Distribution, keys: Tensor, call: int, count: int, keep: float = 1.0) -> Tensor:
    stream = _split_mix(keys, torch.full_like(keys, call))
    bits = _split_mix(stream[:, None], torch.arange(count, device=keys.device))
    if kind == "bits":
        return _shifted(bits, 1)
    uniform = _shifted(bits, 40).float() * 2.0**-24
    if kind == "normal":  # Box-Muller, with half a turn from the low bits
        angle = ((bits & 0xFFFFFF) - 0x800000).float() * (math.pi * 2.0**-24)
        return (-2 * (1 - uniform).log()).sqrt() * angle.sin()
    return uniform if kind == "uniform" else (uniform < keep).float() * (1 / keep)


def triton_draw(kind: Distribution, keys: Tensor, call: int, count: int, keep: float = 1.0) -> Tensor:
    from .triton_draws import draw

    out = keys.new_empty((len(keys), count), dtype=torch.int64 if kind == "bits" else torch.float32)
    if count:
        with torch.cuda.device_of(keys):
            grid = (-(-count // _BLOCK), len(keys))
            draw[grid](out, keys.contiguous(), call, count, keep, 1 / keep, KIND=kind, BLOCK=_BLOCK)
    return out


def _split_mix(seed: Tensor, count: Tensor) -> Tensor:
    """SplitMix64's output number `count`. int64 wraps as uint64 does."""
    x = seed + (count + 1) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _shifted(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shifted(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """To the right, without the sign."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)
