// How a Gamma or Beta draw x moves with its concentration a while its quantile stays: -(dF/da) / (dF/dx).
// F is a power series, differentiated term by term. Its terms cancel in the upper tail, hence the doubles.
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

constexpr double kNearlyNormal = 1e4;  // from this concentration on, the logarithm of a draw is
constexpr double kNegligible = 1e-15;
constexpr int kMostTerms = 4096;

double digamma(double x) {
  double below = 0;
  for (int n = 0; n < 10 && x < 10; ++n) below += 1 / x++;
  const double s = 1 / (x * x);
  const double tail = s * (1. / 12 - s * (1. / 120 - s * (1. / 252 - s * (1. / 240 - s * (1. / 132)))));
  return __builtin_log(x) - 0.5 / x - tail - below;
}

// The sum of t[n] w[n], where t[0] = 1 / a, t[n + 1] = t[n] rise(n) / (a + n + 1), w[n + 1] = w[n] + step(n).
template <class Rise, class Step>
double series(double a, double weight, Rise rise, Step step) {
  double term = 1 / a, terms = 0, sum = 0;
  for (int n = 0; n < kMostTerms; ++n) {
    sum += term * weight;
    terms += term;
    if (!(term > kNegligible * terms)) break;
    term *= rise(n) / (a + n + 1);
    weight += step(n);
  }
  return sum;
}

double gamma_slope(double x, double a) {
  if (a > kNearlyNormal) return x / a * (1 - __builtin_log(x / a) / 2);
  return -x * series(
                  a, __builtin_log(x) - digamma(a + 1), [=](int) { return x; },
                  [=](int n) { return -1 / (a + n + 1); });
}

// Divided by 1 - x, as the gradient of a Dirichlet draw needs it.
double beta_slope(double x, double a, double b) {
  if (a > kNearlyNormal && b > kNearlyNormal) {
    return x / a * (1 - __builtin_log(x * b / ((1 - x) * a)) * b / (2 * (a + b)));
  }
  const double shared = __builtin_log(x) + digamma(a + b);
  if (x <= 0.5) {
    return -x * series(
                    a, shared - digamma(a + 1), [=](int n) { return (a + b + n) * x; },
                    [=](int n) { return 1 / (a + b + n) - 1 / (a + n + 1); });
  }
  return x * series(
                 b, shared - digamma(a), [=](int n) { return (a + b + n) * (1 - x); },
                 [=](int n) { return 1 / (a + b + n); });
}

void gamma_slopes(const Instruction& instruction, const Frame& frame) {
  const auto [x, a, slope] = tensors<3>(instruction, frame).each;
  for (int64_t i = 0; i < x.shape[0]; ++i) *slope.at(i) = gamma_slope(*x.at(i), *a.at(i));
}

void beta_slopes(const Instruction& instruction, const Frame& frame) {
  const auto [x, a, b, slope] = tensors<4>(instruction, frame).each;
  for (int64_t i = 0; i < x.shape[0]; ++i) *slope.at(i) = beta_slope(*x.at(i), *a.at(i), *b.at(i));
}

}  // namespace

extern const Operator kGammaSlope{"gamma_slope", "n,n->n", "n", 0, 0, no_scratch, gamma_slopes};
extern const Operator kBetaSlope{"beta_slope", "n,n,n->n", "n", 0, 0, no_scratch, beta_slopes};

}  // namespace stagebench::STAGEBENCH_ISA
