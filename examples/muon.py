"""Two optimisers at once: Muon for the hidden matrices and Adam for the rest, against Adam alone."""

import torch

from stagebench import Arm, Study, digits_track
from stagebench.models import MlpTiny


def muon_and_adam(model, lr):
    matrices = [weight for weight in model.features.parameters() if weight.ndim == 2]
    rest = [weight for weight in model.parameters() if all(weight is not matrix for matrix in matrices)]
    return [
        torch.optim.Muon(matrices, lr, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(rest, lr),
    ]


study = Study(
    "muon",
    digits_track(),
    baseline=Arm("Adam", lambda data: MlpTiny(data.inputs, data.outputs)),
    idea=Arm("Muon", optimizer=muon_and_adam),
)
