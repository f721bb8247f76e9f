"""An initialisation: do orthogonal weights beat PyTorch's default?"""

from torch import nn

from stagebench import Arm, Study, digits_track
from stagebench.models import MlpTiny


def default(data):
    return MlpTiny(data.inputs, data.outputs)


def orthogonal(data):
    model = default(data)
    for weight in model.parameters():
        if weight.ndim == 2:
            nn.init.orthogonal_(weight)
    return model


study = Study(
    "initialisation",
    digits_track(),
    baseline=Arm("default", default),
    idea=Arm("orthogonal", orthogonal),
)
