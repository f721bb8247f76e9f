#include "cuda/stacked_step.h"

namespace stagebench::stacked {

void step_on_host(const Step& step, int64_t lanes) {
  for (int64_t run = 0; run < step.runs; ++run) {
    step.diverged[run] = step.diverged[run] || !has_finite_loss(step, run);
    if (step.diverged[run]) continue;
    float scale = 1.0f;
    if (is_finite(step.clip[run])) {
      float squared_norm = 0.0f;
      for (int64_t lane = 0; lane < lanes; ++lane) squared_norm += squared_norm_share(step, run, lane, lanes);
      scale = clip_scale(step.clip[run], squared_norm);
    }
    if (lanes == 1) {
      update_run(step, run, scale, 0, 1);  // a constant stride lets the compiler vectorise
    } else {
      for (int64_t lane = 0; lane < lanes; ++lane) update_run(step, run, scale, lane, lanes);
    }
  }
}

}  // namespace stagebench::stacked
