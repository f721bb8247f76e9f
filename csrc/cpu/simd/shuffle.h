// Work across the lanes of kLanes vectors at once.
#pragma once

#include "cpu/simd/vec.h"

namespace stagebench::STAGEBENCH_ISA {

// Interleaves the lower (Half = 0) or upper (Half = 1) halves of a and b.
template <int Half>
STAGEBENCH_INLINE Vec zip(Vec a, Vec b) {
#define PAIR(i) Half *kLanes / 2 + i, Half *kLanes / 2 + i + kLanes
#if defined(__AVX512F__)
  return __builtin_shufflevector(a, b, PAIR(0), PAIR(1), PAIR(2), PAIR(3), PAIR(4), PAIR(5), PAIR(6),
                                 PAIR(7));
#elif defined(__AVX2__)
  return __builtin_shufflevector(a, b, PAIR(0), PAIR(1), PAIR(2), PAIR(3));
#else
  return __builtin_shufflevector(a, b, PAIR(0), PAIR(1));
#endif
#undef PAIR
}

STAGEBENCH_INLINE void transpose_square(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int span = 1; span < kLanes; span *= 2) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// Lane i of the result combines all lanes of rows[i]: three operations a row, not two per halving.
template <class Combine>
STAGEBENCH_INLINE Vec fold_each(Vec (&rows)[kLanes], Combine combine) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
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
