"""The workloads' models. Each has hidden layers in `body` and its output layer in `head`."""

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


class Gcn(nn.Module):
    """Two graph convolutions (Kipf and Welling, 2017) and a linear head."""

    def __init__(self, data: Splits, width: int = 32) -> None:
        super().__init__()
        nodes = data.train[0].shape[1]
        self.stem = nn.Linear(data.inputs - nodes, width)
        self.body = nn.Linear(width, width)
        self.head = nn.Linear(width, data.outputs)

    def forward(self, graphs: Tensor) -> Tensor:
        x, adjacency = graphs.split([self.stem.in_features, graphs.shape[1]], -1)
        for layer in (self.stem, self.body):
            x = F.relu(layer(adjacency @ x))
        return self.head(x)
