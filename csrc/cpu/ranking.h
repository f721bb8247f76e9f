// Sorting is the standard library's, which code that is compiled per instruction set may not instantiate.
#pragma once

#include <cstdint>

namespace stagebench {

struct Ranked {
  int64_t key, position;
};

enum class Ranking { kStable, kTop, kTopUnsorted };

// Brings the `wanted` smallest keys to the front, 1 <= wanted <= count.
void rank_keys(Ranked* entries, int64_t count, int64_t wanted, Ranking ranking);

}  // namespace stagebench
