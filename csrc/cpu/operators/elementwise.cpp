// The elementwise functions, each as a loop over one block of a chain.
#include "cpu/simd/chain.h"
#include "cpu/simd/special.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

STAGEBENCH_INLINE Vec truth(IntVec condition) { return condition ? splat(1.0f) : Vec{}; }

constexpr int kMaxOrder = 34;  // the last whose factorial a float holds

Vec polygammas(Vec x, Vec order) {
  return each_lane([](float x, float n) { return n >= 0 && n <= kMaxOrder ? polygamma(n, x) : NAN; }, x,
                   order);
}

// To the nearest, and to the even one in a tie.
STAGEBENCH_INLINE Vec round_to_bfloat16(Vec x) {
  const IntVec bits = (IntVec)(x != x ? Vec{} : x);
  return x != x ? x : (Vec)((bits + 0x7fff + (bits >> 16 & 1)) & ~0xffff);
}

// The four of arithmetic.cpp come first.
#define EACH_FUNCTION(X)                                                 \
  X(add, a + b)                                                          \
  X(sub, a - b)                                                          \
  X(mul, a* b)                                                           \
  X(div, a / b)                                                          \
  X(copy, a)                                                             \
  X(neg, -a)                                                             \
  X(abs, abs(a))                                                         \
  X(sign, truth(a > 0.0f) - truth(a < 0.0f))                             \
  X(floor, floor(a))                                                     \
  X(round, round(a))                                                     \
  X(bfloat16, round_to_bfloat16(a))                                      \
  X(sqrt, sqrt(a))                                                       \
  X(exp, exp(a))                                                         \
  X(expm1, expm1(a))                                                     \
  X(log, log(a))                                                         \
  X(log1p, log1p(a))                                                     \
  X(sin, sin(a))                                                         \
  X(cos, cos(a))                                                         \
  X(tanh, tanh(a))                                                       \
  X(sigmoid, sigmoid(a))                                                 \
  X(log_sigmoid, at_most(Vec{}, a) - log1p_of_exp(-abs(a)))              \
  X(erf, erf(a))                                                         \
  X(relu, at_least(Vec{}, a))                                            \
  X(normal_cdf, normal_cdf(a))                                           \
  X(normal_density, normal_density(a))                                   \
  X(elu, a > 0.0f ? a : b * expm1(a))                                    \
  X(pow, each_lane(powf, a, b))                                          \
  X(minimum, b != b ? b : at_most(b, a))                                 \
  X(maximum, b != b ? b : at_least(b, a))                                \
  X(lt, truth(a < b))                                                    \
  X(le, truth(a <= b))                                                   \
  X(eq, truth(a == b))                                                   \
  X(ne, truth(a != b))                                                   \
  X(gate, b <= 0.0f ? Vec{} : a)                                         \
  X(where, a != 0.0f ? b : c)                                            \
  X(atan2, atan2(a, b))                                                  \
  X(asin, atan2(a, other_leg(a)))                                        \
  X(acos, atan2(other_leg(a), a))                                        \
  X(asinh, asinh(a))                                                     \
  X(acosh, acosh(a))                                                     \
  X(logaddexp, log_add_exp(a, b))                                        \
  X(logit, log(a / (1.0f - a)))                                          \
  X(copysign, with_sign_of(b, abs(a)))                                   \
  X(fmod, each_lane(fmodf, a, b))                                        \
  X(hypot, each_lane(hypotf, a, b))                                      \
  X(erfc, each_lane([](float x, float) { return erfcf(x); }, a))         \
  X(erfinv, each_lane([](float x, float) { return inverse_erf(x); }, a)) \
  X(lgamma, each_lane([](float x, float) { return log_gamma(x); }, a))   \
  X(polygamma, polygammas(a, b))                                         \
  X(bce, (b - 1.0f) * at_least(splat(-100.0f), log1p(-a)) - b * at_least(splat(-100.0f), log(a)))

#define DEFINE(name, formula)                                               \
  void name##_loop(const Step& step, const Stream* places, Extent extent) { \
    sweep(step, places, extent,                                             \
          [](Vec a, [[maybe_unused]] Vec b, [[maybe_unused]] Vec c, Vec)    \
              __attribute__((always_inline)) { return formula; });          \
  }
EACH_FUNCTION(DEFINE)

}  // namespace

#define ADDRESS(name, formula) name##_loop,
extern const Loop kFunctionLoops[] = {EACH_FUNCTION(ADDRESS)};
extern const int64_t kFunctionCount = sizeof kFunctionLoops / sizeof(Loop);

#define NAME(name, formula) #name,
extern const char* const kElementwiseNames[] = {EACH_FUNCTION(NAME) nullptr};

}  // namespace stagebench::STAGEBENCH_ISA
