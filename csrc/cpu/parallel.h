// Shares the tasks of one short call between PyTorch's own threads. Those spin for milliseconds after each of
// its operators, so threads of ours would find the cores taken.
#pragma once

#include <cstdint>
#include <functional>

namespace stagebench {

// Calls task(index, worker) for each index in [0, count), where worker < threads names the calling thread.
// Tasks must not throw.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t, int)>& task);

}  // namespace stagebench
