#include "cpu/simd/shuffle.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {

void transpose(float* to, int64_t to_stride, const float* from, int64_t from_stride, int64_t rows,
               int64_t columns, float scale, bool pad) {
  for_each_vector(rows, [&](int64_t row, int height) __attribute__((always_inline)) {
    for_each_vector(columns, [&](int64_t column, int width) __attribute__((always_inline)) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = i < height ? load(from + (row + i) * from_stride + column) : Vec{};
        if (scale != 1.0f) square[i] *= scale;  // even a factor of 1 would spoil pairs of bf16
      }
      transpose_square(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < width) store(to + (column + i) * to_stride + row, square[i], pad ? kLanes : height);
      }
    });
  });
}

namespace {

void run(const Instruction& instruction, const Frame& frame) {
  const auto [from, to] = tensors<2>(instruction, frame).each;
  for (int64_t batch = 0; batch < from.shape[0]; ++batch) {
    transpose(to.at(batch), to.stride[1], from.at(batch), from.stride[1], from.shape[1], from.shape[2]);
  }
}

}  // namespace

extern const Operator kTranspose{"transpose", "brC->bcR", "brc", 0, 0, no_scratch, run, "bRC"};

}  // namespace stagebench::STAGEBENCH_ISA
