"""The three reference models, in ordinary PyTorch. Each is `head(features(x))`."""

import torch
from torch import Tensor, nn

from stagebench_kernels.attention import Pattern, SparseSelfAttention

__all__ = ["MlpTiny", "RnnSmall", "TransformerTiny"]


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
