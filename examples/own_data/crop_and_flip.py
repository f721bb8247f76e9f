"""An augmentation: do random shifts and mirror images raise a small ResNet's accuracy?

python -m stagebench.run examples/own_data/crop_and_flip.py --compiled --set path=cifar10
"""

import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Arm, Study, image_track


def convolution(inputs, outputs, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs)
    )


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second = convolution(channels, channels), convolution(channels, channels)

    def forward(self, x):
        return (x + self.second(self.first(x).relu())).relu()


def resnet(data, width=16):
    return nn.Sequential(
        *(convolution(data.train[0].shape[1], width, stride=2), nn.ReLU(), Residual(width)),
        *(convolution(width, 2 * width, stride=2), nn.ReLU(), Residual(2 * width)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, data.outputs)),
    )


def crop_and_flip(x, shift):
    """Each image is cut from its padded self at a random place, and half of them are mirrored."""
    (n, channels, height, width), device = x.shape, x.device
    x = F.pad(torch.where(torch.rand(n, 1, 1, 1, device=device) < 0.5, x.flip(3), x), [shift] * 4)
    top, left = (torch.randint(2 * shift + 1, (n, 1, 1, 1), device=device) for _ in range(2))
    rows, columns = (
        top + torch.arange(height, device=device)[:, None],
        left + torch.arange(width, device=device),
    )
    x = x.gather(2, rows.expand(n, channels, height, width + 2 * shift))
    return x.gather(3, columns.expand(n, channels, height, width))


def study(path="cifar10", size=16, shift=2):
    def augmented(model, x, y):
        return F.cross_entropy(model(crop_and_flip(x, shift)), y)

    return Study(
        "crop_and_flip",
        image_track(path, size, metric="accuracy"),
        baseline=Arm("plain", resnet),
        idea=Arm("crop and flip", loss=augmented),
        grid={"lr": [0.003, 0.01, 0.03]},
        epochs=8,
    )
