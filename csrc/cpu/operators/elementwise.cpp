// A fused chain of elementwise functions, interpreted one block of the first-level cache at a time.
//
// Values are numbered: the input operands, then the reals, then the results of the steps.
// ints: the number of inputs, then per step its function, three arguments and the operand that receives it
// (or -1).
#include "cpu/simd/special.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

constexpr int kMaxValues = 48;
constexpr int64_t kBlock = 512;
constexpr int64_t kRegister = kBlock + kSlack;

struct Step {
  int64_t function, a, b, c, output;
};
constexpr int kStepInts = sizeof(Step) / sizeof(int64_t);

STAGEBENCH_INLINE Vec truth(IntVec condition) { return condition ? splat(1.0f) : Vec{}; }

constexpr int kMaxOrder = 34;  // the last whose factorial a float holds

Vec polygammas(Vec x, Vec order) {
  return each_lane([](float x, float n) { return n >= 0 && n <= kMaxOrder ? polygamma(n, x) : NAN; }, x,
                   order);
}

STAGEBENCH_INLINE Vec silu_slope(Vec x) {
  const Vec s = sigmoid(x);
  return s * (1.0f + x * (1.0f - s));
}

// To the nearest, and to the even one in a tie.
STAGEBENCH_INLINE Vec round_to_bfloat16(Vec x) {
  const IntVec bits = (IntVec)(x != x ? Vec{} : x);
  return x != x ? x : (Vec)((bits + 0x7fff + (bits >> 16 & 1)) & ~0xffff);
}

#define EACH_FUNCTION(X)                                                 \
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
  X(log_sigmoid, at_most(Vec{}, a) - log1p(exp(-abs(a))))                \
  X(erf, erf(a))                                                         \
  X(relu, at_least(Vec{}, a))                                            \
  X(gelu, gelu(a))                                                       \
  X(gelu_slope, gelu_slope(a))                                           \
  X(silu, a* sigmoid(a))                                                 \
  X(silu_slope, silu_slope(a))                                           \
  X(add, a + b)                                                          \
  X(elu, a > 0.0f ? a : b * expm1(a))                                    \
  X(sub, a - b)                                                          \
  X(mul, a* b)                                                           \
  X(div, a / b)                                                          \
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

#define ENUMERATE(name, formula) k_##name,
enum Function { EACH_FUNCTION(ENUMERATE) kFunctionCount };

// A block of values; a mask of zero makes one vector stand for all of them.
struct Source {
  const float* data;
  int64_t mask;
};

void apply(int64_t function, Source first, Source second, Source third, float* to, int64_t count) {
#define CASE(name, formula)                                                                  \
  case k_##name:                                                                             \
    return for_each_vector(count, [&](int64_t i, int lanes) __attribute__((always_inline)) { \
      [[maybe_unused]] const Vec a = load(first.data + (i & first.mask));                    \
      [[maybe_unused]] const Vec b = load(second.data + (i & second.mask));                  \
      [[maybe_unused]] const Vec c = load(third.data + (i & third.mask));                    \
      store(to + i, formula, lanes);                                                         \
    });
  switch (function) { EACH_FUNCTION(CASE) }
}

// Whole rows of the last axis, or a part of one row.
struct Block {
  int64_t row, rows, column, columns;
};

// Calls visit(position in the block, address) for each row of the block.
template <class Visit>
STAGEBENCH_INLINE void for_each_row(const Operand& operand, float* data, const Block& block, Visit visit) {
  const int last = operand.rank - 1;
  int64_t index[kMaxRank];
  int64_t offset = block.column * operand.stride[last];
  int64_t rest = block.row;
  for (int axis = last - 1; axis >= 0; --axis) {
    index[axis] = axis ? rest % operand.shape[axis] : rest;
    if (axis) rest /= operand.shape[axis];
    offset += index[axis] * operand.stride[axis];
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    visit(row * block.columns, data + offset);
    for (int axis = last - 1; axis >= 0; --axis) {
      offset += operand.stride[axis];
      if (++index[axis] < operand.shape[axis]) break;
      offset -= index[axis] * operand.stride[axis];
      index[axis] = 0;
    }
  }
}

enum class Layout { kDense, kScalar, kStrided };

Layout layout_of(const Operand& operand) {
  bool dense = true, scalar = true;
  int64_t expected = 1;
  for (int axis = operand.rank - 1; axis >= 0; expected *= operand.shape[axis--]) {
    if (operand.shape[axis] == 1) continue;
    dense &= operand.stride[axis] == expected;
    scalar &= operand.stride[axis] == 0;
  }
  return dense ? Layout::kDense : scalar ? Layout::kScalar : Layout::kStrided;
}

// The block's address if its elements are adjacent in the operand, or else null.
float* in_place(const Operand& operand, Layout layout, float* data, const Block& block) {
  const int last = operand.rank - 1;
  if (layout == Layout::kDense) return data + block.row * operand.shape[last] + block.column;
  float* address = nullptr;
  if (block.rows == 1 && operand.stride[last] == 1) {
    for_each_row(operand, data, block, [&](int64_t, float* row) { address = row; });
  }
  return address;
}

