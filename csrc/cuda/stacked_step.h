// One optimiser step for a stack of runs, each with its own rates, clip and divergence flag.
// The arithmetic below is compiled for both the host and the device, so CPU tests cover what a GPU runs.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define STAGEBENCH_HOST_DEVICE __host__ __device__ inline
#else
#define STAGEBENCH_HOST_DEVICE inline
#endif

namespace stagebench::stacked {

enum class Rule { adam, adamw, sgd };

// A run's parameters lie end to end in one row; each parameter is a segment of it.
struct Step {
  Rule rule;
  double beta1, beta2, eps;  // beta1 is SGD's momentum
  int64_t runs, width, segments, steps;
  const int64_t* cursor;     // steps since `counts` was read; in memory, so that a captured launch can go on
  const int64_t* bounds;     // [segments + 1]
  const bool* active;        // [segments]; a parameter without a gradient is left alone
  const double* lr;          // [runs, segments]
  const double* wd;          // [runs, segments]
  const int64_t* counts;     // [runs, segments]
  const double* lr_factors;  // [steps, runs]
  const float* clip;         // [runs]; infinity for none
  const float* losses;       // [steps, runs]
  bool* diverged;            // [runs]; set by a loss that is not finite, and never cleared
  const float* gradients;    // [runs, width]
  float* weights;            // [runs, width]
  float* first;              // [runs, width]
  float* second;             // [runs, width]
};

// What the elements of one run's segment share.
struct Coefficients {
  float gradient_scale, coupled_decay, shrink, step_size;
  float keep_first, take_first, keep_second, take_second, root_correction, eps;
};

STAGEBENCH_HOST_DEVICE bool is_finite(float value) { return value - value == 0.0f; }

STAGEBENCH_HOST_DEVICE bool in_range(const Step& step) {
  return *step.cursor >= 0 && *step.cursor < step.steps;
}

STAGEBENCH_HOST_DEVICE bool has_finite_loss(const Step& step, int64_t run) {
  return is_finite(step.losses[*step.cursor * step.runs + run]);
}

// As clip_grad_norm_, through which a norm of NaN reaches every gradient.
STAGEBENCH_HOST_DEVICE float clip_scale(float clip, float squared_norm) {
  const float scale = clip / (sqrtf(squared_norm) + 1e-6f);
  return scale > 1.0f ? 1.0f : scale;
}

STAGEBENCH_HOST_DEVICE Coefficients coefficients(const Step& step, int64_t run, int64_t segment,
                                                 float gradient_scale) {
  const int64_t at = run * step.segments + segment;
  const double lr = step.lr[at] * step.lr_factors[*step.cursor * step.runs + run];
  const double count = static_cast<double>(step.counts[at] + *step.cursor + 1);
  const bool decoupled = step.rule == Rule::adamw;
  return {
      .gradient_scale = gradient_scale,
      .coupled_decay = static_cast<float>(decoupled ? 0.0 : step.wd[at]),
      .shrink = static_cast<float>(decoupled ? 1.0 - lr * step.wd[at] : 1.0),
      .step_size = static_cast<float>(step.rule == Rule::sgd ? lr : lr / (1.0 - pow(step.beta1, count))),
      .keep_first = static_cast<float>(step.beta1),
      .take_first = static_cast<float>(1.0 - step.beta1),
      .keep_second = static_cast<float>(step.beta2),
      .take_second = static_cast<float>(1.0 - step.beta2),
      .root_correction = static_cast<float>(1.0 / sqrt(1.0 - pow(step.beta2, count))),
      .eps = static_cast<float>(step.eps),
  };
}

STAGEBENCH_HOST_DEVICE void adam_element(const Coefficients& c, float gradient, float& weight, float& first,
                                         float& second) {
  const float g = c.gradient_scale * gradient + c.coupled_decay * weight;
  first = c.keep_first * first + c.take_first * g;
  second = c.keep_second * second + c.take_second * g * g;
  weight = c.shrink * weight - c.step_size * (first / (sqrtf(second) * c.root_correction + c.eps));
}

STAGEBENCH_HOST_DEVICE void sgd_element(const Coefficients& c, float gradient, float& weight, float& first) {
  first = c.keep_first * first + c.gradient_scale * gradient + c.coupled_decay * weight;
  weight -= c.step_size * first;
}

// Updates the elements `lane`, `lane + lanes`, ... of each of the run's segments. The host is one lane.
STAGEBENCH_HOST_DEVICE void update_run(const Step& step, int64_t run, float gradient_scale, int64_t lane,
                                       int64_t lanes) {
  const float* __restrict__ gradients = step.gradients + run * step.width;
  float* __restrict__ weights = step.weights + run * step.width;
  float* __restrict__ first = step.first + run * step.width;
  float* __restrict__ second = step.second + run * step.width;
  for (int64_t segment = 0; segment < step.segments; ++segment) {
    const int64_t begin = step.bounds[segment] + lane, end = step.bounds[segment + 1];
    if (!step.active[segment] || begin >= end) continue;
    const Coefficients c = coefficients(step, run, segment, gradient_scale);
    if (step.rule == Rule::sgd) {
      for (int64_t i = begin; i < end; i += lanes) sgd_element(c, gradients[i], weights[i], first[i]);
    } else {
      for (int64_t i = begin; i < end; i += lanes) {
        adam_element(c, gradients[i], weights[i], first[i], second[i]);
      }
    }
  }
}

// One lane's share of the run's squared gradient norm. Inactive segments hold zeros.
STAGEBENCH_HOST_DEVICE float squared_norm_share(const Step& step, int64_t run, int64_t lane, int64_t lanes) {
  const float* gradients = step.gradients + run * step.width;
  double sum = 0.0;
  for (int64_t i = lane; i < step.width; i += lanes) sum += gradients[i] * gradients[i];
  return static_cast<float>(sum);
}

// `lanes` above 1 divides the work as a GPU's threads do, one lane after the other.
void step_on_host(const Step& step, int64_t lanes);

// One launch on the given cudaStream_t of the current device. Throws if the launch fails.
void step_on_device(const Step& step, void* stream);

}  // namespace stagebench::stacked
