// Convolutions as implicit matrix products: one for each patch (see windows.h) and group of channels.
//
// The left matrix is never built. Its element for a pixel and a tap lies in the source, at the sum of their
// offsets. The result has the pixels as rows and sums over the taps; the weights' gradient swaps the two.
// The source's gradient is a convolution with the transposed window.
#include "cpu/simd/multiply_add.h"
#include "cpu/simd/windows.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

constexpr int kFewRows = 4;

constexpr int64_t kRowsWorthPacking = 40;
constexpr int64_t kRowBlock = 768;
constexpr int64_t kDepthBlock = 384;
// Of b. They stay in the first-level cache while the rows pass by, beside a line of the source for each term.
constexpr int64_t kPanelFloats = 3072;

// c = gate(relu(a b + bias + addend)), as in gemm.h. The addend and the gate are laid out like c.
struct Product {
  const float *a, *b;
  float* c;
  int64_t columns;
  bool depthwise;  // each column has an `a` of its own, one float after the last
  bool pairs;      // each float of a and b is two terms in bf16
  bool accumulate = false;
  const float *bias = nullptr, *addend = nullptr, *gate = nullptr;
  bool relu = false;
};

struct List {
  const Offsets* offsets;
  int64_t count;
};

// Rows past the last repeat it. Lanes past the last column compute on whatever lies there, unstored.
// Inlined, GCC parks the rows' pointers in vector registers, and fetching them takes a multiply-add's port.
template <int Height, int Vectors, bool Depthwise, Tile Kind>
__attribute__((noinline)) void tiles(const Product& p, List rows, List depth, int64_t column,
                                     const float* b) {
  const int last_lanes = smaller<int64_t>(kLanes, p.columns - column - (Vectors - 1) * kLanes);
  for (const Offsets *row = rows.offsets, *end = row + rows.count; row < end; row += Height) {
    Vec sums[Height][Vectors];
    const auto over = [&](auto* data, auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int i = 0; i < Height; ++i) {
        auto* at = data + column + row[i].other;
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) visit(sums[i][j], at + j * kLanes, j);
      }
    };
    if (p.accumulate) {
      over(p.c, [](Vec& sum, float* at, int) { sum = load(at); });
    } else {
      Vec start[Vectors];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) start[j] = p.bias ? load(p.bias + column + j * kLanes) : Vec{};
      over(p.c, [&](Vec& sum, float*, int j) { sum = start[j]; });
    }

    const float* a[Height];
#pragma GCC unroll 8
    for (int i = 0; i < Height; ++i) {
      a[i] = p.a + (Depthwise ? column : 0) + row[i].source;
      asm("" : "+r"(a[i]));  // or GCC adds the three parts anew for every term
    }
    for (const Offsets *term = depth.offsets, *last = term + depth.count; term < last; ++term) {
      const int64_t offset = term->source;
      Vec right[Vectors];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) right[j] = load(b + term->other + j * kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < Height; ++i) {
        if constexpr (Depthwise) {
#pragma GCC unroll 4
          for (int j = 0; j < Vectors; ++j) sums[i][j] += load(a[i] + offset + j * kLanes) * right[j];
        } else {
          multiply_add<Kind>(sums[i], a[i][offset], right);
        }
      }
    }

    if (p.addend) over(p.addend, [](Vec& sum, const float* at, int) { sum += load(at); });
    if (p.relu) over(p.c, [](Vec& sum, float*, int) { sum = at_least(Vec{}, sum); });
    if (p.gate) over(p.gate, [](Vec& sum, const float* at, int) { sum = load(at) <= 0.0f ? Vec{} : sum; });
    if (last_lanes == kLanes) {
      over(p.c, [](Vec& sum, float* at, int) { store(at, sum); });
    } else {
      over(p.c, [=](Vec& sum, float* at, int j) { store(at, sum, j + 1 < Vectors ? kLanes : last_lanes); });
    }
  }
}

template <int Vectors, bool Depthwise, Tile Kind>
void panel_of_width(int64_t vectors, const Product& p, List rows, List depth, int64_t column) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors)
      return panel_of_width<Vectors - 1, Depthwise, Kind>(vectors, p, rows, depth, column);
  }
  alignas(64) float panel[kPanelFloats];
  Offsets in_panel[kDepthBlock];
  const float* b = p.b + column;
  if (rows.count >= kRowsWorthPacking) {
    for (int64_t k = 0; k < depth.count; ++k) {
      in_panel[k] = {depth.offsets[k].source, k * Vectors * kLanes};
      for (int j = 0; j < Vectors; ++j)
        store(panel + in_panel[k].other + j * kLanes, load(b + depth.offsets[k].other + j * kLanes));
    }
    b = panel, depth.offsets = in_panel;
  }
  constexpr int kHeight = max_rows(Vectors);
  const int64_t rest = rows.count % kHeight <= kFewRows ? rows.count % kHeight : 0, most = rows.count - rest;
  if (most) tiles<kHeight, Vectors, Depthwise, Kind>(p, {rows.offsets, most}, depth, column, b);
  if (rest) tiles<kFewRows, Vectors, Depthwise, Kind>(p, {rows.offsets + most, rest}, depth, column, b);
}

auto panel_for(const Product& p, int64_t vectors, int64_t column) {
  if (p.depthwise) return panel_of_width<2, true, Tile::kPlain>;
  if (p.pairs) return panel_of_width<kMaxVectors, false, kPairsTile>;
  if (ends_in_half(p.columns - column, vectors)) return panel_of_width<kMaxVectors, false, kHalfLastTile>;
  return panel_of_width<kMaxVectors, false, Tile::kPlain>;
}

