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

// What one instruction of a GPU loads.
constexpr int kQuad = 4;
struct alignas(kQuad * sizeof(float)) Quad {
  float each[kQuad];
};

// A run's parameters lie end to end in one row; each parameter is a segment of it, of whole quads.
struct Step {
  Rule rule;
  double beta1, beta2, eps;  // beta1 is SGD's momentum
  double log_beta1, log_beta2;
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

// 1 - beta^count. Every thread needs it, and most GPUs are slow at a power of doubles.
STAGEBENCH_HOST_DEVICE float corrected(double log_beta, double count) {
  return -expm1f(static_cast<float>(log_beta * count));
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
      .step_size = static_cast<float>(step.rule == Rule::sgd ? lr : lr / corrected(step.log_beta1, count)),
      .keep_first = static_cast<float>(step.beta1),
      .take_first = static_cast<float>(1.0 - step.beta1),
      .keep_second = static_cast<float>(step.beta2),
      .take_second = static_cast<float>(1.0 - step.beta2),
      .root_correction = 1.0f / sqrtf(corrected(step.log_beta2, count)),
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

STAGEBENCH_HOST_DEVICE int64_t segment_of(const Step& step, int64_t element) {
  int64_t low = 0, high = step.segments;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (step.bounds[middle] <= element ? low : high) = middle;
  }
  return low;
}

// Updates the run's quads `lane`, `lane + lanes`, and so on. The host is one lane.
STAGEBENCH_HOST_DEVICE void update_run(const Step& step, int64_t run, float gradient_scale, int64_t lane,
                                       int64_t lanes) {
  const Quad* __restrict__ gradients = reinterpret_cast<const Quad*>(step.gradients + run * step.width);
  Quad* __restrict__ weights = reinterpret_cast<Quad*>(step.weights + run * step.width);
  Quad* __restrict__ first = reinterpret_cast<Quad*>(step.first + run * step.width);
  Quad* __restrict__ second = reinterpret_cast<Quad*>(step.second + run * step.width);
  for (int64_t i = lane; i < step.width / kQuad;) {
    const int64_t segment = segment_of(step, i * kQuad), end = step.bounds[segment + 1] / kQuad;
    const Coefficients c = coefficients(step, run, segment, gradient_scale);
    for (const bool active = step.active[segment]; i < end; i += lanes) {
      if (!active) continue;
      Quad g = gradients[i], w = weights[i], m = first[i];
      if (step.rule == Rule::sgd) {
        for (int j = 0; j < kQuad; ++j) sgd_element(c, g.each[j], w.each[j], m.each[j]);
      } else {
        Quad v = second[i];
        for (int j = 0; j < kQuad; ++j) adam_element(c, g.each[j], w.each[j], m.each[j], v.each[j]);
        second[i] = v;
      }
      weights[i] = w, first[i] = m;
    }
  }
}

// One lane's share of the run's squared gradient norm. Inactive segments hold zeros.
STAGEBENCH_HOST_DEVICE float squared_norm_share(const Step& step, int64_t run, int64_t lane, int64_t lanes) {
  const Quad* gradients = reinterpret_cast<const Quad*>(step.gradients + run * step.width);
  double sum = 0.0;
  for (int64_t i = lane; i < step.width / kQuad; i += lanes) {
    const Quad g = gradients[i];
    sum += (g.each[0] * g.each[0] + g.each[1] * g.each[1]) + (g.each[2] * g.each[2] + g.each[3] * g.each[3]);
  }
  return static_cast<float>(sum);
}

// `lanes` above 1 divides the work as a GPU's threads do, one lane after the other.
void step_on_host(const Step& step, int64_t lanes);

// One launch on the given cudaStream_t of the current device. Throws if the launch fails.
void step_on_device(const Step& step, void* stream);

}  // namespace stagebench::stacked
