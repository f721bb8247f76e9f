// The threads that share one run, for the length of one call. None outlives it, so a fork inherits nothing.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

namespace stagebench {

// Spins briefly, then lets other threads have the core, then sleeps: the awaited one may not be running.
template <class Condition>
void wait_until(Condition holds) {
  for (int turn = 0; !holds(); turn += turn < 1000) {
    if (turn < 200) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    } else if (turn < 1000) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

class Team {
 public:
  // Counts the calling thread, which is worker 0. At the system's limit on threads, the team is smaller.
  explicit Team(int size);
  ~Team();

  int size() const { return helpers_.size() + 1; }

  // Calls task(index, worker) for each index in [0, count), and starts them in that order. Whoever is free
  // takes the next, so a helper that gets no core holds nobody up. Only a lone task may throw.
  template <class Task>
  void share(int64_t count, const Task& task) {
    if (count > 1 && size() > 1) {
      share(count, &task, [](const void* it, int64_t index, int worker) {
        (*static_cast<const Task*>(it))(index, worker);
      });
    } else {
      for (int64_t index = 0; index < count; ++index) task(index, 0);
    }
  }

 private:
  using Call = void (*)(const void* task, int64_t index, int worker);

  void share(int64_t count, const void* task, Call call);
  void take_tasks(int worker);

  // The job may be read only by a thread that has taken one of its tasks, and so keeps it alive.
  alignas(64) std::atomic<int64_t> untaken_{0};
  std::atomic<bool> dismissed_{false};
  int64_t count_ = 0;
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  std::vector<std::thread> helpers_;
};

}  // namespace stagebench
