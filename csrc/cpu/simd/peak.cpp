// The yardstick for "share of peak": independent multiply-adds that never leave the registers.
#include "cpu/simd/vec.h"

namespace stagebench::STAGEBENCH_ISA {

double saturate_fma(int64_t rounds) {
  constexpr int kChains = kRegisters * 3 / 4;
  volatile float unknown = 0.5f;  // keeps the compiler from working the loop out
  const Vec factor = splat(unknown), term = splat(unknown);
  Vec chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = splat(unknown + i);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * factor + term;
  }
  Vec total{};
  for (int i = 0; i < kChains; ++i) total += chains[i];
  unknown = sum_lanes(total)[0];
  return 2.0 * kLanes * kChains * rounds;
}

}  // namespace stagebench::STAGEBENCH_ISA
