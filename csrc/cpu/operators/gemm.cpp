#include "cpu/simd/gemm.h"

#include "cpu/simd/multiply_add.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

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

constexpr int64_t kPanel = kMaxVectors * kLanes;
constexpr int64_t kLine = 16;

// Stretches of kPanel floats that the next panel needs. Tiles fetch them into the second-level cache on the
// side, unless the registers are so few that the fetching loop would spill its sums.
constexpr bool kFetches = kRegisters == 32;
struct Ahead {
  const float** next = nullptr;
  const float** last = nullptr;
};

// The columns that a stack of tiles covers, and where their part of b lies.
struct Panel {
  int64_t column;
  Rows b;
  Ahead ahead = {};
};

// `count` tiles, one below the other. Lanes past the last column compute on whatever lies there, unstored.
template <int Height, int Vectors, Tile Kind, bool Fetches = false>
void tiles(const Gemm& g, const Panel& panel, int64_t row, int64_t count) {
  const int last_lanes = smaller<int64_t>(kLanes, g.n - panel.column - (Vectors - 1) * kLanes);
  const int64_t a_row = g.a.row_stride, a_column = g.a.column_stride, b_row = panel.b.stride;
  Ahead ahead = panel.ahead;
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
    const auto add_term = [&]() __attribute__((always_inline)) {
      Vec right[Vectors];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) right[j] = load(b + j * kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < Height; ++i) multiply_add<Kind>(sums[i], a[i * a_row], right);
      a += a_column;
      b += b_row;
    };
    int64_t depth = g.k;
    for (; Fetches && depth > 4 && ahead.next < ahead.last; depth -= 4, ++ahead.next) {
#pragma GCC unroll 4
      for (int line = 0; line < 4; ++line) {
        if (line * kLine < kPanel) __builtin_prefetch(*ahead.next + line * kLine, 0, 2);
        add_term();
      }
    }
    do add_term();
    while (--depth > 0);

    if (g.addend.data) over(g.addend, [](Vec& sum, float* at, int) { sum += load(at); });
    if (g.relu) over(g.c, [](Vec& sum, float*, int) { sum = at_least(Vec{}, sum); });
    if (g.gate.data && g.gate_multiplies) {
      over(g.gate, [](Vec& sum, float* at, int) { sum *= load(at); });
    } else if (g.gate.data) {
      over(g.gate, [](Vec& sum, float* at, int) { sum = load(at) <= 0.0f ? Vec{} : sum; });
    }
    if (last_lanes == kLanes) {
      over(g.c, [](Vec& sum, float* at, int) { store(at, sum); });
    } else {
      over(g.c, [=](Vec& sum, float* at, int j) { store(at, sum, j + 1 < Vectors ? kLanes : last_lanes); });
    }
  }
}

template <int Vectors, Tile Kind, int Height = max_rows(Vectors)>
STAGEBENCH_INLINE void tile_of_height(int64_t height, const Gemm& g, const Panel& panel, int64_t row) {
  if (height == Height) return tiles<Height, Vectors, Kind>(g, panel, row, 1);
  if constexpr (Height > 1) tile_of_height<Vectors, Kind, Height - 1>(height, g, panel, row);
}

// The last two tiles share their rows evenly, since a very short tile would wait on its own sums.
template <int Vectors, Tile Kind>
STAGEBENCH_INLINE void stack_tiles(const Gemm& g, const Panel& panel) {
  constexpr int kHeight = max_rows(Vectors);
  int64_t whole = g.m / kHeight;
  if (whole > 0 && g.m % kHeight > 0 && g.m % kHeight < kHeight / 2) --whole;
  if (whole > 0 && panel.ahead.next) {
    tiles<kHeight, Vectors, Kind, kFetches && Vectors == kMaxVectors>(g, panel, 0, whole);
  } else if (whole > 0) {
    tiles<kHeight, Vectors, Kind>(g, panel, 0, whole);
  }
  for (int64_t row = whole * kHeight; row < g.m;) {
    const int64_t height = g.m - row > kHeight ? (g.m - row) / 2 : g.m - row;
    tile_of_height<Vectors, Kind>(height, g, panel, row);
    row += height;
  }
}

template <int Vectors = kMaxVectors>
STAGEBENCH_INLINE void stack_of_width(int64_t vectors, const Gemm& g, const Panel& panel) {
  if (vectors == Vectors) {
    if (g.pairs) return stack_tiles<Vectors, kPairsTile>(g, panel);
    if (ends_in_half(g.n - panel.column, Vectors)) return stack_tiles<Vectors, kHalfLastTile>(g, panel);
    stack_tiles<Vectors, Tile::kPlain>(g, panel);
  } else if constexpr (Vectors > 1) {
    stack_of_width<Vectors - 1>(vectors, g, panel);
  }
}

// The last two panels share their vectors evenly.
STAGEBENCH_INLINE int64_t vectors_at(const Gemm& g, int64_t column) {
  const int64_t left = parts_of(g.n - column, kLanes);
  return left > kMaxVectors && left < 2 * kMaxVectors ? (left + 1) / 2 : smaller<int64_t>(left, kMaxVectors);
}

