// Softmax of rows (ints: whether to take its logarithm), and one entry of its logarithm, as a class label
// picks.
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

// picked[r] = log_softmax(x[r])[labels[r]]. The softmax itself is weights[r] * scales[r].
void pick(const Instruction& instruction, const Frame& frame) {
  const auto [x, labels, picked, weights, scales] = tensors<5>(instruction, frame).each;
  const int64_t width = x.shape[1], in_stride = x.stride[0], out_stride = weights.stride[0];
  for_each_vector(x.shape[0], [&](int64_t row, int rows) __attribute__((always_inline)) {
    const float* in = x.at(row);
    float* out = weights.at(row);
    float largest[kLanes], chosen[kLanes] = {};
    const auto score = [&](int i, int64_t c)
                           __attribute__((always_inline)) { return load(in + i * in_stride + c); };
    store(largest, fold_rows(rows, width, -kInfinity, score, [](Vec a, Vec b) { return at_least(a, b); }));
    Vec sums[kLanes] = {};
    for (int i = 0; i < rows; ++i) {
      const Vec offset = splat(largest[i]);
      Vec sum{};
      for_each_vector(width, [&](int64_t c, int lanes) __attribute__((always_inline)) {
        const Vec weight = first_lanes(softmax_weight(score(i, c) - offset), lanes);
        store(out + i * out_stride + c, weight, lanes);
        sum += weight;
      });
      sums[i] = sum;
      chosen[i] = in[i * in_stride + index_at(labels.at(row + i), width, frame)];
    }
    const Vec total = fold_each(sums, [](Vec a, Vec b) { return a + b; });
    store(picked.data + row, load(chosen) - load(largest) - log(total), rows);
    store(scales.data + row, 1.0f / total, rows);
  });
}

// dx[r] = dpicked[r] * (one at labels[r] - the softmax)
void pick_backward(const Instruction& instruction, const Frame& frame) {
  const auto [dpicked, labels, weights, scales, dx] = tensors<5>(instruction, frame).each;
  const int64_t width = dx.shape[1];
  for (int64_t row = 0; row < dx.shape[0]; ++row) {
    const float gradient = *dpicked.at(row), factor = -gradient * scales.data[row], *in = weights.at(row);
    float* out = dx.at(row);
    for_each_vector(width, [&](int64_t c, int lanes) { store(out + c, load(in + c) * factor, lanes); });
    const int64_t label = index_at(labels.at(row), width, frame);
    out[label] = in[label] * factor + gradient;
  }
}

}  // namespace

extern const Operator kSoftmax{"softmax", "rC->rC", "r", 1, 0, no_scratch, forward};
extern const Operator kSoftmaxBackward{"softmax_backward", "rC,rC->rC", "r", 1, 0, no_scratch, backward};
extern const Operator kPickLogSoftmax{"pick_log_softmax", "rC,r#->R,rC,R", "r", 0, 0, no_scratch, pick};
extern const Operator kPickLogSoftmaxBackward{
    "pick_log_softmax_backward", "r,r#,rC,R->rC", "r", 0, 0, no_scratch, pick_backward};

}  // namespace stagebench::STAGEBENCH_ISA
