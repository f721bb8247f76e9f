"""Gain-sparse against dense attention in a vision transformer, on images cut into 64 patches.

python -m stagebench.run examples/own_data/sparse_patches.py --compiled --set path=cifar10
"""

import torch
from attention_layer import Layer, gain_pattern
from torch import nn

from stagebench import Arm, Study, image_track

ACROSS, PATCH = 8, 4


class VisionTransformer(nn.Module):
    def __init__(self, data, pattern=None, width=32):
        super().__init__()
        self.embed = nn.Linear(data.train[0].shape[1] * PATCH**2, width)
        self.positions = nn.Parameter(0.02 * torch.randn(ACROSS**2, width))
        self.layers = nn.Sequential(*(Layer(width, 2, pattern) for _ in range(2)), nn.LayerNorm(width))
        self.head = nn.Linear(width, data.outputs)

    def forward(self, images):
        patches = images.reshape(len(images), -1, ACROSS, PATCH, ACROSS, PATCH).permute(0, 2, 4, 1, 3, 5)
        tokens = self.embed(patches.reshape(len(images), ACROSS**2, -1)) + self.positions
        return self.head(self.layers(tokens).mean(1))


def study(path="cifar10"):
    return Study(
        "sparse_patches",
        image_track(path, size=ACROSS * PATCH, metric="accuracy"),
        baseline=Arm("dense", lambda data: VisionTransformer(data)),
        idea=Arm("gain-sparse", lambda data, seed: VisionTransformer(data, gain_pattern(ACROSS**2, seed))),
        grid={"lr": [0.0006, 0.002, 0.006]},
        epochs=2,
        batch_size=32,
    )
