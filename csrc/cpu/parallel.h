// Shares the tasks of one short call between threads. Not OpenMP, which clashes with torch's and with fork.
#pragma once

#include <cstdint>
#include <functional>

namespace stagebench {

// Calls task(index, worker) for each index in [0, count), where worker < threads names the calling thread.
// Tasks must not throw. While another caller has the helper threads, this one works alone.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t, int)>& task);

}  // namespace stagebench
