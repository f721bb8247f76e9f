#include "cpu/row_order.h"

namespace stagebench {
namespace {

// SplitMix64's output number `count`.
uint64_t random_bits(uint64_t seed, uint64_t count) {
  uint64_t x = seed + (count + 1) * 0x9e3779b97f4a7c15u;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}

}  // namespace

// Fisher-Yates from the inside out. std::shuffle would differ between standard libraries.
void shuffle_rows(std::span<int64_t> order, uint64_t key, uint64_t epoch) {
  const uint64_t seed = random_bits(key, epoch);
  for (uint64_t row = 0; row < order.size(); ++row) {
    const uint64_t other = static_cast<unsigned __int128>(random_bits(seed, row)) * (row + 1) >> 64;
    order[row] = order[other];
    order[other] = row;
  }
}

}  // namespace stagebench
