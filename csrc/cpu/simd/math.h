// Vector exp, log, tanh and relatives. All keep NaN; tests/native/test_math.py bounds their errors.
#pragma once

#include "cpu/simd/vec.h"

namespace stagebench::STAGEBENCH_ISA {

// The constant term comes first.
template <class... Higher>
STAGEBENCH_INLINE Vec polynomial(Vec x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(lowest);
  } else {
    return polynomial(x, higher...) * x + lowest;
  }
}

// exp(x) = scale * exp(rest), where scale is a power of two and |rest| <= log(2) / 2.
struct Reduced {
  Vec scale;
  Vec rest;
};

// Valid for |x| <= 88; at -88 the scale is 0.
STAGEBENCH_INLINE Reduced reduce_exp(Vec x, Vec halvings = Vec{}) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits with an exponent's bias.
  const Vec rounder = 12582912.0f + 127 - halvings;
  const Vec biased = x * 1.44269504f + rounder, power = biased - rounder;
  return {(Vec)((BitVec)biased << 23), (x - power * 0.693359375f) + power * 2.12194440e-4f};
}

// exp(x) = scale * (1 + excess)
struct SplitExp {
  Vec scale;
  Vec excess;
};

STAGEBENCH_INLINE SplitExp split_exp(Vec x, Vec halvings = Vec{}) {
  const auto [scale, r] = reduce_exp(x, halvings);
  const Vec square = r * r;
  const Vec upper = square * 1.3933641e-3f + (r * 8.3691485e-3f + 4.1666465e-2f);
  const Vec series = upper * square + (r * 1.6666505e-1f + 0.5f);
  return {scale, series * square + r};
}

// Valid for x <= 88, as in a softmax.
STAGEBENCH_INLINE Vec exp_no_overflow(Vec x) {
  const SplitExp split = split_exp(at_least(splat(-88.0f), x));
  return split.excess * split.scale + split.scale;
}

// Valid for |x| <= 1/2.
STAGEBENCH_INLINE Vec exp2_of_fraction(Vec x) {
  return polynomial(x, 1.0f, 0.693146978f, 0.24022242f, 0.0555073376f, 0.009671518f, 0.00132647425f);
}

// Cheaper than exp where an absolute error will do, since the argument is rounded. Valid for x <= 127.
STAGEBENCH_INLINE Vec exp2_no_overflow(Vec x) {
  constexpr float kRounder = 12582912.0f + 127;
  x = at_least(splat(-127.0f), x);
  const Vec biased = x + kRounder, r = x - (biased - kRounder);
  return exp2_of_fraction(r) * (Vec)((BitVec)biased << 23);
}

// exp(x) for x <= 0, with an error that is small beside 1, if not beside a result near 0.
STAGEBENCH_INLINE Vec softmax_weight(Vec x) {
  constexpr float kRounder = 12582912.0f + 127, kLog2OfE = 1.44269504f;
  x = at_least(splat(-88.0f), x);
  const Vec biased = x * kLog2OfE + kRounder;
  return exp2_of_fraction(x * kLog2OfE + (kRounder - biased)) * (Vec)((BitVec)biased << 23);
}

// Positive arguments give half the result first, since the scale cannot reach 2^128.
STAGEBENCH_INLINE Vec exp(Vec x) {
  const Vec halvings = x > 0.0f ? splat(1.0f) : Vec{};
  const SplitExp split = split_exp(at_least(splat(-88.0f), at_most(splat(89.0f), x)), halvings);
  return (split.excess + 1.0f) * split.scale * (halvings + 1.0f);
}

// Valid for x <= 88.
STAGEBENCH_INLINE Vec expm1_no_overflow(Vec x) {
  const SplitExp split = split_exp(at_least(splat(-20.0f), x));
  return split.excess * split.scale + (split.scale - 1.0f);
}

STAGEBENCH_INLINE Vec expm1(Vec x) { return x > 20.0f ? exp(x) : expm1_no_overflow(x); }

// exp(x) = scale * (even + odd) / (even - odd), by Pade. It suits functions that divide anyway.
struct ExpRatio {
  Vec scale, even, odd;
};

STAGEBENCH_INLINE ExpRatio exp_ratio(Vec x, float reach) {
  const auto [scale, r] = reduce_exp(at_least(splat(-reach), at_most(splat(reach), x)));
  const Vec square = r * r;
  return {scale, square * 0.1f + 1.0f, r * (square * (1.0f / 120) + 0.5f)};
}

STAGEBENCH_INLINE Vec sigmoid(Vec x) {
  const auto [scale, even, odd] = exp_ratio(x, 88.0f);
  const Vec above = (even + odd) * scale;
  return above / (above + (even - odd));
}

// (exp(2x) - 1) / (exp(2x) + 1), in a form that keeps its relative accuracy near zero.
STAGEBENCH_INLINE Vec tanh(Vec x) {
  const auto [scale, even, odd] = exp_ratio(x + x, 20.0f);
  const Vec less = scale - 1.0f, more = scale + 1.0f;
  return (less * even + more * odd) / (more * even + less * odd);
}

