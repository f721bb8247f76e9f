// Layer and RMS normalisation of rows. ints: whether to centre. reals: epsilon.
#include "cpu/simd/shuffle.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

void forward(const Instruction& instruction, const Frame& frame) {
  const auto [x, weight, bias, y, means, scales] = tensors<6>(instruction, frame).each;
  const int64_t width = x.shape[1], stride = x.stride[0];
  const float *gain = weight.data, *shift = bias.data;
  for_each_vector(x.shape[0], [&](int64_t row, int rows) __attribute__((always_inline)) {
    const float* in = x.at(row);
    float mean[kLanes] = {}, scale[kLanes];
    if (instruction.ints[0]) {
      const Vec sum = sum_rows(rows, width, [&](int i, int64_t c) __attribute__((always_inline)) {
        return load(in + i * stride + c);
      });
      store(mean, sum / static_cast<float>(width));
    }
    const Vec squares = sum_rows(rows, width, [&](int i, int64_t c) __attribute__((always_inline)) {
      const Vec centred = load(in + i * stride + c) - mean[i];
      return centred * centred;
    });
    // Where the squares of a row overflow, PyTorch's LayerNorm gives NaN or zeros, by the order of its sums.
    // Here it is always NaN, which nobody can take for a result. RMS normalisation gives zeros in both.
    const Vec uncentred = squares + load(mean) * load(mean) * static_cast<float>(width);
    const Vec spread = instruction.ints[0] ? squares + (uncentred - uncentred) : squares;
    store(scale, 1.0f / sqrt(spread / static_cast<float>(width) + instruction.reals[0]));
    store(means.data + row, load(mean), rows);
    store(scales.data + row, load(scale), rows);

    float* out = y.at(row);
    const int64_t out_stride = y.stride[0];
    for_each_vector(width, [&](int64_t c, int lanes) __attribute__((always_inline)) {
      const Vec w = gain ? load(gain + c) : splat(1.0f), b = shift ? load(shift + c) : Vec{};
      for (int i = 0; i < rows; ++i) {
        store(out + i * out_stride + c, (load(in + i * stride + c) - mean[i]) * scale[i] * w + b, lanes);
      }
    });
  });
}

// With n the normalised row and g = dy * weight: dx = scale * (g - mean(g) - n * mean(g * n)).
void backward(const Instruction& instruction, const Frame& frame) {
  const auto [dy, x, weight, means, scales, dx, dweight, dbias] = tensors<8>(instruction, frame).each;
  const int64_t width = x.shape[1], x_stride = x.stride[0], dy_stride = dy.stride[0],
                dx_stride = dx.stride[0];
  const float* gain = weight.data;
  float *dgain = dweight.data, *dshift = dbias.data;
  if (!dweight.accumulate) fill(dgain, width, 0.0f);
  if (!dbias.accumulate) fill(dshift, width, 0.0f);
  for_each_vector(x.shape[0], [&](int64_t row, int rows) __attribute__((always_inline)) {
    const float *in = x.at(row), *upstream = dy.at(row), *mean = means.data + row, *scale = scales.data + row;
    const auto normalised = [&](int i, int64_t c) __attribute__((always_inline)) {
      return (load(in + i * x_stride + c) - mean[i]) * scale[i];
    };
    const auto weighted = [&](int i, int64_t c) __attribute__((always_inline)) {
      return load(upstream + i * dy_stride + c) * (gain ? load(gain + c) : splat(1.0f));
    };
    float offset[kLanes] = {}, slope[kLanes];
    if (instruction.ints[0]) store(offset, sum_rows(rows, width, weighted) / static_cast<float>(width));
    const Vec products = sum_rows(rows, width, [&](int i, int64_t c) __attribute__((always_inline)) {
      return weighted(i, c) * normalised(i, c);
    });
    store(slope, products / static_cast<float>(width));

    float* out = dx.at(row);
    for_each_vector(width, [&](int64_t c, int lanes) __attribute__((always_inline)) {
      const Vec w = gain ? load(gain + c) : splat(1.0f);
      Vec weight_sum{}, bias_sum{};
      for (int i = 0; i < rows; ++i) {
        const Vec n = normalised(i, c), g = load(upstream + i * dy_stride + c);
        store(out + i * dx_stride + c, (g * w - offset[i] - n * slope[i]) * scale[i], lanes);
        weight_sum += g * n;
        bias_sum += g;
      }
      store(dgain + c, load(dgain + c) + weight_sum, lanes);
      store(dshift + c, load(dshift + c) + bias_sum, lanes);
    });
  });
}

}  // namespace

extern const Operator kNormalize{"normalize", "rC,C?,C?->rC,R,R", "r", 1, 1, no_scratch, forward};
extern const Operator kNormalizeBackward{
    "normalize_backward", "rC,rC,C?,R,R->rC,C,C", "r", 1, 0, no_scratch, backward};

}  // namespace stagebench::STAGEBENCH_ISA
