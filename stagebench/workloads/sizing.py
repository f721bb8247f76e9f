"""What a model costs at a width, and the width at which it costs as much as another."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from stagebench.study import Arm
from stagebench.tracks.track import Splits, Track
from stagebench.training.api import train
from stagebench.workloads.recipe import first_keywords
from stagebench_kernels.errors import InputError

COSTS = {"parameters": "parameters", "flops": "flops_per_step"}
_FURTHEST = 8  # times the baseline's width, or its fraction
_STRIDES = 32  # to a width


def cost_of(kind: str, model: Callable[..., Any], arm: Arm, track: Track) -> int:
    """From one step on one window, at the arm's first config."""
    data = track.data
    assert isinstance(data, Splits)
    keywords = first_keywords(model, arm, data)
    window = tuple(column[:1] for column in data.train)
    [run] = train(lambda: model(**keywords), window, track.loss, steps=1, engine="eager", threads=1)
    return getattr(run.cost, COSTS[kind])


def matching_width(cost_at: Callable[[int], int], width: int, target: int) -> int:
    """Goes out from `width` until the cost passes the target. Widths that the model refuses are left out."""
    costs, stride = {width: cost_at(width)}, max(width // _STRIDES, 1)
    way = 1 if costs[width] < target else -1
    for each in range(
        width + way * stride, width * _FURTHEST if way > 0 else width // _FURTHEST, way * stride
    ):
        if any(way * (cost - target) >= 0 for cost in costs.values()):
            break
        with contextlib.suppress(InputError):
            costs[each] = cost_at(each)
    return min(costs, key=lambda each: abs(math.log(max(costs[each], 1) / max(target, 1))))
