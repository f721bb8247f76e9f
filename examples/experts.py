"""A mixture of experts: do two of eight small experts for each row beat a dense layer of equal FLOPs?

A loop over the experts would take `x[chosen == expert]`, whose shape depends on the data. Sorting the rows by
expert does the same work in static shapes, and so trains on the native engine.
"""

import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Arm, Study, digits_track


class Experts(nn.Module):
    """[rows, width] to [rows, width]. PyTorch's `grouped_mm` needs widths that are multiples of 4."""

    def __init__(self, width, hidden, experts=8, k=2):
        super().__init__()
        self.k, self.router = k, nn.Linear(width, experts)
        self.up = nn.Parameter(torch.randn(experts, width, hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)

    def forward(self, x):
        scores, chosen = self.router(x).topk(self.k)
        order = chosen.flatten().argsort(stable=True)
        ends = F.one_hot(chosen.flatten(), len(self.up)).sum(0).cumsum(0).int()
        rows = order // self.k
        hidden = F.gelu(F.grouped_mm(x[rows], self.up, offs=ends))
        answers = F.grouped_mm(hidden, self.down, offs=ends) * scores.softmax(1).flatten()[order, None]
        return torch.zeros_like(x).index_add(0, rows, answers)


def around(data, middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(data.inputs, 32), middle, nn.Linear(32, data.outputs))


study = Study(
    "experts",
    digits_track(),
    baseline=Arm(
        "dense", lambda data: around(data, nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)))
    ),
    idea=Arm("two of eight", lambda data: around(data, Experts(32, 32))),
    epochs=20,
)
