// Reductions and running sums over the middle axis of [outer, reduced, inner], or over the last of [outer,
// reduced].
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
template <class T>
void argmax_of(const Instruction& instruction, const Frame& frame) {
  const auto [x, positions] = tensors<2>(instruction, frame).each;
  for (int64_t row = 0; row < x.shape[0]; ++row) {
    int64_t best = 0;
    T largest = read<T>(x.at(row, 0));
    for (int64_t i = 1; i < x.shape[1] && largest == largest; ++i) {
      if (!(read<T>(x.at(row, i)) <= largest)) largest = read<T>(x.at(row, best = i));
    }
    write(positions.at(row), best);
  }
}

void argmax(const Instruction& instruction, const Frame& frame) {
  (instruction.operands[0].integer ? argmax_of<int64_t> : argmax_of<float>)(instruction, frame);
}

// ints: whether to start from the end. Floats are summed in double precision, as in PyTorch.
template <class T, class Total>
void cumsum_of(const Instruction& instruction, const Frame& frame) {
  const auto [x, sums] = tensors<2>(instruction, frame).each;
  constexpr int64_t kColumns = 64;
  for (int64_t outer = 0; outer < x.shape[0]; ++outer) {
    for (int64_t column = 0; column < x.shape[2]; column += kColumns) {
      Total totals[kColumns] = {};
      for (int64_t step = 0; step < x.shape[1]; ++step) {
        const int64_t row = instruction.ints[0] ? x.shape[1] - 1 - step : step;
        for (int64_t i = 0; i < smaller(kColumns, x.shape[2] - column); ++i) {
          write<T>(sums.at(outer, row, column + i), totals[i] += read<T>(x.at(outer, row, column + i)));
        }
      }
    }
  }
}

void cumsum(const Instruction& instruction, const Frame& frame) {
  (instruction.operands[0].integer ? cumsum_of<uint64_t, uint64_t> : cumsum_of<float, double>)(instruction,
                                                                                               frame);
}

}  // namespace

extern const Operator kSumColumns{"sum_columns", "orI->oI", "or", 0, 0, no_scratch, sum_columns, "oI"};
extern const Operator kSumRows{"sum_rows", "oR->O", "or", 0, 0, no_scratch, sum_each_row};
extern const Operator kArgmax{"argmax", "or~->o#", "o", 0, 0, no_scratch, argmax};
extern const Operator kCumsum{"cumsum", "ori~->ori~", "o", 1, 0, same_types, cumsum};

}  // namespace stagebench::STAGEBENCH_ISA
