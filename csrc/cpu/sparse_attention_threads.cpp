// Picks the instruction set for a sparse attention call, and shares the call between threads.
#include <algorithm>
#include <memory>
#include <type_traits>

#include "cpu/parallel.h"
#include "cpu/sparse_attention.h"

namespace stagebench {
namespace {

// Multiply-adds per product below which a task is not worth handing to another thread: about 10 µs.
constexpr int64_t kTaskWork = 1 << 16;
constexpr int64_t kTasksPerThread = 8;

// Between two threads' scratch spaces, so that neither one's prefetcher takes the other's cache lines.
constexpr int64_t kScratchGap = 1024;

template <class T>
struct Kernels {
  void (*forward_queries)(const SparseOperands<T>&, const SparseForward<T>&, HeadPart, T*);
  void (*backward_queries)(const SparseOperands<T>&, const SparseBackward<T>&, HeadPart, T*);
  void (*backward_keys)(const SparseOperands<T>&, const SparseBackward<T>&, HeadPart, T*);
};

#define STAGEBENCH_KERNELS(space) \
  {space::sparse_forward_queries, space::sparse_backward_queries, space::sparse_backward_keys},
constexpr Kernels<float> kFloatKernels[] = {STAGEBENCH_EACH_ISA(STAGEBENCH_KERNELS)};
constexpr Kernels<double> kDoubleKernels[] = {STAGEBENCH_KERNELS(fp64)};

template <class T>
Kernels<T> active_kernels() {
  if constexpr (std::is_same_v<T, float>) {
    return kFloatKernels[active_isa()];
  } else {
    return kDoubleKernels[0];
  }
}

int64_t divide_up(int64_t n, int64_t divisor) { return (n + divisor - 1) / divisor; }

// Tasks are runs of whole heads where that keeps all threads busy, since a head then stays in one core's
// cache. Otherwise they are parts of a head.
template <class T>
class Schedule {
 public:
  Schedule(const SparseOperands<T>& call, int threads)
      : heads_per_sample_(call.heads),
        heads_(call.batch * call.heads),
        scratch_size_(kSparseScratchPerPair * call.pattern.pairs + kScratchGap) {
    const double work =
        static_cast<double>(heads_) * (call.pattern.pairs + call.pattern.queries) * call.key_dim;
    tasks_ = static_cast<int64_t>(std::clamp<double>(work / kTaskWork, 1, kTasksPerThread * threads));
    threads_ = static_cast<int>(std::min<int64_t>(threads, tasks_));
    whole_heads_ = heads_ % threads_ == 0 || heads_ >= 4 * threads_;
    scratch_.reset(new T[scratch_size_ * (whole_heads_ ? threads_ : heads_)]);
  }

  // A pass over the queries or the keys of each head.
  struct Pass {
    int64_t positions;
    std::function<void(HeadPart, T*)> run;
  };

  // A head finishes each pass before it starts the next, and keeps its scratch space between them.
  void run(std::initializer_list<Pass> passes) {
    if (whole_heads_) return run_whole_heads(passes);
    for (const Pass& pass : passes) run_parts(pass);
  }

 private:
  HeadPart part(int64_t head, int64_t begin, int64_t end) const {
    return {head / heads_per_sample_, head % heads_per_sample_, begin, end};
  }

  void run_whole_heads(std::initializer_list<Pass> passes) {
    const int64_t tasks = std::min(tasks_, heads_);
    parallel_for(tasks, threads_, [&](int64_t task, int worker) {
      const FlushDenormals flush;
      for (int64_t head = heads_ * task / tasks; head < heads_ * (task + 1) / tasks; ++head) {
        for (const Pass& pass : passes)
          pass.run(part(head, 0, pass.positions), scratch_.get() + worker * scratch_size_);
      }
    });
  }

  void run_parts(const Pass& pass) {
    const int64_t blocks = divide_up(pass.positions, kSparseQueryBlock);
    const int64_t parts = std::min(divide_up(tasks_, heads_), blocks);
    parallel_for(heads_ * parts, threads_, [&](int64_t task, int) {
      const FlushDenormals flush;
      const int64_t head = task / parts, index = task % parts;
      const int64_t begin = blocks * index / parts * kSparseQueryBlock;
      const int64_t end = std::min(blocks * (index + 1) / parts * kSparseQueryBlock, pass.positions);
      pass.run(part(head, begin, end), scratch_.get() + head * scratch_size_);
    });
  }

  int64_t heads_per_sample_, heads_, scratch_size_, tasks_;
  int threads_;
  bool whole_heads_;
  std::unique_ptr<T[]> scratch_;
};

}  // namespace

template <class T>
void threaded_sparse_forward(const SparseOperands<T>& call, const SparseForward<T>& forward, int threads) {
  const Kernels<T> kernels = active_kernels<T>();
  const auto queries = [&](HeadPart part, T* scratch) {
    kernels.forward_queries(call, forward, part, scratch);
  };
  Schedule<T>(call, threads).run({{call.pattern.queries, queries}});
}

template <class T>
void threaded_sparse_backward(const SparseOperands<T>& call, const SparseBackward<T>& backward, int threads) {
  const Kernels<T> kernels = active_kernels<T>();
  const auto queries = [&](HeadPart part, T* scratch) {
    kernels.backward_queries(call, backward, part, scratch);
  };
  const auto keys = [&](HeadPart part, T* scratch) { kernels.backward_keys(call, backward, part, scratch); };
  Schedule<T>(call, threads).run({{call.pattern.queries, queries}, {call.pattern.keys, keys}});
}

template void threaded_sparse_forward(const SparseOperands<float>&, const SparseForward<float>&, int);
template void threaded_sparse_forward(const SparseOperands<double>&, const SparseForward<double>&, int);
template void threaded_sparse_backward(const SparseOperands<float>&, const SparseBackward<float>&, int);
template void threaded_sparse_backward(const SparseOperands<double>&, const SparseBackward<double>&, int);

}  // namespace stagebench
