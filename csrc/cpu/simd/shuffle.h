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

// The cheapest shuffles stay within groups of this many lanes, or move whole groups.
constexpr int kGroup = 4;
constexpr int kGroups = kLanes / kGroup;

template <int Half>
constexpr int zipped_lane(int lane) {
  return lane / kGroup * kGroup + Half * kGroup / 2 + lane % kGroup / 2 + lane % 2 * kLanes;
}

// In each group of lanes, interleaves the lower (Half = 0) or upper (Half = 1) halves of a and b.
template <int Half>
STAGEBENCH_INLINE Vec zip(Vec a, Vec b) {
  return shuffle<zipped_lane<Half>>(a, b);
}

template <int Parity>
constexpr int every_other_group(int lane) {
  return (lane / kGroup * 2 + Parity) * kGroup + lane % kGroup;
}

// Transposes the square of groups, and leaves the lanes within each group alone.
STAGEBENCH_INLINE void transpose_groups(Vec (&rows)[kLanes]) {
#pragma GCC unroll 2
  for (int span = kGroup; span < kLanes; span *= 2) {
#pragma GCC unroll 8
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      const int i = pair / span * 2 * span + pair % span;
      const Vec upper = rows[i], lower = rows[i + span];
      rows[i] = shuffle<every_other_group<0>>(upper, lower);
      rows[i + span] = shuffle<every_other_group<1>>(upper, lower);
    }
  }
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
#pragma GCC unroll 4
  for (int first = 0; first < kLanes; first += kGroup) {
    Vec* four = rows + first;
    const Vec even = combine(zip<0>(four[0], four[2]), zip<1>(four[0], four[2]));
    const Vec odd = combine(zip<0>(four[1], four[3]), zip<1>(four[1], four[3]));
    rows[first / kGroup] = combine(zip<0>(even, odd), zip<1>(even, odd));
  }
#pragma GCC unroll 2
  for (int left = kGroups / 2; left > 0; left /= 2) {
#pragma GCC unroll 2
    for (int i = 0; i < left; ++i) {
      const Vec a = rows[2 * i], b = rows[2 * i + 1];
      rows[i] = combine(shuffle<every_other_group<0>>(a, b), shuffle<every_other_group<1>>(a, b));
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
      if (i < rows)
        folds[i] = combine(folds[i], lanes == kLanes ? term(i, column)
                                     : inside        ? term(i, column)
                                                     : splat(identity));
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
