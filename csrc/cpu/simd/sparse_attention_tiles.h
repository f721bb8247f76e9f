// The two products of attention on a pattern's tiles, where each row that is loaded serves several pairs.
// A tile has no masked pair, so no work is wasted and a NaN reaches only what depends on it.
#pragma once

#include "cpu/simd/sparse_attention_products.h"

namespace stagebench::STAGEBENCH_ISA::sparse {

// The tiles of the positions [begin, end), where `begin` is a multiple of kTileSide.
struct TileRange {
  TileLists lists;
  int64_t begin, end;
};

// dots[pair] = by_query[its query] . by_key[its key]
inline void tile_dots(TileRange range, Rows<const float> by_query, Rows<const float> by_key, int64_t dim,
                      float* dots) {
  constexpr int kQueries = kRegisters == 32 ? kTileSide : kTileSide / 2;  // at once
  constexpr int kFolds = kQueries * kTileSide / kLanes;
  const auto [starts, first_keys, first_pairs] = range.lists;
  for (int64_t list = range.begin / kTileSide; list < range.end / kTileSide; ++list) {
    for (int64_t tile = starts[list]; tile < starts[list + 1]; ++tile) {
      const float* keys = by_key.at(first_keys[tile], 0);
      for (int first = 0; first < kTileSide; first += kQueries) {
        const float* queries = by_query.at(list * kTileSide + first, 0);
        Vec sums[kFolds][kLanes] = {};
        for_each_vector(dim, [&](int64_t column, int lanes) __attribute__((always_inline)) {
          Vec right[kTileSide];
#pragma GCC unroll 4
          for (int j = 0; j < kTileSide; ++j) right[j] = load(keys + j * by_key.stride + column, lanes);
#pragma GCC unroll 4
          for (int i = 0; i < kQueries; ++i) {
            const Vec left = load(queries + i * by_query.stride + column, lanes);
#pragma GCC unroll 4
            for (int j = 0, at = i * kTileSide; j < kTileSide; ++j, ++at) {
              sums[at / kLanes][at % kLanes] += left * right[j];
            }
          }
        });
        float square[kQueries * kTileSide];
#pragma GCC unroll 4
        for (int fold = 0; fold < kFolds; ++fold) {
          store(square + fold * kLanes, fold_each(sums[fold], [](Vec a, Vec b) { return a + b; }));
        }
#pragma GCC unroll 4
        for (int i = 0; i < kQueries; ++i) {
          __builtin_memcpy(dots + first_pairs[tile * kTileSide + first + i], square + i * kTileSide,
                           kTileSide * sizeof(float));
        }
      }
    }
  }
}

template <bool ByKey, class P>
__attribute__((noinline)) void panel_tile_sums(P panel, TileRange range, const float* weights,
                                               Rows<const float> from, Rows<float> to) {
  const auto [starts, others, first_pairs] = range.lists;
  for (int64_t list = range.begin / kTileSide; list < range.end / kTileSide; ++list) {
    Vec totals[kTileSide][P::kVectors];
    const auto for_each_total = [&](auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int own = 0; own < kTileSide; ++own) {
#pragma GCC unroll 4
        for (int i = 0; i < P::kVectors; ++i) visit(own, i);
      }
    };
    float* rows = to.at(list * kTileSide, 0);
    for_each_total([&](int own, int i) { totals[own][i] = panel.read(rows + own * to.stride, i); });
    for (int64_t tile = starts[list]; tile < starts[list + 1]; ++tile) {
      const int32_t* pairs = first_pairs + tile * kTileSide;
#pragma GCC unroll 4
      for (int other = 0; other < kTileSide; ++other) {
        const float* source = from.at(others[tile] + other, 0);
        for_each_total([&](int own, int i) __attribute__((always_inline)) {
          const float weight = ByKey ? (weights + pairs[other])[own] : (weights + pairs[own])[other];
          totals[own][i] += weight * panel.read(source, i);
        });
      }
    }
    for_each_total([&](int own, int i) { panel.write(rows + own * to.stride, i, totals[own][i]); });
  }
}

// Adds the tiles' terms to what `weighted_sums` has written.
template <bool ByKey>
void add_tile_sums(TileRange range, int64_t heads, int64_t dim, const WeightedSum& whole) {
  for (int head = 0; head < heads; ++head) {
    for_each_panel<(kRegisters == 32 ? 4 : 2)>(dim, [&](auto panel, int64_t column) {
      const WeightedSum sum = whole.from_column(column);
      panel_tile_sums<ByKey>(panel, range, sum.weights[head], sum.from.of_head(head), sum.to.of_head(head));
    });
  }
}

}  // namespace stagebench::STAGEBENCH_ISA::sparse
