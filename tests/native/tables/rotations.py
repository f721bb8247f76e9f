"""Complex numbers as rotary embeddings use them, and attention with fewer keys' than queries' heads."""

import torch
import torch.nn.functional as F

PAIRS, HEADS = (6, 5, 2), (4, 6, 9, 8)
TURNS = torch.polar(torch.ones(9, 4), torch.outer(torch.arange(9.0), 0.1 ** torch.arange(4.0)))
as_complex, as_real = torch.view_as_complex, torch.view_as_real


def rotated(x):
    return as_real(as_complex(x.reshape(*x.shape[:-1], -1, 2)) * TURNS).flatten(-2)


def parts(z):
    return z.real, z.imag


def grouped(**options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


TABLE = {
    "rotary embedding": (rotated, [HEADS]),
    "rotary embedding of a product": (
        lambda x, w: rotated((x @ w / 3).unflatten(-1, (2, 8)).transpose(1, 2).float()),
        [(4, 9, 7), (7, 16)],
    ),
    "learned angles": (
        lambda x, angle: parts(torch.complex(x[..., 0], x[..., 1]) * torch.polar(angle.exp(), angle)),
        [PAIRS, (5,)],
    ),
    "conjugates": (lambda x, y: parts((as_complex(x) * as_complex(y).conj()).conj()[1:]), [PAIRS, PAIRS]),
    "complex sums": (
        lambda x, y: as_real((2j * as_complex(x) - as_complex(y) / 2 + y[..., 0] + (1 - 1j)).sum(1)),
        [PAIRS, PAIRS],
    ),
    "complex exp and abs": (lambda x: ((as_complex(x) / 2).exp() + (1j * x[..., 0]).exp()).abs(), [PAIRS]),
    "complex shapes": (
        lambda x: as_real(torch.cat([as_complex(x).T.reshape(3, 10), -as_complex(x).view(3, 10)], 1)),
        [PAIRS],
    ),
    "grouped-query attention": (grouped(is_causal=True), [HEADS, (4, 2, 9, 8), (4, 2, 9, 8)]),
    "multi-query attention": (grouped(attn_mask=torch.eye(9, 5)), [HEADS, (4, 1, 5, 8), (4, 1, 5, 3)]),
}
