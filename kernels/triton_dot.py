"""The matrix product of the generated kernels and of attention."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

_FULL_PRECISION = tl.constexpr("ieee" if triton.knobs.runtime.interpret else "bf16x6")


@triton.jit
def dot(left, right, total):
    """total + left @ right, on the tensor cores and summed in fp32.

    An fp32 operand is split into three bf16 parts, which hold all its 24 bits. Of their nine products, the
    three that are left out are below fp32's rounding.
    """
    return tl.dot(left, right, total, input_precision=_FULL_PRECISION)
