// The order in which an epoch visits the rows of the data, on every engine.
#pragma once

#include <cstdint>
#include <span>

namespace stagebench {

// Fills `order` with a uniformly random permutation that depends on the key and the epoch alone.
void shuffle_rows(std::span<int64_t> order, uint64_t key, uint64_t epoch);

}  // namespace stagebench
