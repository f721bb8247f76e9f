// The innermost step of every product.
#pragma once

#include "cpu/simd/pairs.h"

namespace stagebench::STAGEBENCH_ISA {

// A tile's sums, one row of b and one broadcast of a have to fit in the registers. Without a fused
// multiply-add, so does a product.
constexpr int kMaxVectors = kRegisters == 32 ? 4 : kLanes == 8 ? 3 : 2;
constexpr int max_rows(int vectors) { return smaller(8, kRegisters * 3 / 4 / vectors); }

// How a tile multiplies. With kHalfLast, its last vector has only its lower half of lanes: the same numbers,
// in half the time where a 512-bit instruction takes two turns.
enum class Tile { kPlain, kPairs, kHalfLast };

// Where the instructions are missing, these are the plain tile.
constexpr Tile kPairsTile = kHasPairs ? Tile::kPairs : Tile::kPlain;
constexpr Tile kHalfLastTile = kHasPairs ? Tile::kHalfLast : Tile::kPlain;

STAGEBENCH_INLINE bool ends_in_half(int64_t columns_left, int vectors) {
  return columns_left <= vectors * kLanes - kLanes / 2;
}

// sums += a b, for one row of a tile.
template <Tile Kind, int Vectors>
STAGEBENCH_INLINE void multiply_add(Vec (&sums)[Vectors], const float& a, const Vec (&b)[Vectors]) {
#pragma GCC unroll 4
  for (int j = 0; j < Vectors; ++j) {
    Vec sum = sums[j];
#if defined(__AVX512BW__)
    if (Kind == Tile::kPairs) {
      asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(splat(a)), "v"(b[j]));
    } else if (Kind == Tile::kHalfLast && Vectors == 1) {
      asm("vfmadd231ps %2%{1to8%}, %t1, %t0" : "+v"(sum) : "v"(b[j]), "m"(a));
    } else if (Kind == Tile::kHalfLast && j + 1 == Vectors) {
      asm("vfmadd231ps %t2, %t1, %t0" : "+v"(sum) : "v"(b[j]), "v"(splat(a)));
    } else
#endif
      sum += splat(a) * b[j];
    sums[j] = sum;
  }
}

}  // namespace stagebench::STAGEBENCH_ISA
