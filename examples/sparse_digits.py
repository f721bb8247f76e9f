"""An attention pattern: gain-sparse against dense attention, on digits cut into 16 patches of 2 x 2."""

from stagebench import Arm, Cyclic, GainGraph, Study, digits_track
from stagebench.models import TransformerTiny


def transformer(pattern=None):
    return TransformerTiny(inputs=4, outputs=10, length=16, width=32, feedforward=64, pattern=pattern)


def study(edges=25):  # a keyword becomes a setting: --set edges=31
    def sparse(seed):
        return transformer(GainGraph.random(16, Cyclic(4), edges, seed).pattern())

    return Study(
        "sparse_digits",
        digits_track(patch=2),
        baseline=Arm("dense", transformer),
        idea=Arm("gain-sparse", sparse),
    )
