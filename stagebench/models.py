"""The reference models, in ordinary PyTorch. Each is `head(features(x))`."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagebench_kernels.attention import Pattern, SparseSelfAttention
from stagebench_kernels.errors import InputError

__all__ = ["Gpt", "MlpTiny", "RnnSmall", "RotaryAttention", "SwiGlu", "TransformerTiny"]

Part = Callable[[int], nn.Module]  # of the width

# QK-norm bounds a score by the root of the head size, at which a small head could not single out a position.
_LARGEST_SCORE = 10
_EMBEDDING_STD = 0.3  # at PyTorch's 1, the layers' first outputs hardly count


class MlpTiny(nn.Module):
    """Two hidden ReLU layers: [batch, inputs] to [batch, outputs]."""

    def __init__(self, inputs: int = 16, outputs: int = 6, width: int = 64) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))


class RnnSmall(nn.Module):
    """One GRU layer and a linear head on its last state: [batch, length, inputs] to [batch, outputs]."""

    def __init__(self, inputs: int = 3, outputs: int = 2, width: int = 64) -> None:
        super().__init__()
        self.gru = nn.GRU(inputs, width, batch_first=True)
        self.head = nn.Linear(width, outputs)

    def features(self, x: Tensor) -> Tensor:
        """Each position's state, [batch, length, width]."""
        return self.gru(x)[0]

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x)[:, -1])


class SparseEncoderLayer(nn.Module):
    """A post-norm nn.TransformerEncoderLayer without dropout that attends only along `pattern`.

    With `labels`, an integer for each of the pattern's pairs, it learns a score bias per head and label.
    """

    def __init__(
        self, width: int, heads: int, feedforward: int, pattern: Pattern, labels: Tensor | None = None
    ) -> None:
        super().__init__()
        self.self_attn = SparseSelfAttention(width, heads, pattern)
        self.linear1 = nn.Linear(width, feedforward)
        self.linear2 = nn.Linear(feedforward, width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.labels: Tensor | None
        self.register_buffer("labels", labels)
        if labels is not None:
            self.label_bias = nn.Parameter(torch.zeros(heads, int(labels.max()) + 1))

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.labels is None else self.label_bias[:, self.labels]
        x = self.norm1(x + self.self_attn(x, pair_bias=bias))
        return self.norm2(x + self.linear2(self.linear1(x).relu()))


class TransformerTiny(nn.Module):
    """Post-norm encoder layers with learned positions, no dropout, and a linear head over all positions.

    Maps [batch, length, inputs] to [batch, outputs]. With a `pattern` the attention is sparse, and the
    parameters keep their names. `labels` is as in SparseEncoderLayer.
    """

    def __init__(
        self,
        inputs: int = 1,
        outputs: int = 1,
        length: int = 32,
        width: int = 64,
        heads: int = 2,
        feedforward: int = 128,
        layers: int = 2,
        pattern: Pattern | None = None,
        labels: Tensor | None = None,
    ) -> None:
        super().__init__()

        def layer() -> nn.Module:
            if pattern is None:
                return nn.TransformerEncoderLayer(width, heads, feedforward, dropout=0.0, batch_first=True)
            return SparseEncoderLayer(width, heads, feedforward, pattern, labels)

        self.embed = nn.Linear(inputs, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.layers = nn.Sequential(*(layer() for _ in range(layers)))
        self.head = nn.Linear(length * width, outputs)

    def features(self, x: Tensor) -> Tensor:
        """Each position's state, [batch, length, width]."""
        return self.layers(self.embed(x) + self.positions)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x).flatten(1))


class RotaryAttention(nn.Module):
    """Causal self-attention with normalised queries and keys (QK-norm) and rotary positions (RoPE).

    It takes any width, and by default has two heads, or more of about 16. A subclass may replace `rotate`,
    or `attend`.
    """

    def __init__(self, width: int, context: int = 64, heads: int | None = None) -> None:
        super().__init__()
        heads = heads or max(2, width // 16)
        self.head_size = size = 2 * max(round(width / heads / 2), 1)
        self.qkv = nn.Linear(width, 3 * heads * size, bias=False)
        self.out = nn.Linear(heads * size, width, bias=False)
        angles = torch.outer(torch.arange(context), 10_000 ** -(torch.arange(0, size, 2) / size))
        self.query_gain: Tensor
        self.cos: Tensor
        self.sin: Tensor
        self.register_buffer("query_gain", torch.full([size], _LARGEST_SCORE / size**0.5), persistent=False)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x: Tensor) -> Tensor:
        """Of [batch, heads, length, head size]."""
        if x.shape[2] > len(self.cos):
            raise InputError(
                f"the model has a context of {len(self.cos)}, but gets {x.shape[2]} tokens: give it "
                f"context={x.shape[2]}, which in a study is data.inputs"
            )
        cos, sin = self.cos[: x.shape[2]], self.sin[: x.shape[2]]
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, self.head_size)).permute(2, 0, 3, 1, 4)
        q, k = F.rms_norm(q, (self.head_size,), self.query_gain), F.rms_norm(k, (self.head_size,))
        mixed = self.attend(self.rotate(q), self.rotate(k), v)
        return self.out(mixed.transpose(1, 2).flatten(2))


class SwiGlu(nn.Module):
    """With about the parameters of a plain feed-forward layer that is four times as wide."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 8 * max(round(width / 3), 1)
        self.up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * value)


class PreNormBlock(nn.Module):
    def __init__(self, width: int, attention: Part, feed_forward: Part, norm: Part) -> None:
        super().__init__()
        self.attention_norm, self.attention = norm(width), attention(width)
        self.feed_forward_norm, self.feed_forward = norm(width), feed_forward(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed_forward(self.feed_forward_norm(x))


class Gpt(nn.Module):
    """A causal language model: [batch, length] tokens to [batch, length, vocabulary] scores.

    Each part is a function of the width that returns a module, which keeps the shape [batch, length, width].
    By default they are `RotaryAttention`, `SwiGlu` and `nn.RMSNorm`. The hidden layers are in `body`.
    """

    def __init__(
        self,
        vocabulary: int,
        width: int,
        context: int = 64,
        *,
        layers: int = 2,
        attention: Part | None = None,
        feed_forward: Part | None = None,
        norm: Part | None = None,
    ) -> None:
        super().__init__()
        norm = norm or nn.RMSNorm
        parts = attention or partial(RotaryAttention, context=context), feed_forward or SwiGlu, norm
        self.stem = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.stem.weight, std=_EMBEDDING_STD)
        self.body = nn.Sequential(*(PreNormBlock(width, *parts) for _ in range(layers)))
        self.norm = norm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def features(self, tokens: Tensor) -> Tensor:
        """Each position's state, [batch, length, width]."""
        return self.norm(self.body(self.stem(tokens)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.features(tokens))
