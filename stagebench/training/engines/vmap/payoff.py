"""Whether a stack beats the eager loop on a CPU.

A stack shares the cost of calling each operator among its runs, but does the arithmetic no faster, and for
some operators several times slower. The estimate leans towards eager. It reads no clock, so that a job takes
the same engine, and gives the same bits, every time.
"""

from stagebench.training.checks.inspection import StepProfile
from stagebench.training.engines.vmap.kinds import Kind

# In units of one eager operator's call, with its share of the backward pass.
_FLOPS = 4e5
_ELEMENTS = 6e3
_EAGER_UPDATE = 3.5  # for each parameter
_STACKED_CALL = 3.0
_STACKED_STEP = 40
_STACKED_ARITHMETIC = 3.0
_STACKING = 3.0  # for each run and parameter, whenever a stack is built
_DRAW = 1.5  # for each run


def stack_pays(
    profile: StepProfile, parameters: int, runs: int, steps: int, kind: Kind | None = None
) -> bool:
    """It takes `steps` at a stretch. Until its `kind` is known, the stacked step counts as the plain one."""
    operations, draws = (kind.operations, kind.draws) if kind else (profile.operations, 0)
    arithmetic = profile.flops / _FLOPS + max(profile.elements, profile.activation_bytes / 4) / _ELEMENTS
    eager = profile.operations + _EAGER_UPDATE * parameters + arithmetic
    shared = _STACKED_CALL * operations + _STACKED_STEP
    return (
        shared / runs + _STACKED_ARITHMETIC * arithmetic + _DRAW * draws + _STACKING * parameters / steps
        < eager
    )
