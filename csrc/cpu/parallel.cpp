#include "cpu/parallel.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace stagebench {
namespace {

// Waking a sleeping thread costs as much as a small call, so helpers stay up for the next one this long.
constexpr std::chrono::microseconds kStayAwake{200};

// Each thread starts on a share of its own, so that a backward pass finds the forward pass's data in that
// core's cache. It then helps with what is left of the other shares.
struct Job {
  struct alignas(64) Share {
    std::atomic<int64_t> taken{0};
  };

  const std::function<void(int64_t, int)>& task;
  int64_t count;
  int threads;
  std::vector<Share> shares = std::vector<Share>(threads);
  std::atomic<int> helping{0};

  void work(int worker) {
    for (int turn = 0; turn < threads; ++turn) {
      const int owner = (worker + turn) % threads;
      const int64_t begin = count * owner / threads, end = count * (owner + 1) / threads;
      for (int64_t index; (index = begin + shares[owner].taken++) < end;) task(index, worker);
    }
  }
};

// The caller never waits for a helper to start, so a busy machine costs little more than one thread would.
class Helpers {
 public:
  void run(Job& job) {
    const std::unique_lock turn(turn_, std::try_to_lock);
    if (!turn) return job.work(0);
    hire(job.threads - 1);
    post(&job);
    posted_.notify_all();
    job.work(0);
    post(nullptr);
    while (job.helping > 0) std::this_thread::yield();
  }

 private:
  void hire(int wanted) {
    try {
      for (; hired_ < wanted; ++hired_) std::thread(&Helpers::serve, this, hired_ + 1).detach();
    } catch (const std::system_error&) {
      // At the system's limit, the threads that exist do the work.
    }
  }

  void post(Job* job) {
    const std::lock_guard lock(mutex_);
    job_ = job;
    if (job) ++jobs_posted_;
  }

  void serve(int worker) {
    for (uint64_t seen = 0;;) {
      const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
      while (jobs_posted_ == seen && std::chrono::steady_clock::now() < bedtime) std::this_thread::yield();
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [&] { return jobs_posted_ != seen; });
      seen = jobs_posted_;
      Job* job = job_;
      if (!job || worker >= job->threads) continue;
      ++job->helping;
      lock.unlock();
      job->work(worker);
      --job->helping;
    }
  }

  std::mutex turn_;  // held by the one caller that has the helpers; guards hired_
  int hired_ = 0;
  std::mutex mutex_;  // guards job_
  Job* job_ = nullptr;
  std::condition_variable posted_;
  std::atomic<uint64_t> jobs_posted_{0};
};

// Never freed, since its threads run until the process ends. A forked child has none of them: it starts anew.
Helpers* helpers = new Helpers;
[[maybe_unused]] const int kRenewAfterFork = pthread_atfork(nullptr, nullptr, [] { helpers = new Helpers; });

}  // namespace

void parallel_for(int64_t count, int threads, const std::function<void(int64_t, int)>& task) {
  Job job{task, count, static_cast<int>(std::min<int64_t>(threads, count))};
  job.threads > 1 ? helpers->run(job) : job.work(0);
}

}  // namespace stagebench
