// One elementwise function in 64-bit integers. Operands that are floats are converted on the way in and out.
//
// ints: the function; the bits of the result's type, and whether it has a sign; then for each of three
// arguments its operand, or -1 and the number that stands in its place. The last operand is the result.
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

constexpr int64_t kBlock = 256;

struct Settings {
  int64_t function, bits, has_sign;
  struct {
    int64_t operand, number;
  } arguments[3];
};

// The one quotient that overflows wraps around, as all other arithmetic does.
int64_t quotient(int64_t a, int64_t b, Fault* fault) {
  if (b == 0) *fault = Fault::kDivisionByZero;
  return b == 0 ? 0 : b == -1 ? 0 - static_cast<uint64_t>(a) : a / b;
}

int64_t floor_quotient(int64_t a, int64_t b, Fault* fault) {
  const int64_t q = quotient(a, b, fault);
  return q - (b != 0 && b != -1 && a % b != 0 && (a < 0) != (b < 0));
}

int64_t power(uint64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != ~uint64_t{0}) return 0;
  uint64_t result = 1;
  for (uint64_t left = exponent; left; left >>= 1, base *= base) result *= left & 1 ? base : 1;
  return result;
}

// x and y are a and b without a sign, for which overflow is defined.
#define EACH_FUNCTION(X)                       \
  X(copy, a)                                   \
  X(neg, 0 - x)                                \
  X(abs, a < 0 ? 0 - x : x)                    \
  X(sign, (a > 0) - (a < 0))                   \
  X(floor, a)                                  \
  X(round, a)                                  \
  X(relu, a < 0 ? 0 : a)                       \
  X(add, x + y)                                \
  X(sub, x - y)                                \
  X(mul, x* y)                                 \
  X(pow, power(x, b))                          \
  X(floor_divide, floor_quotient(a, b, fault)) \
  X(trunc_divide, quotient(a, b, fault))       \
  X(minimum, smaller(a, b))                    \
  X(maximum, larger(a, b))                     \
  X(lt, a < b)                                 \
  X(le, a <= b)                                \
  X(eq, a == b)                                \
  X(ne, a != b)                                \
  X(bitwise_and, a& b)                         \
  X(bitwise_or, a | b)                         \
  X(bitwise_xor, a ^ b)                        \
  X(where, a ? b : c)

#define ENUMERATE(name, formula) k_##name,
enum Function { EACH_FUNCTION(ENUMERATE) kFunctionCount };

// Leaves the result in place of the first argument.
void apply(int64_t function, int64_t (&values)[3][kBlock], int64_t count, Fault* fault) {
#define CASE(name, formula)                                                                \
  case k_##name:                                                                           \
    for (int64_t i = 0; i < count; ++i) {                                                  \
      [[maybe_unused]] const int64_t a = values[0][i], b = values[1][i], c = values[2][i]; \
      [[maybe_unused]] const uint64_t x = a, y = b;                                        \
      values[0][i] = formula;                                                              \
    }                                                                                      \
    return;
  switch (function) { EACH_FUNCTION(CASE) }
}

float* row_of(const Operand& operand, const Frame& frame, int64_t row) {
  float* data = tensor_of(operand, frame).data;
  for (int axis = operand.rank - 2; axis >= 0; row /= operand.shape[axis--]) {
    data += row % operand.shape[axis] * operand.stride[axis];
  }
  return data;
}

// What a float outside the range becomes differs by machine, and is left to the plan.
STAGEBENCH_INLINE int64_t truncated(float x) {
  return x >= -0x1p63f && x < 0x1p63f ? static_cast<int64_t>(x) : 0;
}

void run(const Instruction& instruction, const Frame& frame) {
  const Settings& settings = *reinterpret_cast<const Settings*>(instruction.ints);
  const Operand& result = instruction.operands[instruction.operand_count - 1];
  const int last = result.rank - 1, unused_bits = 64 - settings.bits;
  int64_t rows = 1, values[3][kBlock];
  for (int axis = 0; axis < last; ++axis) rows *= result.shape[axis];
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < result.shape[last]; column += kBlock) {
      const int64_t count = smaller(kBlock, result.shape[last] - column);
      for (int place = 0; place < 3; ++place) {
        const auto [number, constant] = settings.arguments[place];
        if (number < 0) {
          for (int64_t i = 0; i < count; ++i) values[place][i] = constant;
          continue;
        }
        const Operand& operand = instruction.operands[number];
        const int64_t stride = operand.stride[last];
        const float* from = row_of(operand, frame, row) + column * stride;
        for (int64_t i = 0; i < count; ++i) {
          values[place][i] = operand.integer ? read<int64_t>(from + i * stride) : truncated(from[i * stride]);
        }
      }
      apply(settings.function, values, count, frame.fault);
      const int64_t stride = result.stride[last];
      float* to = row_of(result, frame, row) + column * stride;
      for (int64_t i = 0; i < count; ++i) {
        const uint64_t top = static_cast<uint64_t>(values[0][i]) << unused_bits;
        const int64_t wrapped =
            settings.has_sign ? static_cast<int64_t>(top) >> unused_bits : top >> unused_bits;
        result.integer ? write(to + i * stride, wrapped) : write<float>(to + i * stride, wrapped);
      }
    }
  }
}

int64_t prepare(const Instruction& instruction) {
  const Settings& settings = *reinterpret_cast<const Settings*>(instruction.ints);
  for (const auto& argument : settings.arguments) {
    if (argument.operand >= instruction.operand_count) return kInvalid;
  }
  const bool known = settings.function >= 0 && settings.function < kFunctionCount;
  return known && settings.bits >= 1 && settings.bits <= 64 ? 0 : kInvalid;
}

}  // namespace

#define NAME(name, formula) #name,
extern const char* const kIntegerNames[] = {EACH_FUNCTION(NAME) nullptr};

extern const Operator kInteger{"integer", "*~", "", sizeof(Settings) / sizeof(int64_t), 0, prepare, run};

}  // namespace stagebench::STAGEBENCH_ISA
