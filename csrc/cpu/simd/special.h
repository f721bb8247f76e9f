// Rarer functions: inverse angles as vectors, and the gamma and error families one number at a time.
#pragma once

#include <math.h>

#include "cpu/simd/math.h"

#if defined(__APPLE__)
extern "C" float lgammaf_r(float, int*);  // Apple's math.h hides it unless _REENTRANT is defined
#endif

namespace stagebench::STAGEBENCH_ISA {

template <class Function>
STAGEBENCH_INLINE Vec each_lane(Function function, Vec a, Vec b = Vec{}) {
  for (int i = 0; i < kLanes; ++i) a[i] = function(a[i], b[i]);
  return a;
}

// The angle is folded to within pi / 8 of zero, where nine terms of the arctangent's series suffice.
STAGEBENCH_INLINE Vec atan2(Vec y, Vec x) {
  const Vec low = at_most(abs(x), abs(y)), high = at_least(abs(x), abs(y));
  const Vec ratio = low == high ? (high == 0.0f ? Vec{} : splat(1.0f)) : low / high;
  const IntVec far = ratio > 0.41421356f;
  const Vec t = far ? (ratio - 1.0f) / (ratio + 1.0f) : ratio, z = t * t;
  Vec series{};
  for (int n = 17; n > 1; n -= 2) series = (1.0f / n - series) * z;
  Vec angle = (t - t * series) + (far ? splat(0.785398163f) : Vec{});
  angle = abs(y) > abs(x) ? 1.570796327f - angle : angle;
  angle = (IntVec)x < 0 ? 3.141592654f - angle : angle;
  return ((x != x) | (y != y)) ? x + y : with_sign_of(y, angle);
}

STAGEBENCH_INLINE Vec other_leg(Vec x) { return sqrt((1.0f - x) * (1.0f + x)); }

// The inverse of cosh or sinh at x >= 0, from x - 1 or x and the square root's excess. Far out it is log 2x.
STAGEBENCH_INLINE Vec area(Vec x, Vec excess) {
  const IntVec far = x > 1e4f;
  return log1p(far ? x - 1.0f : excess) + (far ? splat(0.693147181f) : Vec{});
}

STAGEBENCH_INLINE Vec asinh(Vec x) {
  return with_sign_of(x, area(abs(x), abs(x) + x * x / (1.0f + sqrt(1.0f + x * x))));
}

STAGEBENCH_INLINE Vec acosh(Vec x) { return area(x, (x - 1.0f) + sqrt(x - 1.0f) * sqrt(x + 1.0f)); }

STAGEBENCH_INLINE Vec log_add_exp(Vec a, Vec b) {
  return at_least(a, b) + log1p_of_exp(a == b ? Vec{} : -abs(a - b));
}

inline double inverse_power(double x, int s) {
  double result = 1;
  for (x = 1 / x; s; s >>= 1, x *= x) result *= s & 1 ? x : 1;
  return result;
}

// The sum of (x + k)^-s over k >= 0, for x >= 0. For s = 1 it is -digamma(x). Its tail is Euler-Maclaurin's.
inline double hurwitz_zeta(int s, double x) {
  constexpr double kBernoulliOverFactorial[] = {1. / 12, -1. / 720, 1. / 30240, -1. / 1209600, 1. / 47900160};
  double sum = 0;
  for (; x < 6 + 2 * s; ++x) sum += inverse_power(x, s);
  const double first = inverse_power(x, s);
  sum += first / 2 + (s == 1 ? -__builtin_log(x) : inverse_power(x, s - 1) / (s - 1));
  double derivative = first * s / x;
  for (const double coefficient : kBernoulliOverFactorial) {
    sum += coefficient * derivative;
    derivative *= (s + 1.0) * (s + 2.0) / (x * x);
    s += 2;
  }
  return sum;
}

// The derivative of that order of digamma. Below zero, the terms before the first positive one are mirrored.
inline double polygamma(int order, double x) {
  const int s = order + 1;
  double factor = -1;
  for (int i = 1; i <= order; ++i) factor *= -i;
  if (!(x < 0)) return factor * hurwitz_zeta(s, x);
  const double part = x - __builtin_floor(x);
  if (!(part > 0)) return order ? factor * kInfinity : __builtin_nan("");
  const double mirrored = hurwitz_zeta(s, 1 - part) - hurwitz_zeta(s, 1 - x);
  return factor * (hurwitz_zeta(s, part) + (s % 2 ? -mirrored : mirrored));
}

// Not `lgamma`, which writes the sign to a global that threads would share.
inline float log_gamma(float x) {
  int sign;
  return lgammaf_r(x, &sign);
}

// Winitzki's estimate, good to 0.2%, and two of Halley's steps.
inline double inverse_erf(double y) {
  if (__builtin_fabs(y) == 1) return y * kInfinity;
  const double logarithm = __builtin_log1p(-y * y), middle = 4.3307 + logarithm / 2;
  double x =
      __builtin_copysign(__builtin_sqrt(__builtin_sqrt(middle * middle - logarithm / 0.147) - middle), y);
  if (__builtin_fabs(y) < 1e-3) x = y * 0.886226925452758;
  for (int step = 0; step < 2; ++step) {
    const double newton = (__builtin_erf(x) - y) * 0.886226925452758 * __builtin_exp(x * x);
    x -= newton / (1 + x * newton);
  }
  return x;
}

}  // namespace stagebench::STAGEBENCH_ISA
