// Lets the AVX-512 kernels run on AVX2: the compiler splits their vectors, and loops stand in for intrinsics.
#pragma once

#include <immintrin.h>

#define __AVX512F__ 1

using SixteenLanes = float __attribute__((vector_size(64)));

#define EACH_LANE(mask, formula)                        \
  ({                                                    \
    SixteenLanes result{};                              \
    for (int lane = 0; lane < 16; ++lane) {             \
      if ((mask) >> lane & 1) result[lane] = (formula); \
    }                                                   \
    result;                                             \
  })

#define _mm512_maskz_loadu_ps(mask, from) EACH_LANE(mask, from[lane])
#define _mm512_mask_storeu_ps(to, mask, x) EACH_LANE(mask, to[lane] = x[lane])
#define _mm512_maskz_sqrt_ps(mask, x) EACH_LANE(mask, __builtin_sqrtf(x[lane]))
#define _mm512_maskz_max_ps(mask, a, b) EACH_LANE(mask, a[lane] > b[lane] ? a[lane] : b[lane])
#define _mm512_maskz_min_ps(mask, a, b) EACH_LANE(mask, a[lane] < b[lane] ? a[lane] : b[lane])