void gather(const Operand& operand, float* data, const Block& block, float* to) {
  const int64_t stride = operand.stride[operand.rank - 1];
  for_each_row(operand, data, block, [&](int64_t at, const float* row) {
    if (stride == 1) {
      for (int64_t i = 0; i < block.columns; i += kLanes) store(to + at + i, load(row + i));
    } else if (stride == 0) {
      for (int64_t i = 0; i < block.columns; i += kLanes) store(to + at + i, splat(*row));
    } else {
      for (int64_t i = 0; i < block.columns; ++i) to[at + i] = row[i * stride];
    }
  });
}

void scatter(const Operand& operand, float* data, const Block& block, const float* from) {
  const int64_t stride = operand.stride[operand.rank - 1];
  for_each_row(operand, data, block, [&](int64_t at, float* row) {
    if (stride == 1) return copy(row, from + at, block.columns);
    for (int64_t i = 0; i < block.columns; ++i) row[i * stride] = from[at + i];
  });
}

void run(const Instruction& instruction, const Frame& frame) {
  const Operand* operands = instruction.operands;
  const int inputs = instruction.ints[0];
  const Step* steps = reinterpret_cast<const Step*>(instruction.ints + 1);
  const int step_count = instruction.int_count / kStepInts;
  const int first_result = inputs + instruction.real_count;
  const auto register_of = [&](int value) { return frame.scratch + value * kRegister; };

  Source values[kMaxValues];
  const auto set_scalar = [&](int value, float scalar) {
    store(register_of(value), splat(scalar));
    values[value] = {register_of(value), 0};
  };
  float* data[kMaxValues];
  Layout layouts[kMaxValues];
  for (int i = 0; i < instruction.operand_count; ++i) {
    data[i] = tensor_of(operands[i], frame).data;
    layouts[i] = layout_of(operands[i]);
    if (i < inputs && layouts[i] == Layout::kScalar) set_scalar(i, *data[i]);
  }
  for (int i = 0; i < instruction.real_count; ++i) set_scalar(inputs + i, instruction.reals[i]);

  const int64_t columns = operands[0].shape[operands[0].rank - 1];
  int64_t rows = 1;
  for (int axis = 0; axis + 1 < operands[0].rank; ++axis) rows *= operands[0].shape[axis];
  const int64_t rows_per_block = rows == 1 ? 1 : larger<int64_t>(1, kBlock / columns);
  const int64_t across = (columns + kBlock - 1) / kBlock;
  const auto [first, end] = share_of((rows + rows_per_block - 1) / rows_per_block * across, frame);

  int64_t row = first / across * rows_per_block, column = first % across * kBlock;
  for (int64_t left = end - first; left > 0; row += rows_per_block, column = 0) {
    for (; column < columns && left > 0; column += kBlock, --left) {
      const Block block{row, smaller(rows_per_block, rows - row), column, smaller(kBlock, columns - column)};
      const int64_t count = block.rows * block.columns;
      for (int i = 0; i < inputs; ++i) {
        if (layouts[i] == Layout::kScalar) continue;
        const float* address = in_place(operands[i], layouts[i], data[i], block);
        if (!address) gather(operands[i], data[i], block, register_of(i));
        values[i] = {address ? address : register_of(i), -1};
      }
      for (int i = 0; i < step_count; ++i) {
        const auto [function, a, b, c, output] = steps[i];
        float* address =
            output < 0 ? nullptr : in_place(operands[output], layouts[output], data[output], block);
        float* result = address ? address : register_of(first_result + i);
        apply(function, values[a], values[b], values[c], result, count);
        if (output >= 0 && !address) scatter(operands[output], data[output], block, result);
        values[first_result + i] = {result, -1};
      }
    }
  }
}

int64_t prepare(const Instruction& instruction) {
  if (instruction.int_count % kStepInts != 1 || instruction.operand_count > kMaxValues) return kInvalid;
  const int64_t inputs = instruction.ints[0];
  if (inputs < 0 || inputs >= instruction.operand_count) return kInvalid;
  const Step* steps = reinterpret_cast<const Step*>(instruction.ints + 1);
  int64_t values = inputs + instruction.real_count;
  for (int i = 0; i < instruction.int_count / kStepInts; ++i, ++values) {
    const auto [function, a, b, c, output] = steps[i];
    if (function < 0 || function >= kFunctionCount) return kInvalid;
    if (smaller(a, smaller(b, c)) < 0 || larger(a, larger(b, c)) >= values) return kInvalid;
    if (output != -1 && (output < inputs || output >= instruction.operand_count)) return kInvalid;
  }
  return values <= kMaxValues ? values * kRegister : kInvalid;
}

}  // namespace

#define NAME(name, formula) #name,
extern const char* const kElementwiseNames[] = {EACH_FUNCTION(NAME) nullptr};

extern const Operator kElementwise{"elementwise", "*", "", -1, -1, prepare, run, kDividesItself};

}  // namespace stagebench::STAGEBENCH_ISA
