"""A staged procedure: does a small model learn more from a teacher, whose cost the report counts?"""

import torch
import torch.nn.functional as F

from stagebench import Arm, Study, digits_track
from stagebench.models import MlpTiny


def distil(model, x, y, source, temperature):
    with torch.no_grad():
        soft_targets = (source.model(x) / temperature).softmax(-1)
    logits = model(x)
    return F.cross_entropy(logits, y) + temperature**2 * F.cross_entropy(logits / temperature, soft_targets)


teacher = Arm("teacher", lambda data: MlpTiny(data.inputs, data.outputs, width=128))

study = Study(
    "distillation",
    digits_track(),
    baseline=Arm("alone", lambda data: MlpTiny(data.inputs, data.outputs, width=16)),
    idea=Arm("distilled", loss=distil, source=teacher, grid={"temperature": [2.0]}),
)
