"""Gain-sparse against dense causal attention in a character model with a context of 256.

python -m stagebench.run examples/own_data/sparse_characters.py --compiled --set path=shakespeare.txt
"""

import torch
from attention_layer import Layer, gain_pattern
from torch import nn

from stagebench import Arm, Study, text_track


class CharacterModel(nn.Module):
    def __init__(self, letters, context, pattern=None, width=32):
        super().__init__()
        self.embed = nn.Embedding(letters, width)
        self.positions = nn.Parameter(torch.randn(context, width))
        self.layers = nn.Sequential(*(Layer(width, 2, pattern, causal=True) for _ in range(2)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, letters))

    def forward(self, text):
        return self.head(self.layers(self.embed(text) + self.positions))


def study(path="shakespeare.txt", context=256, windows=1024):
    def sparse(data, seed):
        return CharacterModel(data.outputs, context, gain_pattern(context, seed))

    return Study(
        "sparse_characters",
        text_track(path, context, windows=windows),
        baseline=Arm("dense", lambda data: CharacterModel(data.outputs, context)),
        idea=Arm("gain-sparse", sparse),
        grid={"lr": [0.006, 0.02, 0.06]},
        epochs=1,
        batch_size=4,
    )
