// Layer and RMS normalisation of the rows of several matrices. ints: whether to centre. reals: epsilon.
#include "cpu/simd/shuffle.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

// One matrix from some row on. As a local copy, it stays in registers while the loop writes to memory.
struct Band {
  float* data;
  int64_t stride;

  Band(const Tensor& tensor, int64_t matrix, int64_t row)
      : data(tensor.at(matrix, row)), stride(tensor.stride[1]) {}

  STAGEBENCH_INLINE float* at(int64_t row, int64_t column = 0) const { return data + row * stride + column; }
  STAGEBENCH_INLINE Vec operator()(int64_t row, int64_t column) const { return load(at(row, column)); }
};

// The statistics of this many rows are found before any is used, so that their roots and divisions overlap.
constexpr int64_t kMostRows = 32;

// Calls visit(matrix, first row, rows), for rows that stay in the first-level cache.
template <class Visit>
STAGEBENCH_INLINE void for_each_band(const Tensor& x, Visit visit) {
  const int64_t height = x.shape[2] <= 64 ? kMostRows : kLanes;
  for (int64_t matrix = 0; matrix < x.shape[0]; ++matrix) {
    for (int64_t row = 0; row < x.shape[1]; row += height)
      visit(matrix, row, smaller(height, x.shape[1] - row));
  }
}

// Calls visit(first column, a count of vectors as a type, the last one's lanes). Each row's statistics are
// then loaded once for all those vectors.
template <int Count>
struct Vectors {
  static constexpr int kCount = Count;
};

template <class Visit>
STAGEBENCH_INLINE void for_each_strip(int64_t width, Visit visit) {
  int64_t column = 0;
  for (; column + 2 * kLanes <= width; column += 2 * kLanes) visit(column, Vectors<2>{}, kLanes);
  for (; column < width; column += kLanes)
    visit(column, Vectors<1>{}, smaller<int64_t>(kLanes, width - column));
}

template <bool Centre>
void forward_rows(const Instruction& instruction, const Frame& frame) {
  const auto [x, weight, bias, y, means, scales] = tensors<6>(instruction, frame).each;
  const int64_t width = x.shape[2];
  const float *gain = weight.data, *shift = bias.data, epsilon = instruction.reals[0], count = width;
  for_each_band(x, [&](int64_t matrix, int64_t first, int64_t rows) __attribute__((always_inline)) {
    const Band in(x, matrix, first), out(y, matrix, first);
    const Band kept_means(means, matrix, first), kept_scales(scales, matrix, first);
    float mean[kMostRows], scale[kMostRows];
    const auto centred = [&](int64_t row, int64_t c) __attribute__((always_inline)) {
      return Centre ? in(row, c) - mean[row] : in(row, c);
    };
    if (Centre) {
      for_each_vector(rows, [&](int64_t row, int lanes) __attribute__((always_inline)) {
        const auto term = [&](int i, int64_t c) __attribute__((always_inline)) { return in(row + i, c); };
        store(mean + row, sum_rows(lanes, width, term) / count);
      });
    }
    for_each_vector(rows, [&](int64_t row, int lanes) __attribute__((always_inline)) {
      Vec squares = sum_rows(lanes, width, [&](int i, int64_t c) __attribute__((always_inline)) {
        return centred(row + i, c) * centred(row + i, c);
      });
      // Where the squares of a row overflow, PyTorch's LayerNorm gives NaN or zeros, by the order of its
      // sums. Here it is always NaN, which nobody can take for a result. RMS normalisation gives zeros in
      // both.
      if (Centre) {
        const Vec uncentred = squares + load(mean + row) * load(mean + row) * count;
        squares += uncentred - uncentred;
      }
      store(scale + row, squares);
    });
    for (int64_t row = 0; row < rows; row += kLanes) {
      store(scale + row, 1.0f / sqrt(load(scale + row) * (1.0f / count) + epsilon));
    }
    for (int64_t row = 0; row < rows; ++row) {
      if (Centre) *kept_means.at(row) = mean[row];
      *kept_scales.at(row) = scale[row];
    }
    for_each_strip(width, [&](int64_t column, auto strip, int lanes) __attribute__((always_inline)) {
      Vec w[strip.kCount], b[strip.kCount];
      for (int j = 0; j < strip.kCount; ++j) {
        w[j] = gain ? load(gain + column + j * kLanes) : splat(1.0f);
        b[j] = shift ? load(shift + column + j * kLanes) : Vec{};
      }
      for (int64_t row = 0; row < rows; ++row) {
        for (int j = 0; j < strip.kCount; ++j) {
          const int64_t c = column + j * kLanes;
          store(out.at(row, c), centred(row, c) * scale[row] * w[j] + b[j], lanes);
        }
      }
    });
  });
}

