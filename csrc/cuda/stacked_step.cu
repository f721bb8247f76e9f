#include <cuda_runtime.h>

#include <algorithm>
#include <cub/block/block_reduce.cuh>
#include <stdexcept>
#include <string>

#include "cuda/stacked_step.h"

namespace stagebench::stacked {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostBlocksPerRun = 1024;
// Every block of a clipped run sums that run's whole norm, which spares a second launch.
constexpr unsigned kMostBlocksIfClipped = 16;

// blockIdx.x is the run. Its blocks all take the same branches, so the barriers are safe.
__global__ void __launch_bounds__(kThreads) stacked_step_kernel(const Step step) {
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ float scale;

  const int64_t run = blockIdx.x;
  if (!in_range(step)) return;
  // The flag is written only where the loss is not finite, and read only where it is.
  if (!has_finite_loss(step, run)) {
    if (blockIdx.y == 0 && threadIdx.x == 0) step.diverged[run] = true;
    return;
  }
  if (step.diverged[run]) return;

  const bool clipped = is_finite(step.clip[run]);
  const int64_t blocks = clipped ? min(gridDim.y, kMostBlocksIfClipped) : gridDim.y;
  if (blockIdx.y >= blocks) return;
  if (clipped) {
    const float squared_norm = Reduce(storage).Sum(squared_norm_share(step, run, threadIdx.x, kThreads));
    if (threadIdx.x == 0) scale = clip_scale(step.clip[run], squared_norm);
    __syncthreads();
  }
  update_run(step, run, clipped ? scale : 1.0f, int64_t{blockIdx.y} * kThreads + threadIdx.x,
             blocks * kThreads);
}

}  // namespace

void step_on_device(const Step& step, void* stream) {
  const int64_t blocks =
      std::clamp<int64_t>((step.width / kQuad + kThreads - 1) / kThreads, 1, kMostBlocksPerRun);
  const dim3 grid(static_cast<unsigned>(step.runs), static_cast<unsigned>(blocks));
  stacked_step_kernel<<<grid, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(step);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("the stacked optimiser step failed: ") + cudaGetErrorString(error));
  }
}

}  // namespace stagebench::stacked
