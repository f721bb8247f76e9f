#include "cpu/simd/gemm.h"

#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

// A tile's sums, one row of b and one broadcast of a have to fit in the registers.
constexpr int kMaxVectors = kRegisters == 32 ? 4 : 2;
constexpr int max_rows(int vectors) { return vectors == kMaxVectors ? 6 : 8; }

// Keeps a panel of b in the first-level cache while the rows of a pass by.
constexpr int64_t kDepthBlock = 128;

// Calls visit(sum, its address in the rows from `first` on, the vector's number in the row).
template <int Height, int Vectors, class Visit>
STAGEBENCH_INLINE void for_each_sum(Vec (&sums)[Height][Vectors], float* first, int64_t stride, Visit visit) {
#pragma GCC unroll 8
  for (int i = 0; i < Height; ++i, first += stride) {
    asm("" : "+r"(first));  // or GCC keeps a pointer for every sum, on the stack
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) visit(sums[i][j], first + j * kLanes, j);
  }
}

// The columns that a stack of tiles covers, and where their part of b lies.
struct Panel {
  int64_t column;
  Rows b;
};

// `count` tiles, one below the other. Lanes past the last column compute on whatever lies there, unstored.
template <int Height, int Vectors, bool Pairs>
void tiles(const Gemm& g, const Panel& panel, int64_t row, int64_t count) {
  const int last_lanes = smaller<int64_t>(kLanes, g.n - panel.column - (Vectors - 1) * kLanes);
  const int64_t a_row = g.a.row_stride, a_column = g.a.column_stride, b_row = panel.b.stride;
  for (; count > 0; --count, row += Height) {
    Vec sums[Height][Vectors];
    const auto over = [&](const Rows& rows, auto visit) __attribute__((always_inline)) {
      for_each_sum(sums, rows.data + row * rows.stride + panel.column, rows.stride, visit);
    };
    if (g.accumulate) {
      over(g.c, [](Vec& sum, float* at, int) { sum = load(at); });
    } else {
      Vec start[Vectors];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) start[j] = g.bias ? load(g.bias + panel.column + j * kLanes) : Vec{};
      over(g.c, [&](Vec& sum, float*, int j) { sum = start[j]; });
    }

    const float *a = g.a.data + row * a_row, *b = panel.b.data;
    int64_t depth = g.k;
    do {
      Vec right[Vectors];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) right[j] = load(b + j * kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) multiply_add<Pairs>(sums[i][j], splat(a[i * a_row]), right[j]);
      }
      a += a_column;
      b += b_row;
    } while (--depth > 0);

    if (g.addend.data) over(g.addend, [](Vec& sum, float* at, int) { sum += load(at); });
    if (g.relu) over(g.c, [](Vec& sum, float*, int) { sum = at_least(Vec{}, sum); });
    if (g.gate.data) over(g.gate, [](Vec& sum, float* at, int) { sum = load(at) <= 0.0f ? Vec{} : sum; });
    if (last_lanes == kLanes) {
      over(g.c, [](Vec& sum, float* at, int) { store(at, sum); });
    } else {
      over(g.c, [=](Vec& sum, float* at, int j) { store(at, sum, j + 1 < Vectors ? kLanes : last_lanes); });
    }
  }
}

template <int Vectors, bool Pairs, int Height = max_rows(Vectors)>
STAGEBENCH_INLINE void tile_of_height(int64_t height, const Gemm& g, const Panel& panel, int64_t row) {
  if (height == Height) return tiles<Height, Vectors, Pairs>(g, panel, row, 1);
  if constexpr (Height > 1) tile_of_height<Vectors, Pairs, Height - 1>(height, g, panel, row);
}

// The last two tiles share their rows evenly, since a very short tile would wait on its own sums.
template <int Vectors, bool Pairs>
STAGEBENCH_INLINE void stack_tiles(const Gemm& g, const Panel& panel) {
  constexpr int kHeight = max_rows(Vectors);
  int64_t whole = g.m / kHeight;
  if (whole > 0 && g.m % kHeight > 0 && g.m % kHeight < kHeight / 2) --whole;
  if (whole > 0) tiles<kHeight, Vectors, Pairs>(g, panel, 0, whole);
  for (int64_t row = whole * kHeight; row < g.m;) {
    const int64_t height = g.m - row > kHeight ? (g.m - row) / 2 : g.m - row;
    tile_of_height<Vectors, Pairs>(height, g, panel, row);
    row += height;
  }
}

// Rows whose stride has a large power of two in it fall into few cache sets, and evict each other.
bool worth_packing(const Gemm& g) {
  const int64_t power_of_two = g.b.stride & -g.b.stride;
  return g.m >= 96 && power_of_two > kMaxVectors * kLanes && g.k * power_of_two > 4096;
}

template <int Vectors = kMaxVectors>
STAGEBENCH_INLINE void panel_of_width(int64_t vectors, const Gemm& g, int64_t column) {
  if (vectors == Vectors) {
    Panel panel{column, {g.b.data + column, g.b.stride}};
    alignas(64) float packed[2 * kDepthBlock * Vectors * kLanes];
    if (worth_packing(g)) {
      for (int64_t k = 0; k < g.k; ++k) {
        for (int j = 0; j < Vectors; ++j) {
          store(packed + (k * Vectors + j) * kLanes, load(panel.b.data + k * panel.b.stride + j * kLanes));
        }
      }
      panel.b = {packed, Vectors * kLanes};
    }
    g.pairs ? stack_tiles<Vectors, kHasPairs>(g, panel) : stack_tiles<Vectors, false>(g, panel);
  } else if constexpr (Vectors > 1) {
    panel_of_width<Vectors - 1>(vectors, g, column);
  }
}

// Needs k < 2 * kDepthBlock.
void panels(const Gemm& g) {
  int64_t column = 0;
  for (int64_t left = (g.n + kLanes - 1) / kLanes; left > 0;) {
    const int64_t vectors =
        left > kMaxVectors && left < 2 * kMaxVectors ? (left + 1) / 2 : smaller<int64_t>(left, kMaxVectors);
    panel_of_width(vectors, g, column);
    column += vectors * kLanes;
    left -= vectors;
  }
}

}  // namespace

void gemm(const Gemm& whole) {
  if (!whole.pairs && narrow_gemm(whole)) return;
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
          .gate = {gate.at(batch), gate.stride[1]},
          .pairs = instruction.ints[1] == kPairs});
  }
}

int64_t prepare(const Instruction& instruction) { return can_multiply(instruction.ints[1]) ? 0 : kInvalid; }

}  // namespace

// ints: whether to apply a ReLU; the Operands.
extern const Operator kGemm{"gemm", "bmk,bkN,N?,bmN?,bmN?->bmN", "bmk", 2, 0, prepare, run, "bMN"};

}  // namespace stagebench::STAGEBENCH_ISA
