// The vector type of the instruction set being compiled, and the few operations that need intrinsics.
//
// Code that includes this file is compiled once per instruction set. It must not instantiate inline
// functions or templates from outside its namespace (the standard library's included): the linker
// would keep one copy, perhaps the AVX-512 one, for everybody.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define STAGEBENCH_INLINE inline __attribute__((always_inline))

namespace stagebench::STAGEBENCH_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitVec = uint32_t __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

constexpr float kInfinity = __builtin_inff();

template <class T>
STAGEBENCH_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
STAGEBENCH_INLINE T larger(T a, T b) {
  return b > a ? b : a;
}

STAGEBENCH_INLINE int64_t round_up(int64_t n, int64_t multiple) {
  return (n + multiple - 1) / multiple * multiple;
}

STAGEBENCH_INLINE int64_t parts_of(int64_t total, int64_t most) { return (total + most - 1) / most; }

// The size of the fewest equal parts.
STAGEBENCH_INLINE int64_t even_part(int64_t total, int64_t most) {
  return total <= most ? total : parts_of(total, parts_of(total, most));
}

// Subtracting zero is exact for -0 too, so it compiles to a bare broadcast.
STAGEBENCH_INLINE Vec splat(float x) { return x - Vec{}; }

STAGEBENCH_INLINE IntVec lane_numbers() {
  IntVec numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

STAGEBENCH_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
STAGEBENCH_INLINE void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }

// Reads only the first `count` lanes, 0 <= count <= kLanes. The others are zero.
STAGEBENCH_INLINE Vec load(const float* from, int count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << count) - 1), from);
#elif defined(__AVX2__)
  return count == kLanes ? load(from) : _mm256_maskload_ps(from, (__m256i)(lane_numbers() < count));
#else
  if (count == kLanes) return load(from);
  return Vec{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
#endif
}

// Writes only the first `count` lanes, 0 <= count <= kLanes.
STAGEBENCH_INLINE void store(float* to, Vec x, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1u << count) - 1), x);
#else
  if (count == kLanes) return store(to, x);
#if defined(__AVX2__)
  // Not AVX2's masked store, which is microcoded on AMD.
  __m128 part = _mm256_castps256_ps128(x);
  if (count >= 4) {
    _mm_storeu_ps(to, part);
    part = _mm256_extractf128_ps(x, 1), to += 4, count -= 4;
  }
#else
  const Vec part = x;
#endif
  if (count > 0) to[0] = part[0];
  if (count > 1) to[1] = part[1];
  if (count > 2) to[2] = part[2];
#endif
}

// Calls body(index, lanes) over [0, count). `lanes` is the constant kLanes in all calls but the last.
template <class Body>
STAGEBENCH_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, kLanes);
  if (index < count) body(index, static_cast<int>(count - index));
}

STAGEBENCH_INLINE Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__x86_64__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// max(bound, x) and min(bound, x). A NaN in x stays NaN.
STAGEBENCH_INLINE Vec at_least(Vec bound, Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, bound, x);
#elif defined(__AVX2__)
  return _mm256_max_ps(bound, x);
#else
  return bound > x ? bound : x;
#endif
}

STAGEBENCH_INLINE Vec at_most(Vec bound, Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, bound, x);
#elif defined(__AVX2__)
  return _mm256_min_ps(bound, x);
#else
  return bound < x ? bound : x;
#endif
}

STAGEBENCH_INLINE Vec abs(Vec x) { return (Vec)((BitVec)x & 0x7fffffffu); }

// Combines all lanes in a fixed tree order, and leaves the result in every lane.
template <class Combine>
STAGEBENCH_INLINE Vec fold_lanes(Vec x, Combine combine) {
#if defined(__AVX512F__)
  x = combine(x, __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7));
  x = combine(x, __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11));
  x = combine(x, __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5, 10, 11, 8, 9, 14, 15, 12, 13));
  return combine(x, __builtin_shufflevector(x, x, 1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14));
#elif defined(__AVX2__)
  x = combine(x, __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3));
  x = combine(x, __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5));
  return combine(x, __builtin_shufflevector(x, x, 1, 0, 3, 2, 5, 4, 7, 6));
#else
  x = combine(x, __builtin_shufflevector(x, x, 2, 3, 0, 1));
  return combine(x, __builtin_shufflevector(x, x, 1, 0, 3, 2));
#endif
}

STAGEBENCH_INLINE Vec sum_lanes(Vec x) {
  return fold_lanes(x, [](Vec a, Vec b) { return a + b; });
}

STAGEBENCH_INLINE Vec max_lanes(Vec x) {
  return fold_lanes(x, [](Vec a, Vec b) { return at_least(a, b); });
}

}  // namespace stagebench::STAGEBENCH_ISA
