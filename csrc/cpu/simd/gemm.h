// The one matrix product under every layer.
#pragma once

#include "cpu/simd/vec.h"

namespace stagebench::STAGEBENCH_ISA {

// Rows of adjacent floats.
struct Rows {
  float* data = nullptr;
  int64_t stride = 0;
};

// The left operand is read one float at a time, so it may be transposed at no cost.
struct Strided {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

// c = gate(relu(a b + bias + addend)); with `accumulate`, the old c stands in for the bias. Null parts are
// left out.
struct Gemm {
  int64_t m, n, k;
  Strided a;
  Rows b;
  Rows c;
  bool accumulate = false;
  const float* bias = nullptr;
  Rows addend = {};
  bool relu = false;
  Rows gate = {};                // zeroes the result where it is not positive: the gradient of a ReLU
  bool gate_multiplies = false;  // the gate is a factor instead
  bool pairs = false;            // each float of a and b is two terms in bf16
};

void gemm(const Gemm& product);

// Part of `gemm`: does the product and returns true, if it is one of few columns that it is faster on.
bool narrow_gemm(const Gemm& product);

}  // namespace stagebench::STAGEBENCH_ISA