// With n the normalised row and g = dy * weight: dx = scale * (g - mean(g) - n * mean(g * n)) + addend.
template <bool Centre, bool Adds>
void backward_rows(const Instruction& instruction, const Frame& frame) {
  const auto [dy, x, weight, means, scales, addend, dx, dweight, dbias] = tensors<9>(instruction, frame).each;
  const int64_t width = x.shape[2];
  const float *gain = weight.data, count = width;
  float *dgain = dweight.data, *dshift = dbias.data;
  if (dgain && !dweight.accumulate) fill(dgain, width, 0.0f);
  if (dshift && !dbias.accumulate) fill(dshift, width, 0.0f);
  for_each_band(x, [&](int64_t matrix, int64_t first, int64_t rows) __attribute__((always_inline)) {
    const Band upstream(dy, matrix, first), in(x, matrix, first), out(dx, matrix, first);
    const Band kept_means(means, matrix, first), kept_scales(scales, matrix, first);
    const Band added(Adds ? addend : dx, matrix, first);
    float mean[kMostRows], scale[kMostRows], offset[kMostRows], slope[kMostRows];
    for (int64_t row = 0; row < rows; ++row) {
      if (Centre) mean[row] = *kept_means.at(row);
      scale[row] = *kept_scales.at(row);
    }
    const auto centred = [&](int64_t row, int64_t c) __attribute__((always_inline)) {
      return Centre ? in(row, c) - mean[row] : in(row, c);
    };
    const auto weights = [&](int64_t c)
                             __attribute__((always_inline)) { return gain ? load(gain + c) : splat(1.0f); };
    for_each_vector(rows, [&](int64_t row, int lanes) __attribute__((always_inline)) {
      const auto weighted = [&](int i, int64_t c)
                                __attribute__((always_inline)) { return upstream(row + i, c) * weights(c); };
      if (Centre) store(offset + row, sum_rows(lanes, width, weighted) * (1.0f / count));
      const Vec products = sum_rows(lanes, width, [&](int i, int64_t c) __attribute__((always_inline)) {
        return weighted(i, c) * (centred(row + i, c) * scale[row + i]);
      });
      store(slope + row, products * (1.0f / count));
    });
    for_each_strip(width, [&](int64_t column, auto strip, int lanes) __attribute__((always_inline)) {
      Vec w[strip.kCount], by_weight[strip.kCount] = {}, by_bias[strip.kCount] = {};
      for (int j = 0; j < strip.kCount; ++j) w[j] = weights(column + j * kLanes);
      for (int64_t row = 0; row < rows; ++row) {
        for (int j = 0; j < strip.kCount; ++j) {
          const int64_t c = column + j * kLanes;
          const Vec g = upstream(row, c), n = centred(row, c) * scale[row];
          const Vec along = (Centre ? g * w[j] - offset[row] : g * w[j]) - n * slope[row];
          store(out.at(row, c), Adds ? along * scale[row] + added(row, c) : along * scale[row], lanes);
          by_weight[j] += g * n, by_bias[j] += g;
        }
      }
      for (int j = 0; j < strip.kCount; ++j) {
        const int64_t c = column + j * kLanes;
        if (dgain) store(dgain + c, load(dgain + c) + by_weight[j], lanes);
        if (dshift) store(dshift + c, load(dshift + c) + by_bias[j], lanes);
      }
    });
  });
}

void forward(const Instruction& instruction, const Frame& frame) {
  (instruction.ints[0] ? forward_rows<true> : forward_rows<false>)(instruction, frame);
}

void backward(const Instruction& instruction, const Frame& frame) {
  constexpr decltype(&backward) kKernels[2][2] = {{backward_rows<false, false>, backward_rows<false, true>},
                                                  {backward_rows<true, false>, backward_rows<true, true>}};
  kKernels[instruction.ints[0] != 0][instruction.operands[5].rank > 0](instruction, frame);
}

}  // namespace

extern const Operator kNormalize{"normalize", "orC,C?,C?->orC,or,or", "ro", 1, 1, no_scratch, forward, "oR"};
extern const Operator kNormalizeBackward{
    "normalize_backward", "orC,orC,C?,or,or,orC?->orC,C?,C?", "ro", 1, 0, no_scratch, backward, "oR"};

}  // namespace stagebench::STAGEBENCH_ISA