// x = 2^power * m with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)).
STAGEBENCH_INLINE Vec log(Vec x) {
  const IntVec power = (IntVec)((BitVec)x - 0x3f3504f3u) >> 23;
  const Vec m = (Vec)((BitVec)x - ((BitVec)power << 23));
  const Vec s = (m - 1.0f) / (m + 1.0f);
  const Vec z = s * s;
  const Vec series = ((z * (2.0f / 9) + 2.0f / 7) * z + 2.0f / 5) * z + 2.0f / 3;
  const Vec finite = __builtin_convertvector(power, Vec) * 0.693147181f + (s * z * series + (s + s));
  const Vec special = x == 0.0f ? splat(-kInfinity) : (x > 0.0f ? x : splat(__builtin_nanf("")));
  return ((x > 0.0f) & (x < kInfinity)) ? finite : special;
}

// The second term puts back what rounding 1 + x lost.
STAGEBENCH_INLINE Vec log1p(Vec x) {
  const Vec sum = x + 1.0f;
  return log(sum) + (((sum > 0.0f) & (sum < kInfinity)) ? (x - (sum - 1.0f)) / sum : Vec{});
}

// log(1 + e) = 2 atanh(e / (2 + e)) with e = exp(x), from a minimax fit. Valid for x <= 0.
STAGEBENCH_INLINE Vec log1p_of_exp(Vec x) {
  const Vec e = exp_no_overflow(x), s = e / (e + 2.0f), z = s * s;
  return s * polynomial(z, 2.0f, 0.666664124f, 0.400216848f, 0.27999422f, 0.280229449f);
}

STAGEBENCH_INLINE Vec with_sign_of(Vec sign, Vec magnitude) {
  return (Vec)((BitVec)magnitude | ((BitVec)sign & 0x80000000u));
}

// The standard normal's mass beyond |x|, from a minimax fit to its logarithm.
STAGEBENCH_INLINE Vec normal_tail(Vec x) {
  return exp2_no_overflow(polynomial(abs(x), -1.0f, -1.151106f, -0.459198296f, -0.0525336154f, 7.12686637e-3f,
                                     -1.91704341e-4f, -1.61293516e-4f, 3.37377496e-5f, -2.3349437e-6f));
}

STAGEBENCH_INLINE Vec erf(Vec x) {
  const Vec z = x * x;
  const Vec taylor = (((z * (1.0f / 216) - 1.0f / 42) * z + 0.1f) * z - 1.0f / 3) * z + 1.0f;
  return z < 0.1f ? x * 1.128379167f * taylor : with_sign_of(x, 1.0f - 2.0f * normal_tail(x * 1.414213562f));
}

STAGEBENCH_INLINE Vec normal_cdf(Vec x) {
  const Vec tail = normal_tail(x);
  return x > 0.0f ? 1.0f - tail : tail;
}

STAGEBENCH_INLINE Vec normal_density(Vec x) { return exp2_no_overflow(x * x * -0.72134752f - 1.32574806f); }

// To the nearest integer, ties to even.
STAGEBENCH_INLINE Vec round(Vec x) {
  constexpr float kFirstWithoutFraction = 8388608.0f;
  const Vec rounded = (abs(x) + kFirstWithoutFraction) - kFirstWithoutFraction;
  return abs(x) < kFirstWithoutFraction ? with_sign_of(x, rounded) : x;
}

STAGEBENCH_INLINE Vec floor(Vec x) {
  const Vec nearest = round(x);
  return nearest > x ? nearest - 1.0f : nearest;
}

// sin(x + quarter_turns * pi / 2). Beyond |x| = 8,192 the three-part pi is too short, and libm takes over.
STAGEBENCH_INLINE Vec shifted_sin(Vec x, int quarter_turns) {
  constexpr float kReach = 8192.0f;
  const Vec turns = round(abs(x) < kReach ? x * 0.636619772f : Vec{});
  const Vec r = ((x - turns * 1.5703125f) - turns * 4.837512969970703125e-4f) - turns * 7.54978995e-8f;
  const Vec z = r * r;
  const Vec sine = (((z * (1.0f / 362880) - 1.0f / 5040) * z + 1.0f / 120) * z - 1.0f / 6) * z * r + r;
  const Vec cosine = (((z * (1.0f / 40320) - 1.0f / 720) * z + 1.0f / 24) * z - 0.5f) * z + 1.0f;
  const IntVec quadrant = __builtin_convertvector(turns, IntVec) + quarter_turns;
  const Vec magnitude = (quadrant & 1) != 0 ? cosine : sine;
  Vec result = (quadrant & 2) != 0 ? -magnitude : magnitude;
  if (sum_lanes(abs(x) < kReach ? Vec{} : splat(1.0f))[0] > 0) {
    for (int i = 0; i < kLanes; ++i) {
      if (!(abs(x)[i] < kReach)) result[i] = quarter_turns ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
    }
  }
  return result;
}

STAGEBENCH_INLINE Vec sin(Vec x) { return shifted_sin(x, 0); }
STAGEBENCH_INLINE Vec cos(Vec x) { return shifted_sin(x, 1); }

}  // namespace stagebench::STAGEBENCH_ISA
