"""The workloads' models. Each has hidden layers in `body` and its output layer in `head`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagebench.tracks.track import Splits


class Mlp(nn.Module):
    def __init__(self, data: Splits, width: int = 64) -> None:
        super().__init__()
        self.stem = nn.Linear(data.inputs, width)
        self.body = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.head = nn.Linear(width, data.outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(self.stem(x)))


class ImageCnn(nn.Module):
    """For 8 × 8 pixels, which each pooling halves."""

    def __init__(self, data: Splits, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, width, 3, padding=1), nn.MaxPool2d(2), nn.ReLU())
        self.body = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.MaxPool2d(2), nn.ReLU())
        self.head = nn.Linear(2 * 2 * width, data.outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(self.stem(x)).flatten(1))


class SignalCnn(nn.Module):
    """The three strided convolutions of the MNIST-1D paper, which leave 5 of the 40 positions."""

    def __init__(self, data: Splits, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(1, width, 5, 2, 1), nn.ReLU())
        self.body = nn.Sequential(
            nn.Conv1d(width, width, 3, 2, 1), nn.ReLU(), nn.Conv1d(width, width, 3, 2, 1), nn.ReLU()
        )
        self.head = nn.Linear(5 * width, data.outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(self.stem(x[:, None])).flatten(1))


class Gru(nn.Module):
    """Predicts at every position."""

    def __init__(self, data: Splits, width: int = 16) -> None:
        super().__init__()
        self.body = nn.GRU(data.inputs, width, batch_first=True)
        self.head = nn.Linear(width, data.outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x)[0])


class CharacterTransformer(nn.Module):
    """One causal pre-norm block with learned positions."""

    def __init__(self, data: Splits, width: int = 32, heads: int = 2) -> None:
        super().__init__()
        length = data.train[0].shape[1]
        self.stem = nn.Embedding(data.outputs, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.body = nn.TransformerEncoderLayer(
            width, heads, 2 * width, 0.0, batch_first=True, norm_first=True
        )
        self.head = nn.Linear(width, data.outputs)
        self.register_buffer("future", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.body(self.stem(text) + self.positions, self.future, is_causal=True))


class Gcn(nn.Module):
    """Two graph convolutions (Kipf and Welling, 2017) and a linear head."""

    def __init__(self, data: Splits, width: int = 32) -> None:
        super().__init__()
        self.stem = nn.Linear(data.inputs, width)
        self.body = nn.Linear(width, width)
        self.head = nn.Linear(width, data.outputs)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        tail, head = edge_index
        scale = x.new_ones(len(x), 1).index_add(0, head, x.new_ones(len(head), 1)).rsqrt()
        for layer in (self.stem, self.body):
            x = x * scale
            x = F.relu(layer(x.index_add(0, head, x[tail]) * scale))
        return self.head(x)
