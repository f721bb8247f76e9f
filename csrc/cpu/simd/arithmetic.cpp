// Up to three steps of arithmetic in one loop, which then loads and stores little more than a fused kernel
// would.
#include "cpu/simd/chain.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

template <int Function>
STAGEBENCH_INLINE Vec apply(Vec a, Vec b) {
  if constexpr (Function == kAlone) return a;
  if constexpr (Function == kAdd) return a + b;
  if constexpr (Function == kSubtract) return a - b;
  if constexpr (Function == kMultiply) return a * b;
  if constexpr (Function == kDivide) return a / b;
}

constexpr int kSides = kArithmeticCount + 1;

template <int Number>
void loop(const Step& step, const Stream* places, Extent extent) {
  sweep(step, places, extent, [](Vec a, Vec b, Vec c, Vec d) __attribute__((always_inline)) {
    return apply<Number / kSides / kSides>(apply<Number / kSides % kSides - 1>(a, b),
                                           apply<Number % kSides - 1>(c, d));
  });
}

template <int... Number>
STAGEBENCH_INLINE Loop numbered(int64_t number) {
  if constexpr (sizeof...(Number) < kArithmeticCount * kSides * kSides) {
    return numbered<Number..., sizeof...(Number)>(number);
  } else {
    static constexpr Loop kLoops[] = {loop<Number>...};
    return kLoops[number];
  }
}

}  // namespace

Loop arithmetic_loop(const Step& step) {
  return numbered<>((step.function * kSides + step.left + 1) * kSides + step.right + 1);
}

}  // namespace stagebench::STAGEBENCH_ISA
