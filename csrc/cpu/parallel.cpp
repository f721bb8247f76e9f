#include "cpu/parallel.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

namespace stagebench {
namespace {

// Each thread starts on a share of its own, so that a backward pass finds the forward pass's data in that
// core's cache. It then helps with what is left of the other shares, so any number of threads finish the job.
struct Job {
  struct alignas(64) Share {
    std::atomic<int64_t> taken{0};
  };

  const std::function<void(int64_t, int)>& task;
  int64_t count;
  int threads;
  std::vector<Share> shares = std::vector<Share>(threads);

  void work(int worker) {
    for (int turn = 0; turn < threads; ++turn) {
      const int owner = (worker + turn) % threads;
      const int64_t begin = count * owner / threads, end = count * (owner + 1) / threads;
      for (int64_t index; (index = begin + shares[owner].taken++) < end;) task(index, worker);
    }
  }
};

// The OpenMP runtime that PyTorch has loaded. We link none: a second one would bring its own threads.
struct TorchTeam {
  using Start = void (*)(void (*body)(void*), void* data, unsigned size, unsigned flags);
  using Member = int (*)();

  Start start = reinterpret_cast<Start>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  Member member = reinterpret_cast<Member>(dlsym(RTLD_DEFAULT, "omp_get_thread_num"));
};

// The team's threads do not survive a fork, and a child would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int kNoteForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

bool run_on_torch_team(Job& job) {
  static const TorchTeam team;
  if (forked || !team.start || !team.member) return false;
  const auto body = [](void* data) {
    Job& shared = *static_cast<Job*>(data);
    if (const int worker = team.member(); worker < shared.threads) shared.work(worker);
  };
  team.start(body, &job, 0, 0);  // the whole team, since a smaller one would end the other threads
  return true;
}

void run_on_new_threads(Job& job) {
  std::vector<std::thread> helpers;
  try {
    for (int worker = 1; worker < job.threads; ++worker) helpers.emplace_back(&Job::work, &job, worker);
  } catch (const std::system_error&) {
    // At the system's limit, the threads that exist do the work.
  }
  job.work(0);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

void parallel_for(int64_t count, int threads, const std::function<void(int64_t, int)>& task) {
  Job job{task, count, static_cast<int>(std::min<int64_t>(threads, count))};
  if (job.threads <= 1) return job.work(0);
  if (!run_on_torch_team(job)) run_on_new_threads(job);
}

}  // namespace stagebench