void multiply(const Product& whole, const Nest& rows, const Nest& depth) {
  const int64_t vectors = parts_of(whole.columns, kLanes), terms = depth.size();
  const int64_t width = even_part(vectors, whole.depthwise ? 2 : kMaxVectors);
  const int64_t depth_block = even_part(terms, smaller(kDepthBlock, kPanelFloats / (width * kLanes)));
  Offsets row_list[kRowBlock + max_rows(1)], depth_list[kDepthBlock];
  for (int64_t row = 0; row < rows.size(); row += kRowBlock) {
    const List these{row_list, smaller(kRowBlock, rows.size() - row)};
    rows.list(row_list, row, these.count);
    for (int i = 0; i < max_rows(1); ++i) row_list[these.count + i] = row_list[these.count - 1];
    int64_t done = 0;
    do {
      const List those{depth_list, smaller(depth_block, terms - done)};
      depth.list(depth_list, done, those.count);
      Product part = whole;
      part.accumulate |= done > 0;
      if ((done += those.count) < terms) part.addend = part.gate = nullptr, part.relu = false;
      for (int64_t at = 0; at < vectors; at += width) {
        const int64_t count = smaller(width, vectors - at);
        panel_for(whole, count, at * kLanes)(count, part, these, those, at * kLanes);
      }
    } while (done < terms);
  }
}

// Calls visit(first source channel, first result channel, result channels, depthwise).
template <class Visit>
void for_each_group(const Tensor& x, const Tensor& weights, Visit visit) {
  const int64_t groups = x.shape[3] / weights.shape[0], columns = weights.shape[3] / groups;
  if (weights.shape[0] == 1 && columns == 1) return visit(0, 0, groups, true);
  for (int64_t group = 0; group < groups; ++group) {
    visit(group * weights.shape[0], group * columns, columns, false);
  }
}

int64_t operands_of(const Instruction& instruction) { return instruction.ints[instruction.int_count - 1]; }

void convolve(const Instruction& instruction, const Frame& frame) {
  const auto [x, weights, bias, addend, gate, y] = tensors<6>(instruction, frame).each;
  for_each_patch(window_of(instruction), x, weights, y, [&](const Nest& pixels, const Nest& taps) {
    for_each_group(x, weights, [&](int64_t from, int64_t to, int64_t columns, bool depthwise) {
      multiply({x.data + from, weights.data + to, y.data + to, columns, depthwise,
                operands_of(instruction) == kPairs, false, bias ? bias.data + to : nullptr,
                addend ? addend.data + to : nullptr, gate ? gate.data + to : nullptr,
                instruction.ints[kWindowInts] != 0},
               pixels, taps.compacted());
    });
  });
}

// Threads divide the source's channels within each group.
void weights_gradient(const Instruction& instruction, const Frame& frame) {
  const auto [x, dy, dweights] = tensors<3>(instruction, frame).each;
  const auto [first, end] = share_of(dweights.shape[0], frame);
  if (first == end) return;
  const int64_t shape[] = {end - first, dweights.shape[1], dweights.shape[2], dweights.shape[3]};
  const Tensor part{dweights.at(first), shape, dweights.stride, dweights.accumulate};
  const float* source = x.data + first;
  const bool pairs = operands_of(instruction) == kPairs;
  if (!part.accumulate) fill(part.data, shape[0] * shape[1] * shape[2] * shape[3], 0.0f);
  for_each_patch(window_of(instruction), x, part, dy, [&](const Nest& pixels, const Nest& taps) {
    for_each_group(x, dweights, [&](int64_t from, int64_t to, int64_t columns, bool depthwise) {
      multiply({source + from, dy.data + to, part.data + to, columns, depthwise, pairs, true}, taps, pixels);
    });
  });
}

bool fits(const Window& window, const Operand& x, const Operand& weights) {
  return is_valid(window) && weights.shape[1] == window.down.taps && weights.shape[2] == window.across.taps &&
         x.shape[3] % weights.shape[0] == 0 && weights.shape[3] % (x.shape[3] / weights.shape[0]) == 0;
}

int64_t prepare(const Instruction& instruction) {
  const Operand* operands = instruction.operands;
  const bool alike = laid_out_alike(operands[3], operands[5]) && laid_out_alike(operands[4], operands[5]);
  return alike && can_multiply(operands_of(instruction)) &&
                 fits(window_of(instruction), operands[0], operands[1])
             ? 0
             : kInvalid;
}

int64_t prepare_weights(const Instruction& instruction) {
  const Operand* operands = instruction.operands;
  return is_dense(operands[2]) && can_multiply(operands_of(instruction)) &&
                 fits(window_of(instruction), operands[0], operands[2])
             ? 0
             : kInvalid;
}

}  // namespace

// ints: the window; for a convolution, whether to apply a ReLU; the Operands.
extern const Operator kConvolution{
    "convolution", "nhwC,gijO,O?,nyxO?,nyxO?->nyxO", "n", kWindowInts + 2, 0, prepare, convolve, "n"};
extern const Operator kConvolutionWeights{
    "convolution_weights", "nhwC,nyxO->gijO", "n",           kWindowInts + 1, 0,
    prepare_weights,       weights_gradient,  kDividesItself};

}  // namespace stagebench::STAGEBENCH_ISA
