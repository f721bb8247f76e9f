"""A regulariser: does an L1 penalty on the weights help on a small table? Its strength is tuned too."""

import torch.nn.functional as F

from stagebench import Arm, Study, diabetes_track
from stagebench.models import MlpTiny


def penalised(model, x, y, strength):
    l1 = sum(weight.abs().sum() for weight in model.parameters() if weight.ndim == 2)
    return F.mse_loss(model(x), y) + strength * l1


study = Study(
    "regulariser",
    diabetes_track(),
    baseline=Arm("no penalty", lambda data: MlpTiny(data.inputs, data.outputs)),
    idea=Arm("L1 penalty", loss=penalised, grid={"strength": [1e-3, 1e-2]}),
    epochs=30,
)
