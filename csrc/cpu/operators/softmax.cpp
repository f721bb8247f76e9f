// Softmax of rows. ints: whether to take its logarithm.
#include "cpu/simd/math.h"
#include "cpu/simd/shuffle.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

void forward(const Instruction& instruction, const Frame& frame) {
  const auto [x, y] = tensors<2>(instruction, frame).each;
  const bool logarithm = instruction.ints[0];
  const int64_t width = x.shape[1], in_stride = x.stride[0], out_stride = y.stride[0];
  for (int64_t row = 0; row < x.shape[0]; row += kLanes) {
    const int rows = smaller<int64_t>(kLanes, x.shape[0] - row);
    const float* in = x.at(row);
    float* out = y.at(row);
    float largest[kLanes], total[kLanes];
    const auto score = [&](int i, int64_t c) { return load(in + i * in_stride + c); };
    store(largest, fold_rows(rows, width, -kInfinity, score, [](Vec a, Vec b) { return at_least(a, b); }));

    Vec sums[kLanes] = {};
    for (int i = 0; i < rows; ++i) {
      Vec sum{};
      for_each_vector(width, [&](int64_t c, int lanes) {
        const Vec weight = exp_no_overflow(first_lanes(score(i, c) - largest[i], lanes));
        if (!logarithm) store(out + i * out_stride + c, weight, lanes);
        sum += first_lanes(weight, lanes);
      });
      sums[i] = sum;
    }
    const Vec sum = fold_each(sums, [](Vec a, Vec b) { return a + b; });
    store(total, logarithm ? log(sum) : 1.0f / sum);

    for (int i = 0; i < rows; ++i) {
      float* result = out + i * out_stride;
      for_each_vector(width, [&](int64_t c, int lanes) {
        store(result + c,
              logarithm ? score(i, c) - largest[i] - total[i] : load(result + c, lanes) * total[i], lanes);
      });
    }
  }
}

// Softmax: dx = y * (dy - sum(dy * y)). Its logarithm: dx = dy - exp(y) * sum(dy).
void backward(const Instruction& instruction, const Frame& frame) {
  const auto [dy, y, dx] = tensors<3>(instruction, frame).each;
  const bool logarithm = instruction.ints[0];
  const int64_t width = y.shape[1], dy_stride = dy.stride[0], y_stride = y.stride[0];
  for (int64_t row = 0; row < y.shape[0]; row += kLanes) {
    const int rows = smaller<int64_t>(kLanes, y.shape[0] - row);
    const float *first_dy = dy.at(row), *first_y = y.at(row);
    const auto upstream = [&](int i, int64_t c) { return load(first_dy + i * dy_stride + c); };
    const auto output = [&](int i, int64_t c) { return load(first_y + i * y_stride + c); };
    const auto product = [&](int i, int64_t c) { return upstream(i, c) * output(i, c); };
    float total[kLanes];
    store(total, logarithm ? sum_rows(rows, width, upstream) : sum_rows(rows, width, product));
    for (int i = 0; i < rows; ++i) {
      float* result = dx.at(row + i);
      for_each_vector(width, [&](int64_t c, int lanes) {
        const Vec g = upstream(i, c), value = first_lanes(output(i, c), lanes);
        store(result + c, logarithm ? g - exp_no_overflow(value) * total[i] : value * (g - total[i]), lanes);
      });
    }
  }
}

}  // namespace

extern const Operator kSoftmax{"softmax", "rC->rC", "r", 1, 0, no_scratch, forward};
extern const Operator kSoftmaxBackward{"softmax_backward", "rC,rC->rC", "r", 1, 0, no_scratch, backward};

}  // namespace stagebench::STAGEBENCH_ISA
