// Reductions and running sums over the middle axis of [outer, reduced, inner], or over the last of [outer,
// reduced].
#include "cpu/simd/shuffle.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

// Partial sums restart this often, so that rounding grows far slower than the length.
constexpr int64_t kRun = 256;

// The terms of a sum: the elements of a matrix or, with `Dot`, their products with those of another.
template <bool Dot>
struct Terms {
  const float *first, *second;
  int64_t first_stride, second_stride;

  STAGEBENCH_INLINE Terms from(int64_t row, int64_t column) const {
    return {first + row * first_stride + column, second + row * second_stride + column, first_stride,
            second_stride};
  }

  STAGEBENCH_INLINE Vec operator()(int64_t row, int64_t column) const {
    const Vec term = load(first + row * first_stride + column);
    return Dot ? term * load(second + row * second_stride + column) : term;
  }
};

template <int Vectors, bool Dot>
STAGEBENCH_INLINE void sum_panel(float* to, Terms<Dot> term, int64_t rows, int last_lanes, bool accumulate) {
  for (int64_t start = 0; start < rows; start += kRun, accumulate = true) {
    Vec even[Vectors] = {}, odd[Vectors] = {};
    const int64_t end = smaller(rows, start + kRun);
    int64_t row = start;
    for (; row + 1 < end; row += 2) {
      for (int j = 0; j < Vectors; ++j) even[j] += term(row, j * kLanes), odd[j] += term(row + 1, j * kLanes);
    }
    for (int j = 0; j < Vectors; ++j) {
      if (row < end) even[j] += term(row, j * kLanes);
      if (accumulate) odd[j] += load(to + j * kLanes);
      store(to + j * kLanes, even[j] + odd[j], j + 1 < Vectors ? kLanes : last_lanes);
    }
  }
}

template <bool Dot>
void sum_columns(const Instruction& instruction, const Frame& frame) {
  const Tensors<2 + Dot> all = tensors<2 + Dot>(instruction, frame);
  const Tensor &x = all.each[0], &y = all.each[Dot], &sums = all.each[1 + Dot];
  const int64_t rows = x.shape[1], columns = x.shape[2];
  for (int64_t outer = 0; outer < x.shape[0]; ++outer) {
    const Terms<Dot> terms{x.at(outer), y.at(outer), x.stride[1], y.stride[1]};
    int64_t column = 0;
    for (; column + 4 * kLanes <= columns; column += 4 * kLanes) {
      sum_panel<4>(sums.at(outer) + column, terms.from(0, column), rows, kLanes, sums.accumulate);
    }
    for (; column < columns; column += kLanes) {
      const int lanes = smaller<int64_t>(kLanes, columns - column);
      sum_panel<1>(sums.at(outer) + column, terms.from(0, column), rows, lanes, sums.accumulate);
    }
  }
}

template <bool Dot>
float sum_long_row(Terms<Dot> term, int64_t length) {
  Vec total{};
  for (int64_t start = 0; start < length; start += kRun * kLanes) {
    const int64_t end = smaller(length, start + kRun * kLanes);
    Vec parts[4] = {};
    int64_t done = start;
    for (; done + 4 * kLanes <= end; done += 4 * kLanes) {
      for (int j = 0; j < 4; ++j) parts[j] += term(0, done + j * kLanes);
    }
    for_each_vector(end - done,
                    [&](int64_t i, int lanes) { parts[0] += first_lanes(term(0, done + i), lanes); });
    total += (parts[0] + parts[1]) + (parts[2] + parts[3]);
  }
  return sum_lanes(total)[0];
}

template <bool Dot>
void sum_each_row(const Instruction& instruction, const Frame& frame) {
  const Tensors<2 + Dot> all = tensors<2 + Dot>(instruction, frame);
  const Tensor &x = all.each[0], &y = all.each[Dot], &sums = all.each[1 + Dot];
  const int64_t length = x.shape[1];
  const Terms<Dot> terms{x.data, y.data, x.stride[0], y.stride[0]};
  for_each_vector(x.shape[0], [&](int64_t row, int rows) __attribute__((always_inline)) {
    Vec result{};
    if (rows == 1 || length > kRun * kLanes) {
      for (int i = 0; i < rows; ++i) result[i] = sum_long_row(terms.from(row + i, 0), length);
    } else {
      result = sum_rows(rows, length, terms.from(row, 0));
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

extern const Operator kSumColumns{"sum_columns", "orI->oI", "or", 0, 0, no_scratch, sum_columns<false>, "oI"};
extern const Operator kDotColumns{"dot_columns", "orI,orI->oI",     "or", 0, 0,
                                  no_scratch,    sum_columns<true>, "oI"};
extern const Operator kSumRows{"sum_rows", "oR->O", "or", 0, 0, no_scratch, sum_each_row<false>};
extern const Operator kDotRows{"dot_rows", "oR,oR->O", "or", 0, 0, no_scratch, sum_each_row<true>};
extern const Operator kArgmax{"argmax", "or~->o#", "o", 0, 0, no_scratch, argmax};
extern const Operator kCumsum{"cumsum", "ori~->ori~", "o", 1, 0, same_types, cumsum};

}  // namespace stagebench::STAGEBENCH_ISA
