"""A layer: does GELU beat ReLU on handwritten digits?"""

from torch import nn

from stagebench import Arm, Study, digits_track


def mlp(activation):
    return nn.Sequential(nn.Linear(64, 64), activation(), nn.Linear(64, 64), activation(), nn.Linear(64, 10))


study = Study(
    "activation",
    digits_track(),
    baseline=Arm("ReLU", lambda: mlp(nn.ReLU)),
    idea=Arm("GELU", lambda: mlp(nn.GELU)),
)
