// The updates of torch.optim.Adam, AdamW and SGD. The moments lie outside the arena, so nothing is over-read.
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {

void update(const Update& arguments) {
  const Update u = arguments;  // a copy, which the stores below cannot alias
  const auto each = [&](auto direction) {
    for_each_vector(u.size, [&](int64_t i, int lanes) __attribute__((always_inline)) {
      const Vec weight = load(u.weights + i, lanes);
      const Vec gradient = load(u.gradient + i, lanes) * u.gradient_scale + weight * u.penalty;
      store(u.weights + i, weight * u.shrink - u.step_size * direction(gradient, i, lanes), lanes);
    });
  };
  if (u.rule == UpdateRule::kAdam) {
    each([&](Vec gradient, int64_t i, int lanes) {
      const Vec first = load(u.first + i, lanes) * u.beta1 + gradient * u.one_minus_beta1;
      const Vec second = load(u.second + i, lanes) * u.beta2 + gradient * u.one_minus_beta2 * gradient;
      store(u.first + i, first, lanes);
      store(u.second + i, second, lanes);
      return first / (sqrt(second) * u.second_correction + u.epsilon);
    });
  } else if (u.first) {
    each([&](Vec gradient, int64_t i, int lanes) {
      const Vec velocity = load(u.first + i, lanes) * u.beta1 + gradient;
      store(u.first + i, velocity, lanes);
      return velocity;
    });
  } else {
    each([](Vec gradient, int64_t, int) { return gradient; });
  }
}

double sum_of_squares(const float* values, int64_t count) {
  constexpr int64_t kRun = 64 * kLanes;
  double total = 0;
  for (int64_t start = 0; start < count; start += kRun) {
    Vec sum{};
    for_each_vector(smaller(kRun, count - start), [&](int64_t i, int lanes) {
      const Vec value = load(values + start + i, lanes);
      sum += value * value;
    });
    total += sum_lanes(sum)[0];
  }
  return total;
}

}  // namespace stagebench::STAGEBENCH_ISA
