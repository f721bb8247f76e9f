// The two sparse matrix products of attention: a dot product for each pair, and weighted sums of rows.
#pragma once

#include "cpu/simd/sparse_attention_lanes.h"
#include "cpu/sparse_attention.h"

namespace stagebench::STAGEBENCH_ISA::sparse {

// Rows that are picked from a matrix too large for the nearest caches are asked for this many pairs early.
constexpr int64_t kLookahead = 24;
constexpr int64_t kCacheLine = 16;  // floats

// The [position, dim] matrix of one head, and of the heads after it.
template <class T>
struct Rows {
  T* data;
  int64_t stride, head_stride;

  STAGEBENCH_INLINE T* at(int64_t row, int head) const { return data + row * stride + head * head_stride; }
  STAGEBENCH_INLINE Rows from_column(int64_t column) const { return {data + column, stride, head_stride}; }
  STAGEBENCH_INLINE Rows of_head(int head) const { return {at(0, head), stride, head_stride}; }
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
template <int Heads>
constexpr int kWidestPanel = Heads > 1 ? kWidestTwinHead / kLanes : (kLanes == 16 ? 4 : 8);

// Calls body(panel, first column) until `dim` columns are covered.
template <int Vectors, class Body>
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

template <int Heads, bool Prefetch, class P>
__attribute__((noinline)) void panel_dots(P panel, Rows<const float> by_query, Rows<const float> by_key,
                                          PairList pairs, bool add, PairValues<float> dots) {
  for_each_vector(pairs.count, [&](int64_t first, int lanes) __attribute__((always_inline)) {
    // A pair's heads are adjacent terms, so that its rows are looked up once.
    const auto products = [&](int term) __attribute__((always_inline)) {
      if (term / Heads >= lanes) return Vec{};
      const int64_t pair = first + term / Heads;
      const float* left = by_query.at(pairs.queries[pair], term % Heads);
      const float* right = by_key.at(pairs.keys[pair], term % Heads);
      if (Prefetch) panel.prefetch(by_key.at(pairs.keys[smaller(pair + kLookahead, pairs.count - 1)], 0));
      Vec sum = panel.read(left, 0) * panel.read(right, 0);
      for (int i = 1; i < P::kVectors; ++i) sum += panel.read(left, i) * panel.read(right, i);
      return sum;
    };
    const auto keep = [&](float* to, Vec sums) __attribute__((always_inline)) {
      store(to + first, add ? sums + load(to + first, lanes) : sums, lanes);
    };
    if constexpr (Heads == 1) {
      keep(dots[0], sum_each(products));
    } else {
      const Vec low = sum_each(products), high = lanes > kLanes / 2 ? sum_each(products, kLanes) : Vec{};
      keep(dots[0], shuffle<every_other_lane<0>>(low, high));
      keep(dots[1], shuffle<every_other_lane<1>>(low, high));
    }
  });
}

// dots[head][first + p] = by_query[queries[p]] . by_key[keys[p]], for dim >= 1.
template <int Heads>
STAGEBENCH_INLINE void pair_dots(Rows<const float> by_query, Rows<const float> by_key, int64_t dim,
                                 PairList pairs, bool prefetch, PairValues<float> dots) {
  for_each_panel<kWidestPanel<Heads>>(dim, [&]<class P>(P panel, int64_t column) {
    const auto kernel = prefetch ? panel_dots<Heads, Heads == 1, P> : panel_dots<Heads, false, P>;
    kernel(panel, by_query.from_column(column), by_key.from_column(column), pairs, column > 0,
           dots.from(pairs.first));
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
  PairValues<float> weights;
  Rows<const float> from;
  Rows<float> to;

  STAGEBENCH_INLINE WeightedSum from_column(int64_t column) const {
    return {weights, from.from_column(column), to.from_column(column)};
  }
};

template <int Heads, bool Permuted, bool Prefetch, class P, class... Sums>
__attribute__((noinline)) void panel_sums(P panel, Neighbours lists, int64_t column, const Sums&... wanted) {
  constexpr int kSums = Heads * sizeof...(Sums);
  const WeightedSum sums[] = {wanted.from_column(column)...};
  int64_t entry = lists.starts[lists.begin];
  const int64_t last = lists.starts[lists.end] - 1;
  for (int64_t row = lists.begin; row < lists.end; ++row) {
    Vec totals[kSums][P::kVectors] = {};
    for (const int64_t end = lists.starts[row + 1]; entry < end; ++entry) {
      const int64_t source = lists.sources[entry], pair = Permuted ? lists.pairs[entry] : entry;
#pragma GCC unroll 4
      for (int s = 0; s < kSums; ++s) {
        const WeightedSum& sum = sums[s / Heads];
        if (Prefetch) panel.prefetch(sum.from.at(lists.sources[smaller(entry + kLookahead, last)], 0));
        const float weight = sum.weights[s % Heads][pair], *from = sum.from.at(source, s % Heads);
#pragma GCC unroll 8
        for (int i = 0; i < P::kVectors; ++i) totals[s][i] += weight * panel.read(from, i);
      }
    }
#pragma GCC unroll 4
    for (int s = 0; s < kSums; ++s) {
      const Rows<float>& to = sums[s / Heads].to;
#pragma GCC unroll 8
      for (int i = 0; i < P::kVectors; ++i) panel.write(to.at(row, s % Heads), i, totals[s][i]);
      if (Prefetch) panel.prefetch(to.at(smaller(row + kLookahead, lists.end - 1), 0));
    }
  }
}

// Sums over the same lists and of the same width share one walk.
template <int Heads, bool Permuted, class... Sums>
STAGEBENCH_INLINE void weighted_sums(Neighbours lists, int64_t dim, bool prefetch, const Sums&... sums) {
  constexpr int kRoom = 8 / (Heads * sizeof...(Sums));
  constexpr int kVectors = kRoom < kWidestPanel<Heads> ? kRoom : kWidestPanel<Heads>;
  for_each_panel<kVectors>(dim, [&]<class P>(P panel, int64_t column) {
    const auto kernel = prefetch ? panel_sums<Heads, Permuted, Heads == 1, P, Sums...>
                                 : panel_sums<Heads, Permuted, false, P, Sums...>;
    kernel(panel, lists, column, sums...);
  });
}

}  // namespace stagebench::STAGEBENCH_ISA::sparse
