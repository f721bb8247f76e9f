// The two sparse matrix products of attention: a dot product for each pair, and weighted sums of rows.
#pragma once

#include "cpu/simd/sparse_attention_lanes.h"

namespace stagebench::STAGEBENCH_ISA::sparse {

// Rows that are picked from a matrix too large for the nearest caches are asked for this many pairs early.
constexpr int64_t kLookahead = 24;
constexpr int64_t kCacheLine = 16;  // floats

// One head's [position, dim] matrix.
template <class T>
struct Rows {
  T* data;
  int64_t stride;

  STAGEBENCH_INLINE T* operator[](int64_t row) const { return data + row * stride; }
  STAGEBENCH_INLINE Rows from_column(int64_t column) const { return {data + column, stride}; }
};

// A stretch of columns that is held in registers. Only a ragged one pays for a masked last vector.
template <int Vectors, bool Ragged>
struct Panel {
  static constexpr int kVectors = Vectors;
  int last_lanes;

  STAGEBENCH_INLINE Vec read(const float* row, int vector) const {
    const float* from = row + vector * kLanes;
    return Ragged && vector == Vectors - 1 ? load(from, last_lanes) : load(from);
  }

  STAGEBENCH_INLINE void write(float* row, int vector, Vec x) const {
    float* to = row + vector * kLanes;
    if (Ragged && vector == Vectors - 1) return store(to, x, last_lanes);
    store(to, x);
  }

  STAGEBENCH_INLINE void prefetch(const float* row) const {
#pragma GCC unroll 4
    for (int column = 0; column < Vectors * kLanes; column += kCacheLine) __builtin_prefetch(row + column);
  }
};

// Vectors in the widest panel: 64 columns, as far as there are registers for them.
constexpr int kWidestPanel = kLanes == 16 ? 4 : 8;

// Calls body(panel, first column) until `dim` columns are covered.
template <int Vectors = kWidestPanel, class Body>
STAGEBENCH_INLINE void for_each_panel(int64_t dim, Body body, int64_t column = 0) {
  constexpr int kWidth = Vectors * kLanes;
  for (; column + kWidth <= dim; column += kWidth) body(Panel<Vectors, false>{kLanes}, column);
  if (dim - column > kWidth - kLanes) {
    body(Panel<Vectors, true>{static_cast<int>(dim % kLanes)}, column);
  } else if constexpr (Vectors > 1) {
    for_each_panel<(Vectors > 4 ? 4 : Vectors - 1)>(dim, body, column);
  }
}

// Consecutive pairs, from number `first` on: row queries[p] of one matrix meets row keys[p] of another.
struct PairList {
  const int32_t* queries;
  const int32_t* keys;
  int64_t first, count;
};

template <bool Prefetch, class P>
__attribute__((noinline)) void panel_dots(P panel, Rows<const float> by_query, Rows<const float> by_key,
                                          PairList pairs, bool add, float* dots) {
  for (int64_t pair = 0; pair < pairs.count; pair += kLanes) {
    const int lanes = static_cast<int>(smaller<int64_t>(kLanes, pairs.count - pair));
    const auto products = [&](int lane) __attribute__((always_inline)) {
      const float* left = by_query[pairs.queries[pair + lane]];
      const float* right = by_key[pairs.keys[pair + lane]];
      if (Prefetch) panel.prefetch(by_key[pairs.keys[smaller(pair + lane + kLookahead, pairs.count - 1)]]);
      Vec sum = panel.read(left, 0) * panel.read(right, 0);
      for (int i = 1; i < P::kVectors; ++i) sum += panel.read(left, i) * panel.read(right, i);
      return sum;
    };
    if (lanes == kLanes) {
      const Vec sums = sum_each(products);
      store(dots + pair, add ? sums + load(dots + pair) : sums);
    } else {
      const Vec sums = sum_each(
          [&](int lane) __attribute__((always_inline)) { return lane < lanes ? products(lane) : Vec{}; });
      store(dots + pair, add ? sums + load(dots + pair, lanes) : sums, lanes);
    }
  }
}

// dots[first + p] = by_query[queries[p]] . by_key[keys[p]], for dim >= 1.
STAGEBENCH_INLINE void pair_dots(Rows<const float> by_query, Rows<const float> by_key, int64_t dim,
                                 PairList pairs, bool prefetch, float* dots) {
  for_each_panel(dim, [&]<class P>(P panel, int64_t column) {
    const auto kernel = prefetch ? panel_dots<true, P> : panel_dots<false, P>;
    kernel(panel, by_query.from_column(column), by_key.from_column(column), pairs, column > 0,
           dots + pairs.first);
  });
}

// Each row in [begin, end) owns the entries from starts[row] to starts[row + 1].
struct Neighbours {
  const int32_t* starts;
  const int32_t* sources;  // the row that an entry reads
  const int32_t* pairs;    // where an entry's weight is; unused if that is the entry's own number
  int64_t begin, end;
};

// to[row] = sum over the row's entries of weights[pair] * from[source].
struct WeightedSum {
  const float* weights;
  Rows<const float> from;
  Rows<float> to;

  STAGEBENCH_INLINE WeightedSum from_column(int64_t column) const {
    return {weights, from.from_column(column), to.from_column(column)};
  }
};

template <bool Permuted, bool Prefetch, class P, class... Sums>
__attribute__((noinline)) void panel_sums(P panel, Neighbours lists, int64_t column, const Sums&... wanted) {
  constexpr int kSums = sizeof...(Sums);
  const WeightedSum sums[] = {wanted.from_column(column)...};
  int64_t entry = lists.starts[lists.begin];
  const int64_t last = lists.starts[lists.end] - 1;
  for (int64_t row = lists.begin; row < lists.end; ++row) {
    Vec totals[kSums][P::kVectors] = {};
    for (const int64_t end = lists.starts[row + 1]; entry < end; ++entry) {
      const int64_t source = lists.sources[entry], pair = Permuted ? lists.pairs[entry] : entry;
#pragma GCC unroll 2
      for (int s = 0; s < kSums; ++s) {
        if (Prefetch) panel.prefetch(sums[s].from[lists.sources[smaller(entry + kLookahead, last)]]);
        const float weight = sums[s].weights[pair];
#pragma GCC unroll 8
        for (int i = 0; i < P::kVectors; ++i) totals[s][i] += weight * panel.read(sums[s].from[source], i);
      }
    }
#pragma GCC unroll 2
    for (int s = 0; s < kSums; ++s) {
#pragma GCC unroll 8
      for (int i = 0; i < P::kVectors; ++i) panel.write(sums[s].to[row], i, totals[s][i]);
      if (Prefetch) panel.prefetch(sums[s].to[smaller(row + kLookahead, lists.end - 1)]);
    }
  }
}

// Sums over the same lists and of the same width share one walk.
template <bool Permuted, class... Sums>
STAGEBENCH_INLINE void weighted_sums(Neighbours lists, int64_t dim, bool prefetch, const Sums&... sums) {
  for_each_panel<(sizeof...(Sums) == 1 ? kWidestPanel : 4)>(dim, [&]<class P>(P panel, int64_t column) {
    const auto kernel =
        prefetch ? panel_sums<Permuted, true, P, Sums...> : panel_sums<Permuted, false, P, Sums...>;
    kernel(panel, lists, column, sums...);
  });
}

}  // namespace stagebench::STAGEBENCH_ISA::sparse
