// Two bf16 numbers in the bits of one float. A product sums over both, and otherwise moves them as that
// float.
//
// The instructions are spelt out, so that the rest of the AVX-512 build runs on machines that lack them.
#pragma once

#include "cpu/simd/vec.h"

namespace stagebench::STAGEBENCH_ISA {

// A product's operands, as compiler/ops/products.py numbers them. A kernel takes the first two alike.
enum Operands { kExact, kRoundable, kPairs };

#if defined(__AVX512BW__)
constexpr bool kHasPairs = true;
// Intel's recent servers have the instructions too, but are reported to run them slower than fp32.
inline bool multiplies_pairs() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }
#else
constexpr bool kHasPairs = false;
inline bool multiplies_pairs() { return false; }
#endif

inline bool can_multiply(int64_t operands) { return operands != kPairs || multiplies_pairs(); }

}  // namespace stagebench::STAGEBENCH_ISA
