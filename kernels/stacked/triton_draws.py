# mypy: ignore-errors
"""The kernel behind draws.py. The grid is (blocks of a row, rows)."""

import triton
import triton.language as tl


@triton.jit
def _split_mix(seed, count):
    x = seed + (count + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _sin(x):
    """Taylor's series, right to 1e-7 within a quarter turn of 0. The library's needs local memory."""
    factor = 1.0
    for n in tl.static_range(10, 0, -2):
        factor = 1.0 - x * x * (1.0 / (n * (n + 1))) * factor
    return x * factor


@triton.jit(do_not_specialize=["call"])
def draw(out, keys, call, count, keep, kept_value, KIND: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(1).to(tl.int64)
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    stream = _split_mix(tl.load(keys + row).to(tl.uint64, bitcast=True), tl.cast(call, tl.uint64))
    bits = _split_mix(stream, position.to(tl.uint64))
    uniform = (bits >> 40).to(tl.int32).to(tl.float32) * 2.0**-24
    if KIND == "bits":
        value = (bits >> 1).to(tl.int64)
    elif KIND == "uniform":
        value = uniform
    elif KIND == "normal":
        angle = ((bits & 0xFFFFFF).to(tl.int32) - 0x800000).to(tl.float32) * (3.141592653589793 * 2.0**-24)
        value = tl.sqrt(-2.0 * tl.log(1.0 - uniform)) * _sin(angle)
    else:
        value = tl.where(uniform < keep, kept_value, 0.0)
    tl.store(out + row * count + position, value, position < count)
