"""Steps that the native engine does not take. A stack speeds some of them up, and slows others down."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Case(NamedTuple):
    make_model: Callable[[], nn.Module]
    row: tuple[int, ...]
    batch_size: int = 64


class Last(nn.Module):
    def forward(self, outputs: tuple[Tensor, ...]) -> Tensor:
        return outputs[0][:, -1]


class Neighbours(nn.Module):
    """Sums over the edges of a random graph on the batch's rows, as a graph convolution does."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.edges = torch.randint(nodes, (2, 5 * nodes), generator=torch.Generator().manual_seed(0))

    def forward(self, x: Tensor) -> Tensor:
        messages = x.index_select(0, self.edges[0])
        return torch.zeros_like(x).scatter_add(0, self.edges[1, :, None].expand_as(messages), messages)


def mlp(width: int, *middle: nn.Module) -> nn.Module:
    return nn.Sequential(
        nn.Linear(16, width), nn.ReLU(), *middle, nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4)
    )


def cnn(kind: type[nn.Module], channels: int, positions: int) -> nn.Module:
    layers = kind(1, channels, 3, padding=1), nn.ReLU(), kind(channels, channels, 3, padding=1), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * positions, 4))


def recurrent(kind: type[nn.Module], width: int) -> nn.Module:
    return nn.Sequential(kind(4, width, batch_first=True), Last(), nn.Linear(width, 4))


def encoder(width: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)
    return nn.Sequential(nn.Linear(4, width), layer, nn.Flatten(), nn.Linear(8 * width, 4))


CASES = {
    "MLP of 16": Case(lambda: mlp(16), (16,)),
    "MLP of 64 with dropout": Case(lambda: mlp(64, nn.Dropout(0.1)), (16,)),
    "MLP of 256": Case(lambda: mlp(256), (16,)),
    "1-D CNN of 4": Case(lambda: cnn(nn.Conv1d, 4, 8), (1, 8), 16),
    "1-D CNN of 25": Case(lambda: cnn(nn.Conv1d, 25, 40), (1, 40)),
    "2-D CNN of 2": Case(lambda: cnn(nn.Conv2d, 2, 64), (1, 8, 8), 32),
    "2-D CNN of 8": Case(lambda: cnn(nn.Conv2d, 8, 64), (1, 8, 8)),
    "graph of 100": Case(lambda: mlp(16, Neighbours(100)), (16,), 100),
    "graph of 1,000": Case(lambda: mlp(16, Neighbours(1000)), (16,), 1000),
    "GRU of 16": Case(lambda: recurrent(nn.GRU, 16), (12, 4), 32),
    "LSTM of 16": Case(lambda: recurrent(nn.LSTM, 16), (12, 4), 32),
    "encoder of 16": Case(lambda: encoder(16), (8, 4), 16),
}


def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """The gradient in double precision keeps every case off the native engine."""
    return F.mse_loss(model(x).double().float(), y)


def data(case: Case, batches: int = 10) -> tuple[Tensor, Tensor]:
    generator, rows = torch.Generator().manual_seed(0), batches * case.batch_size
    return torch.randn(rows, *case.row, generator=generator), torch.randn(rows, 4, generator=generator)
