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

// Longer twins would crowd each other out of the nearest caches.
constexpr int64_t kLongestTwinHead = 512;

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

using stagebench::heads_at_once;
int64_t heads_at_once(const SparseOperands<double>&) { return 1; }

int64_t divide_up(int64_t n, int64_t divisor) { return (n + divisor - 1) / divisor; }

// A group is one head, or twins. Tasks are runs of whole groups where that keeps all threads busy, since a
// group then stays in one core's cache. Otherwise they are parts of a group.
template <class T>
class Schedule {
 public:
  Schedule(const SparseOperands<T>& call, int threads)
      : heads_(call.heads),
        at_once_(std::clamp<int64_t>(heads_, 1, heads_at_once(call))),
        groups_per_sample_(divide_up(heads_, at_once_)),
        groups_(call.batch * groups_per_sample_),
        scratch_size_(at_once_ * kSparseScratchPerPair * call.pattern.pairs + kScratchGap) {
    const double work =
        static_cast<double>(call.batch * heads_) * (call.pattern.pairs + call.pattern.queries) * call.key_dim;
    tasks_ = static_cast<int64_t>(std::clamp<double>(work / kTaskWork, 1, kTasksPerThread * threads));
    threads_ = static_cast<int>(std::min<int64_t>(threads, tasks_));
    whole_groups_ = groups_ % threads_ == 0 || groups_ >= 4 * threads_;
    scratch_.reset(new T[scratch_size_ * (whole_groups_ ? threads_ : groups_)]);
  }

  // A pass over the queries or the keys of each group.
  struct Pass {
    int64_t positions;
    std::function<void(HeadPart, T*)> run;
  };

  // A group finishes each pass before it starts the next, and keeps its scratch space between them.
  void run(std::initializer_list<Pass> passes) {
    if (whole_groups_) return run_whole_groups(passes);
    for (const Pass& pass : passes) run_parts(pass);
  }

 private:
  HeadPart part(int64_t group, int64_t begin, int64_t end) const {
    const int64_t head = group % groups_per_sample_ * at_once_;
    return {group / groups_per_sample_, head, begin, end, std::min(at_once_, heads_ - head)};
  }

  void run_whole_groups(std::initializer_list<Pass> passes) {
    const int64_t tasks = std::min(tasks_, groups_);
    parallel_for(tasks, threads_, [&](int64_t task, int worker) {
      const FlushDenormals flush;
      for (int64_t group = groups_ * task / tasks; group < groups_ * (task + 1) / tasks; ++group) {
        for (const Pass& pass : passes)
          pass.run(part(group, 0, pass.positions), scratch_.get() + worker * scratch_size_);
      }
    });
  }

  void run_parts(const Pass& pass) {
    const int64_t blocks = divide_up(pass.positions, kSparseQueryBlock);
    const int64_t parts = std::min(divide_up(tasks_, groups_), blocks);
    parallel_for(groups_ * parts, threads_, [&](int64_t task, int) {
      const FlushDenormals flush;
      const int64_t group = task / parts, index = task % parts;
      const int64_t begin = blocks * index / parts * kSparseQueryBlock;
      const int64_t end = std::min(blocks * (index + 1) / parts * kSparseQueryBlock, pass.positions);
      pass.run(part(group, begin, end), scratch_.get() + group * scratch_size_);
    });
  }

  int64_t heads_, at_once_, groups_per_sample_, groups_, scratch_size_, tasks_;
  int threads_;
  bool whole_groups_;
  std::unique_ptr<T[]> scratch_;
};

}  // namespace

int64_t heads_at_once(const SparseAttention& call) {
  const bool narrow = std::max(call.key_dim, call.value_dim) <= kWidestTwinHead;
  const bool cached = std::max(call.pattern.queries, call.pattern.keys) <= kLongestTwinHead;
  return narrow && cached ? kMostHeadsAtOnce : 1;
}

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
