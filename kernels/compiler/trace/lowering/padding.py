"""`F.pad`, in each of its modes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ...ops.movement import concatenate, take
from ...ops.value import Value
from .rules import lowers
from .spatial import laid_out, layouts_of


def _bordered(x: Value, axis: int, before: int, after: int, number: float) -> Value:
    """A negative length crops."""
    kept = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    first, last = (x.builder.full(x.narrow(axis, 0, n).shape, number, x.dtype) for n in (before, after))
    return concatenate([*[first] * (before > 0), kept, *[last] * (after > 0)], axis)


@lowers(F.pad)
def pad(x: Value, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    margins = list(enumerate(zip(pad[::2], pad[1::2], strict=True), start=1))
    if mode == "constant":
        for axis, margin in margins:
            x = _bordered(x, -axis, *margin, bool(value) if x.dtype == torch.bool else value or 0)
        return x.viewing(x.view)  # never the argument itself
    channels = -len(margins) - 1
    image = x.move(channels, -1)
    for axis, margin in margins:
        positions = F.pad(torch.arange(x.shape[-axis], dtype=torch.float64)[None], margin, mode)[0]
        image = take(image, -axis - 1, positions.long())
    return laid_out(image.move(-1, channels), *layouts_of(F.pad, x, pad, mode)[0])
