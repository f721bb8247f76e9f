// Vector exp, log, tanh and relatives. All keep NaN; tests/native/test_math.py bounds their errors.
#pragma once

#include "cpu/simd/vec.h"

namespace stagebench::STAGEBENCH_ISA {

// x = power * ln 2 + r with |r| <= ln(2) / 2, and excess = exp(r) - 1. Valid for |x| < 2^20.
struct SplitExp {
  Vec power;
  Vec excess;
};

STAGEBENCH_INLINE SplitExp split_exp(Vec x) {
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it rounds to an integer
  const Vec power = (x * 1.44269504f + kRounder) - kRounder;
  const Vec r = (x - power * 0.693359375f) + power * 2.12194440e-4f;
  const Vec series =
      (((r * 1.3933641e-3f + 8.3691485e-3f) * r + 4.1666465e-2f) * r + 1.6666505e-1f) * r + 0.5f;
  return {power, series * (r * r) + r};
}

// x * 2^power for an integer power in [-150, 128].
STAGEBENCH_INLINE Vec scale_by_power_of_two(Vec x, Vec power) {
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(0xffff, x, power);
#else
  const IntVec whole = __builtin_convertvector(power, IntVec);
  const IntVec half = whole >> 1;
  return x * (Vec)(((BitVec)half + 127) << 23) * (Vec)(((BitVec)whole - (BitVec)half + 127) << 23);
#endif
}

// Valid for x <= 88, as in a softmax.
STAGEBENCH_INLINE Vec exp_no_overflow(Vec x) {
  const SplitExp split = split_exp(at_least(splat(-104.0f), x));
  return scale_by_power_of_two(split.excess + 1.0f, split.power);
}

STAGEBENCH_INLINE Vec exp(Vec x) { return exp_no_overflow(at_most(splat(89.0f), x)); }

}  // namespace stagebench::STAGEBENCH_ISA
