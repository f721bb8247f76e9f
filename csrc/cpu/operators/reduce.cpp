// Reductions over the middle axis of [outer, reduced, inner], or over the last of [outer, reduced].
#include "cpu/simd/shuffle.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

// Partial sums restart this often, so that rounding grows far slower than the length.
constexpr int64_t kRun = 256;

template <int Vectors>
STAGEBENCH_INLINE void sum_panel(float* to, const float* from, int64_t stride, int64_t rows, int last_lanes,
                                 bool accumulate) {
  for (int64_t start = 0; start < rows; start += kRun, accumulate = true) {
    Vec even[Vectors] = {}, odd[Vectors] = {};
    const int64_t end = smaller(rows, start + kRun);
    int64_t row = start;
    for (; row + 1 < end; row += 2) {
      for (int j = 0; j < Vectors; ++j) {
        even[j] += load(from + row * stride + j * kLanes);
        odd[j] += load(from + (row + 1) * stride + j * kLanes);
      }
    }
    for (int j = 0; j < Vectors; ++j) {
      if (row < end) even[j] += load(from + row * stride + j * kLanes);
      if (accumulate) odd[j] += load(to + j * kLanes);
      store(to + j * kLanes, even[j] + odd[j], j + 1 < Vectors ? kLanes : last_lanes);
    }
  }
}

void sum_columns(const Instruction& instruction, const Frame& frame) {
  const auto [x, sums] = tensors<2>(instruction, frame).each;
  const int64_t rows = x.shape[1], columns = x.shape[2];
  for (int64_t outer = 0; outer < x.shape[0]; ++outer) {
    int64_t column = 0;
    for (; column + 4 * kLanes <= columns; column += 4 * kLanes) {
      sum_panel<4>(sums.at(outer) + column, x.at(outer) + column, x.stride[1], rows, kLanes, sums.accumulate);
    }
    for (; column < columns; column += kLanes) {
      const int lanes = smaller<int64_t>(kLanes, columns - column);
      sum_panel<1>(sums.at(outer) + column, x.at(outer) + column, x.stride[1], rows, lanes, sums.accumulate);
    }
  }
}

float sum_long_row(const float* row, int64_t length) {
  Vec total{};
  for (int64_t start = 0; start < length; start += kRun * kLanes) {
    Vec part{};
    for_each_vector(smaller(kRun * kLanes, length - start),
                    [&](int64_t i, int lanes) { part += first_lanes(load(row + start + i), lanes); });
    total += part;
  }
  return sum_lanes(total)[0];
}

void sum_each_row(const Instruction& instruction, const Frame& frame) {
  const Tensors<2> operands = tensors<2>(instruction, frame);
  const Tensor &x = operands.each[0], &sums = operands.each[1];
  const int64_t length = x.shape[1], stride = x.stride[0];
  for_each_vector(x.shape[0], [&](int64_t row, int rows) {
    const float* first = x.at(row);
    Vec result{};
    if (rows == 1 || length > kRun * kLanes) {
      for (int i = 0; i < rows; ++i) result[i] = sum_long_row(first + i * stride, length);
    } else {
      result =
          sum_rows(rows, length, [&](int i, int64_t column) { return load(first + i * stride + column); });
    }
    store(sums.data + row, sums.accumulate ? result + load(sums.data + row) : result, rows);
  });
}

// As in PyTorch, the first of equal maxima wins and a NaN beats everything.
void argmax(const Instruction& instruction, const Frame& frame) {
  const auto [x, positions] = tensors<2>(instruction, frame).each;
  for (int64_t row = 0; row < x.shape[0]; ++row) {
    int64_t best = 0;
    float largest = *x.at(row, 0);
    for (int64_t i = 1; i < x.shape[1] && largest == largest; ++i) {
      if (!(*x.at(row, i) <= largest)) largest = *x.at(row, best = i);
    }
    *positions.at(row) = best;
  }
}

}  // namespace

extern const Operator kSumColumns{"sum_columns", "orI->oI", "or", 0, 0, no_scratch, sum_columns};
extern const Operator kSumRows{"sum_rows", "oR->O", "or", 0, 0, no_scratch, sum_each_row};
extern const Operator kArgmax{"argmax", "or->o", "o", 0, 0, no_scratch, argmax};

}  // namespace stagebench::STAGEBENCH_ISA
