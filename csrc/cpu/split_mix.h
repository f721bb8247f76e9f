#pragma once

#include <cstdint>

namespace stagebench {

// SplitMix64's output number `count`. It is static, since each instruction set needs its own copy.
static inline uint64_t split_mix(uint64_t seed, uint64_t count) {
  uint64_t x = seed + (count + 1) * 0x9e3779b97f4a7c15u;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}

}  // namespace stagebench
