// Normalises each channel of [groups, rows, channels] over its rows: BatchNorm has one group, and instance
// normalisation one for each sample.
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

// Rows that stay in the first-level cache. Sums restart this often, so that rounding grows slowly.
constexpr int64_t kRun = 64;

// Calls visit(group, first row, rows, first channel, lanes).
template <class Visit>
STAGEBENCH_INLINE void for_each_run(const Tensor& x, int64_t group, Visit visit) {
  for (int64_t row = 0; row < x.shape[1]; row += kRun) {
    for_each_vector(x.shape[2], [&](int64_t c, int lanes) __attribute__((always_inline)) {
      visit(group, row, smaller(kRun, x.shape[1] - row), c, lanes);
    });
  }
}

template <class Term>
STAGEBENCH_INLINE Vec sum_of(int64_t count, Term term) {
  Vec sums[4] = {};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int j = 0; j < 4; ++j) sums[j] += term(i + j);
  }
  for (; i < count; ++i) sums[0] += term(i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// One pass through memory: each run is centred on its own mean, and merged with those before it.
void moments(const Instruction& instruction, const Frame& frame) {
  const auto [x, means, variances] = tensors<3>(instruction, frame).each;
  const int64_t stride = x.stride[1];
  const auto merge = [&](int64_t o, int64_t row, int64_t rows, int64_t c, int lanes) {
    const float* in = x.at(o, row) + c;
    const Vec before = row ? load(means.at(o) + c) : load(in);
    const Vec shift = sum_of(rows, [&](int64_t i) { return load(in + i * stride) - before; }) / float(rows);
    const Vec mean = before + shift, squares = sum_of(rows, [&](int64_t i) {
                                       const Vec centred = load(in + i * stride) - mean;
                                       return centred * centred;
                                     });
    const float share = float(rows) / float(row + rows);
    const Vec added = (squares + shift * (float(row) * share) * shift) / float(x.shape[1]);
    store(means.at(o) + c, before + shift * share, lanes);
    store(variances.at(o) + c, row ? load(variances.at(o) + c) + added : added, lanes);
  };
  for (int64_t o = 0; o < x.shape[0]; ++o) for_each_run(x, o, merge);
}

// With the epilogue of gemm.h. ints: whether to apply a ReLU. reals: the epsilon that the scales already
// hold.
void forward(const Instruction& instruction, const Frame& frame) {
  const auto [x, means, scales, weight, bias, addend, gate, y] = tensors<8>(instruction, frame).each;
  const bool relu = instruction.ints[0];
  const int64_t x_stride = x.stride[1], y_stride = y.stride[1];
  const int64_t addend_stride = addend.stride[1], gate_stride = gate.stride[1];
  const auto apply = [&](int64_t o, int64_t row, int64_t rows, int64_t c, int lanes) {
    const Vec mean = load(means.at(o) + c), shift = bias ? load(bias.data + c) : Vec{};
    const Vec scale = load(scales.at(o) + c) * (weight ? load(weight.data + c) : splat(1.0f));
    const float *in = x.at(o, row), *added = addend.at(o, row), *gates = gate.at(o, row);
    float* out = y.at(o, row);
    for (int64_t i = 0; i < rows; ++i) {
      Vec value = (load(in + i * x_stride + c) - mean) * scale + shift;
      if (added) value += load(added + i * addend_stride + c);
      if (relu) value = at_least(Vec{}, value);
      if (gates) value = load(gates + i * gate_stride + c) <= 0.0f ? Vec{} : value;
      store(out + i * y_stride + c, value, lanes);
    }
  };
  for (int64_t o = 0; o < x.shape[0]; ++o) for_each_run(x, o, apply);
}

// With n the normalised column: dx = scale * weight * (dy - mean(dy) - n * mean(dy * n)).
// The gradients of the weight and the bias are given by group.
void backward(const Instruction& instruction, const Frame& frame) {
  const auto [dy, x, means, scales, weight, dx, dweights, dbiases] = tensors<8>(instruction, frame).each;
  const int64_t x_stride = x.stride[1], dy_stride = dy.stride[1], dx_stride = dx.stride[1];
  const auto total = [&](int64_t o, int64_t row, int64_t rows, int64_t c, int lanes) {
    const float *in = x.at(o, row) + c, *upstream = dy.at(o, row) + c;
    const Vec mean = load(means.at(o) + c);
    const auto gradient = [&](int64_t i) { return load(upstream + i * dy_stride); };
    const Vec along = sum_of(rows, [&](int64_t i) { return gradient(i) * (load(in + i * x_stride) - mean); });
    float *dweight = dweights.at(o) + c, *dbias = dbiases.at(o) + c;
    store(dweight, along * load(scales.at(o) + c) + (row ? load(dweight) : Vec{}), lanes);
    store(dbias, sum_of(rows, gradient) + (row ? load(dbias) : Vec{}), lanes);
  };
  const auto apply = [&](int64_t o, int64_t row, int64_t rows, int64_t c, int lanes) {
    const float *in = x.at(o, row) + c, *upstream = dy.at(o, row) + c;
    const Vec mean = load(means.at(o) + c), scale = load(scales.at(o) + c);
    const Vec factor = weight ? scale * load(weight.data + c) : scale;
    const Vec offset = load(dbiases.at(o) + c) / float(x.shape[1]);
    const Vec slope = load(dweights.at(o) + c) * scale / float(x.shape[1]);
    float* out = dx.at(o, row) + c;
    for (int64_t i = 0; i < rows; ++i) {
      const Vec centred = load(in + i * x_stride) - mean;
      store(out + i * dx_stride, (load(upstream + i * dy_stride) - offset - centred * slope) * factor, lanes);
    }
  };
  for (int64_t o = 0; o < x.shape[0]; ++o) for_each_run(x, o, total), for_each_run(x, o, apply);
}

}  // namespace

extern const Operator kMoments{"moments", "orC->oC,oC", "o", 0, 0, no_scratch, moments, "oC"};
extern const Operator kBatchNorm{
    "batch_norm", "orC,oC,oC,C?,C?,orC?,orC?->orC", "o", 1, 1, no_scratch, forward, "oRC"};
extern const Operator kBatchNormBackward{
    "batch_norm_backward", "orC,orC,oC,oC,C?->orC,oC,oC", "o", 0, 0, no_scratch, backward, "oC"};

}  // namespace stagebench::STAGEBENCH_ISA
