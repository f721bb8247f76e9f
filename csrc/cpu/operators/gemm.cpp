#include "cpu/simd/gemm.h"

#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

// A tile's sums, one row of b and one broadcast of a have to fit in the registers.
constexpr int kMaxVectors = kRegisters == 32 ? 4 : 2;
constexpr int max_rows(int vectors) { return vectors == kMaxVectors ? 6 : 8; }

// Keeps a panel of b in the first-level cache while the rows of a pass by.
constexpr int64_t kDepthBlock = 128;

#define EACH_SUM(statement)                                     \
  _Pragma("GCC unroll 8") for (int i = 0; i < Height; ++i) {    \
    _Pragma("GCC unroll 4") for (int j = 0; j < Vectors; ++j) { \
      [[maybe_unused]] const int64_t at = column + j * kLanes;  \
      [[maybe_unused]] Vec& sum = sums[i][j];                   \
      statement;                                                \
    }                                                           \
  }

// `count` tiles, one below the other. Lanes past the last column compute on whatever lies there, unstored.
template <int Height, int Vectors>
void tiles(const Gemm& g, int64_t row, int64_t count, int64_t column) {
  const int last_lanes = smaller<int64_t>(kLanes, g.n - column - (Vectors - 1) * kLanes);
  const int64_t a_row = g.a.row_stride, a_column = g.a.column_stride, b_row = g.b.stride;
  for (; count > 0; --count, row += Height) {
    const Rows c{g.c.data + row * g.c.stride, g.c.stride};
    Vec sums[Height][Vectors];
    if (g.accumulate) {
      EACH_SUM(sum = load(c.data + i * c.stride + at));
    } else if (g.bias) {
      EACH_SUM(sum = load(g.bias + at));
    } else {
      EACH_SUM(sum = Vec{});
    }

    const float* a = g.a.data + row * a_row;
    const float* b = g.b.data + column;
    int64_t depth = g.k;
    do {
      Vec right[Vectors];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) right[j] = load(b + j * kLanes);
      EACH_SUM(sum += splat(a[i * a_row]) * right[j]);
      a += a_column;
      b += b_row;
    } while (--depth > 0);

    if (g.addend.data) EACH_SUM(sum += load(g.addend.data + (row + i) * g.addend.stride + at));
    if (g.relu) EACH_SUM(sum = at_least(Vec{}, sum));
    if (g.gate.data) EACH_SUM(sum = load(g.gate.data + (row + i) * g.gate.stride + at) <= 0.0f ? Vec{} : sum);
    if (last_lanes == kLanes) {
      EACH_SUM(store(c.data + i * c.stride + at, sum));
    } else {
      EACH_SUM(store(c.data + i * c.stride + at, sum, j + 1 < Vectors ? kLanes : last_lanes));
    }
  }
}

template <int Vectors, int Height = max_rows(Vectors)>
STAGEBENCH_INLINE void tiles_of_height(int64_t height, const Gemm& g, int64_t row, int64_t count,
                                       int64_t column) {
  if (height == Height) return tiles<Height, Vectors>(g, row, count, column);
  if constexpr (Height > 1) tiles_of_height<Vectors, Height - 1>(height, g, row, count, column);
}

// The last two tiles share their rows evenly, since a very short tile would wait on its own sums.
template <int Vectors = kMaxVectors>
STAGEBENCH_INLINE void panel(int64_t vectors, const Gemm& g, int64_t column) {
  if (vectors == Vectors) {
    constexpr int kHeight = max_rows(Vectors);
    int64_t whole = g.m / kHeight;
    if (whole > 0 && g.m % kHeight > 0 && g.m % kHeight < kHeight / 2) --whole;
    if (whole > 0) tiles<kHeight, Vectors>(g, 0, whole, column);
    for (int64_t row = whole * kHeight; row < g.m;) {
      const int64_t height = g.m - row > kHeight ? (g.m - row) / 2 : g.m - row;
      tiles_of_height<Vectors>(height, g, row, 1, column);
      row += height;
    }
  } else if constexpr (Vectors > 1) {
    panel<Vectors - 1>(vectors, g, column);
  }
}

void panels(const Gemm& g) {
  int64_t column = 0;
  for (int64_t left = (g.n + kLanes - 1) / kLanes; left > 0;) {
    const int64_t vectors =
        left > kMaxVectors && left < 2 * kMaxVectors ? (left + 1) / 2 : smaller<int64_t>(left, kMaxVectors);
    panel(vectors, g, column);
    column += vectors * kLanes;
    left -= vectors;
  }
}

}  // namespace

void gemm(const Gemm& whole) {
  if (whole.k < 2 * kDepthBlock) return panels(whole);
  for (int64_t done = 0; done < whole.k;) {
    const bool last = whole.k - done < kDepthBlock + kDepthBlock / 2;
    Gemm part = whole;
    part.k = last ? whole.k - done : kDepthBlock;
    part.a.data += done * whole.a.column_stride;
    part.b.data += done * whole.b.stride;
    part.accumulate |= done > 0;
    if (!last) part.addend = part.gate = {}, part.relu = false;
    panels(part);
    done += part.k;
  }
}

namespace {

void run(const Instruction& instruction, const Frame& frame) {
  const auto [a, b, bias, addend, gate, c] = tensors<6>(instruction, frame).each;
  for (int64_t batch = 0; batch < a.shape[0]; ++batch) {
    gemm({.m = a.shape[1],
          .n = b.shape[2],
          .k = a.shape[2],
          .a = {a.at(batch), a.stride[1], a.stride[2]},
          .b = {b.at(batch), b.stride[1]},
          .c = {c.at(batch), c.stride[1]},
          .accumulate = c.accumulate,
          .bias = bias.data,
          .addend = {addend.at(batch), addend.stride[1]},
          .relu = instruction.ints[0] != 0,
          .gate = {gate.at(batch), gate.stride[1]}});
  }
}

}  // namespace

// ints: whether to apply a ReLU.
extern const Operator kGemm{"gemm", "bmk,bkN,N?,bmN?,bmN?->bmN", "bmk", 1, 0, no_scratch, run};

}  // namespace stagebench::STAGEBENCH_ISA
