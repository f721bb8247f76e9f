"""An augmentation: does training on blends of two digits, with blended labels, raise the accuracy?"""

import torch
import torch.nn.functional as F

from stagebench import Arm, Study, digits_track
from stagebench.models import MlpTiny


def mixup(model, x, y):
    # Draw with torch: a draw from `random` or NumPy would send the arm to the eager engine.
    share, partner = torch.rand(len(x), 1, device=x.device), torch.randperm(len(x), device=x.device)
    targets = F.one_hot(y, 10).float()
    blend = share * x + (1 - share) * x[partner]
    return F.cross_entropy(model(blend), share * targets + (1 - share) * targets[partner])


study = Study(
    "mixup",
    digits_track(metric="accuracy"),
    baseline=Arm("plain", lambda data: MlpTiny(data.inputs, data.outputs)),
    idea=Arm("mixup", loss=mixup),
    epochs=30,
)
