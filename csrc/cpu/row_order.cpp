#include "cpu/row_order.h"

#include "cpu/split_mix.h"

namespace stagebench {

// Fisher-Yates from the inside out. std::shuffle would differ between standard libraries.
void shuffle_rows(std::span<int64_t> order, uint64_t key, uint64_t epoch) {
  const uint64_t seed = split_mix(key, epoch);
  for (uint64_t row = 0; row < order.size(); ++row) {
    const uint64_t other = static_cast<unsigned __int128>(split_mix(seed, row)) * (row + 1) >> 64;
    order[row] = order[other];
    order[other] = row;
  }
}

}  // namespace stagebench