// The same product over some of its rows and terms. Only the last terms get the epilogue.
Gemm block_of(const Gemm& whole, int64_t row, int64_t rows, int64_t term, int64_t terms) {
  Gemm block = whole;
  block.m = smaller(rows, whole.m - row), block.k = smaller(terms, whole.k - term);
  block.a.data += row * whole.a.row_stride + term * whole.a.column_stride;
  block.b.data += term * whole.b.stride;
  block.c.data += row * whole.c.stride;
  if (whole.addend.data) block.addend.data += row * whole.addend.stride;
  if (whole.gate.data) block.gate.data += row * whole.gate.stride;
  block.accumulate |= term > 0;
  if (term + block.k < whole.k) block.addend = block.gate = {}, block.relu = false;
  return block;
}

// Reads b where it lies. Panels of three vectors split cache lines, which only their low tiles repay.
void in_place(const Gemm& g) {
  const bool whole_lines = kMaxVectors == 3 && g.m >= 32;
  for (int64_t column = 0, vectors; column < g.n; column += vectors * kLanes) {
    vectors = whole_lines && parts_of(g.n - column, kLanes) > 3 ? 2 : vectors_at(g, column);
    stack_of_width(vectors, g, {column, {g.b.data + column, g.b.stride}});
  }
}

// A large product keeps a block of a in the second-level cache, and passes the panels of b over it.
constexpr int64_t kBlockDepth = 256, kBlockRows = 192;
constexpr int64_t kLargeRight = 128 * 128, kRowsWorthPacking = 24;

// Rows whose stride has a large power of two in it fall into few cache sets, and evict each other.
Rows packed(float* to, Rows from, int64_t rows, int64_t width) {
  if (from.stride == width) return from;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t j = 0; j < width; j += kLanes)
      store(to + row * width + j, load(from.data + row * from.stride + j));
  }
  return {to, width};
}

class AheadList {
 public:
  void add(const float* data, int64_t stride, int64_t first_row, int64_t end_row, int64_t column,
           int64_t end_column) {
    for (int64_t row = first_row; data && row < end_row; ++row) {
      for (int64_t j = column; j < end_column && count_ < kMost; j += kPanel)
        places_[count_++] = data + row * stride + j;
    }
  }

  void add_panel(const Gemm& g, int64_t column) {
    const auto add_rows = [&](Rows rows, int64_t count) {
      add(rows.data, rows.stride, 0, count, column, column + 1);
    };
    add_rows(g.b, g.k);
    add_rows(g.c, g.m), add_rows(g.addend, g.m), add_rows(g.gate, g.m);
  }

  // Each panel fetches its share of the next block's a.
  void add_left(const Gemm& g, int64_t first, int64_t end, int64_t total) {
    const bool transposed = g.a.row_stride == 1;
    const int64_t rows = transposed ? g.k : g.m;
    add(g.a.data, transposed ? g.a.column_stride : g.a.row_stride, rows * first / total,
        rows * smaller(end, total) / total, 0, transposed ? g.m : g.k);
  }

  Ahead all() { return {places_, places_ + count_}; }

 private:
  static constexpr int kMost = 1536;
  const float* places_[kMost];
  int count_ = 0;
};

// `next` has no rows after the last block.
void multiply_block(const Gemm& block, const Gemm& next) {
  alignas(64) float panel[kBlockDepth * kPanel];
  for (int64_t column = 0, end; column < block.n; column = end) {
    const int64_t vectors = vectors_at(block, column), width = vectors * kLanes;
    end = column + width;
    AheadList ahead;
    if (kFetches && end < block.n) {
      ahead.add_panel(block, end);
    } else if (kFetches && next.m > 0) {
      ahead.add_panel(next, 0);
    }
    if (kFetches && next.m > 0) ahead.add_left(next, column, end, block.n);
    const Rows b{block.b.data + column, block.b.stride};
    stack_of_width(vectors, block, {column, packed(panel, b, block.k, width), ahead.all()});
  }
}

void in_blocks(const Gemm& whole) {
  const int64_t terms = even_part(whole.k, kBlockDepth),
                rows = round_up(even_part(whole.m, kBlockRows), max_rows(kMaxVectors));
  for (int64_t row = 0; row < whole.m; row += rows) {
    for (int64_t term = 0; term < whole.k; term += terms) {
      const Gemm next = term + terms < whole.k ? block_of(whole, row, rows, term + terms, terms)
                        : row + rows < whole.m ? block_of(whole, row + rows, rows, 0, terms)
                                               : Gemm{};
      multiply_block(block_of(whole, row, rows, term, terms), next);
    }
  }
}

}  // namespace

void gemm(const Gemm& whole) {
  if (!whole.pairs && narrow_gemm(whole)) return;
  if (whole.k * whole.n >= kLargeRight && whole.m >= kRowsWorthPacking) return in_blocks(whole);
  if (whole.k < 2 * kDepthBlock) return in_place(whole);
  const int64_t terms = even_part(whole.k, kDepthBlock);
  for (int64_t term = 0; term < whole.k; term += terms) in_place(block_of(whole, 0, whole.m, term, terms));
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
