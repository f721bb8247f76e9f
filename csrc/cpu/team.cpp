#include "cpu/team.h"

#include <system_error>

#include "cpu/isa.h"

namespace stagebench {

Team::Team(int size) {
  const auto help = [this](int worker) {
    const FlushDenormals flush;
    while (!dismissed_) {
      wait_until([this] { return untaken_ > 0 || dismissed_; });
      take_tasks(worker);
    }
  };
  helpers_.reserve(size - 1);
  try {
    for (int worker = 1; worker < size; ++worker) helpers_.emplace_back(help, worker);
  } catch (const std::system_error&) {
    // The threads that exist do the work.
  }
}

Team::~Team() {
  dismissed_ = true;
  for (std::thread& helper : helpers_) helper.join();
}

void Team::share(int64_t count, const void* task, Call call) {
  count_ = count, task_ = task, call_ = call;
  unfinished_ = count;
  untaken_ = count;
  take_tasks(0);
  wait_until([this] { return unfinished_ == 0; });
}

void Team::take_tasks(int worker) {
  for (int64_t left = untaken_; left > 0;) {
    if (!untaken_.compare_exchange_weak(left, left - 1)) continue;
    call_(task_, count_ - left, worker);
    --unfinished_;
    left = untaken_;
  }
}

}  // namespace stagebench
