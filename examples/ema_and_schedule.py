"""A hook and a schedule, as two ideas against one baseline: averaged weights, and a cosine decay."""

import math
from copy import deepcopy

from stagebench import Arm, Study, digits_track
from stagebench.models import MlpTiny


def update_average(run, decay):
    if run.evaluated is run.model:
        run.evaluated = deepcopy(run.model)  # from here on, this is the model that is scored
    for average, weight in zip(run.evaluated.parameters(), run.model.parameters(), strict=True):
        average.lerp_(weight, 1 - decay)


def cosine(step, steps):
    return (1 + math.cos(math.pi * step / steps)) / 2


study = Study(
    "ema_and_schedule",
    digits_track(),
    baseline=Arm("constant rate", lambda data: MlpTiny(data.inputs, data.outputs)),
    idea=[
        Arm("weight EMA", after_step=update_average, grid={"decay": [0.95]}),
        Arm("cosine decay", schedule=cosine),
    ],
)
