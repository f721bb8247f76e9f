// Products with so few columns that a tile would leave most lanes empty, as in a model's last layer.
// The vectors run along the depth instead, wholly or in part.
#include "cpu/simd/gemm.h"
#include "cpu/simd/shuffle.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

constexpr int kHeight = 8;
constexpr int64_t kMostDepth = 512;

STAGEBENCH_INLINE void finish_row(const Gemm& g, int64_t row, Vec products) {
  float* c = g.c.data + row * g.c.stride;
  store(c, products + (g.accumulate ? load(c) : g.bias ? load(g.bias) : Vec{}), g.n);
}

void one_column(const Gemm& g) {
  for (int64_t row = 0; row < g.m; ++row) {
    const float *a = g.a.data + row * g.a.row_stride, *b = g.b.data;
    Vec sums[4] = {};
    int64_t done = 0;
    for (; done + 4 * kLanes <= g.k; done += 4 * kLanes) {
      for (int j = 0; j < 4; ++j) sums[j] += load(a + done + j * kLanes) * load(b + done + j * kLanes);
    }
    for_each_vector(g.k - done, [&](int64_t i, int lanes) {
      sums[0] += load(a + done + i, lanes) * load(b + done + i, lanes);
    });
    finish_row(g, row, sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])));
  }
}

constexpr int alternating_lane(int lane) { return lane / 2 + lane % 2 * kLanes; }

STAGEBENCH_INLINE Vec splat_two(const float* from) {
  using PairVec = uint64_t __attribute__((vector_size(sizeof(Vec))));
  uint64_t both;
  __builtin_memcpy(&both, from, sizeof(both));
  return (Vec)(PairVec{} + both);
}

// Each column has two adjacent lanes: one for the even terms of its sum, and one for the odd.
template <int Height>
STAGEBENCH_INLINE void two_lane_tile(const Gemm& g, const Vec* interleaved, int64_t row) {
  const int64_t stride = g.a.row_stride;
  const float* a = g.a.data + row * stride;
  Vec sums[Height] = {};
  for (const Vec *b = interleaved, *end = b + g.k / 2; b < end; ++b, a += 2) {
#pragma GCC unroll 8
    for (int i = 0; i < Height; ++i) sums[i] += splat_two(a + i * stride) * *b;
  }
#pragma GCC unroll 8
  for (int i = 0; i < Height; ++i) {
    finish_row(
        g, row + i,
        shuffle<every_other_lane<0>>(sums[i], sums[i]) + shuffle<every_other_lane<1>>(sums[i], sums[i]));
  }
}

void two_lanes_a_column(const Gemm& product) {
  const Gemm g = product;  // a copy, which the stores cannot alias
  Vec interleaved[kMostDepth / 2];
  for (int64_t k = 0; k < g.k; k += 2) {
    const float* b = g.b.data + k * g.b.stride;
    interleaved[k / 2] = shuffle<alternating_lane>(load(b), load(b + g.b.stride));
  }
  int64_t row = 0;
  for (; row + kHeight <= g.m; row += kHeight) two_lane_tile<kHeight>(g, interleaved, row);
  for (; row < g.m; ++row) two_lane_tile<1>(g, interleaved, row);
}

}  // namespace

bool narrow_gemm(const Gemm& g) {
  if (2 * g.n > kLanes || g.a.column_stride != 1 || g.addend.data || g.relu || g.gate.data) return false;
  if (g.n == 1 && g.b.stride == 1 && g.k >= 4 * kLanes) {
    one_column(g);
  } else if (g.m >= kHeight && g.k >= 16 && g.k <= kMostDepth && g.k % 2 == 0) {
    two_lanes_a_column(g);
  } else {
    return false;
  }
  return true;
}

}  // namespace stagebench::STAGEBENCH_ISA
