// Work across the lanes of kLanes vectors at once.
#pragma once

#include "cpu/simd/vec.h"

namespace stagebench::STAGEBENCH_ISA {

// Lane i of the result is lane Source(i) of a and b laid end to end.
template <auto Source, class V, int... Lane>
STAGEBENCH_INLINE V shuffle(V a, V b) {
  if constexpr (sizeof...(Lane) == kLanes) {
    return __builtin_shufflevector(a, b, Source(Lane)...);
  } else {
    return shuffle<Source, V, Lane..., sizeof...(Lane)>(a, b);
  }
}

template <int Parity>
constexpr int every_other_lane(int lane) {
  return 2 * lane + Parity;
}

// The lanes that one cheap shuffle can mix: those of AVX2 stay within each half of the vector.
constexpr int kGroup = kLanes == 8 ? 4 : kLanes;

// In each group of lanes, interleaves the lower (Half = 0) or upper (Half = 1) halves of a and b.
template <int Half>
STAGEBENCH_INLINE Vec zip(Vec a, Vec b) {
#define PAIR(i) Half *kGroup / 2 + i, Half *kGroup / 2 + i + kLanes
#if defined(__AVX512F__)
  return __builtin_shufflevector(a, b, PAIR(0), PAIR(1), PAIR(2), PAIR(3), PAIR(4), PAIR(5), PAIR(6),
                                 PAIR(7));
#elif defined(__AVX2__)
  return __builtin_shufflevector(a, b, PAIR(0), PAIR(1), PAIR(4), PAIR(5));
#else
  return __builtin_shufflevector(a, b, PAIR(0), PAIR(1));
#endif
#undef PAIR
}

// Transposes the square of groups, and leaves the lanes within each group alone.
STAGEBENCH_INLINE void transpose_groups([[maybe_unused]] Vec (&rows)[kLanes]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
#pragma GCC unroll 4
  for (int i = 0; i < kGroup; ++i) {
    const Vec upper = rows[i], lower = rows[i + kGroup];
    rows[i] = __builtin_shufflevector(upper, lower, 0, 1, 2, 3, 8, 9, 10, 11);
    rows[i + kGroup] = __builtin_shufflevector(upper, lower, 4, 5, 6, 7, 12, 13, 14, 15);
  }
#endif
}

STAGEBENCH_INLINE void transpose_square(Vec (&rows)[kLanes]) {
  transpose_groups(rows);
#pragma GCC unroll 4
  for (int span = 1; span < kGroup; span *= 2) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; i += 2) {
      const int first = i / kGroup * kGroup + i % kGroup / 2;
      zipped[i] = zip<0>(rows[first], rows[first + kGroup / 2]);
      zipped[i + 1] = zip<1>(rows[first], rows[first + kGroup / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// Lane i of the result combines all lanes of rows[i]: three operations a row, not two per halving.
template <class Combine>
STAGEBENCH_INLINE Vec fold_each(Vec (&rows)[kLanes], Combine combine) {
  transpose_groups(rows);
#pragma GCC unroll 4
  for (int i = kGroup; i < kLanes; ++i) rows[i - kGroup] = combine(rows[i - kGroup], rows[i]);
#pragma GCC unroll 4
  for (int half = kGroup / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      rows[i] = combine(zip<0>(rows[i], rows[i + half]), zip<1>(rows[i], rows[i + half]));
    }
  }
  return rows[0];
}

// Lane i is the fold of term(i, column) over the columns, for i < rows <= kLanes. A term covers kLanes
// columns.
template <class Term, class Combine>
STAGEBENCH_INLINE Vec fold_rows(int rows, int64_t columns, float identity, Term term, Combine combine) {
  Vec folds[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) folds[i] = splat(identity);
  for_each_vector(columns, [&](int64_t column, int lanes) __attribute__((always_inline)) {
    const IntVec inside = lane_numbers() < lanes;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i < rows) folds[i] = combine(folds[i], inside ? term(i, column) : splat(identity));
    }
  });
  return fold_each(folds, combine);
}

template <class Term>
STAGEBENCH_INLINE Vec sum_rows(int rows, int64_t columns, Term term) {
  return fold_rows(rows, columns, 0.0f, term, [](Vec a, Vec b) { return a + b; });
}

// to[c][r] = scale * from[r][c]. With `pad`, each row of `to` is filled with zeros up to whole vectors.
void transpose(float* to, int64_t to_stride, const float* from, int64_t from_stride, int64_t rows,
               int64_t columns, float scale = 1.0f, bool pad = false);

}  // namespace stagebench::STAGEBENCH_ISA
