// Arithmetic on one number in double precision, as Python does it on what `item()` gives. ints[0] is the
// function. A double is the bits of an integer, or of two adjacent floats. Where Python might raise an error,
// this is a fault.
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

using Function = double (*)(double, double);

#define OF(expression) [](double a, [[maybe_unused]] double b) -> double { return expression; }
#define LIBM(name) OF(__builtin_##name(a))
// In the order of ops/python_floats.py. From kFirstPartial on, only a finite result is sure to be Python's.
constexpr Function kFunctions[] = {OF(a),
                                   OF(-a),
                                   LIBM(fabs),
                                   OF(a + b),
                                   OF(a - b),
                                   OF(a * b),
                                   OF(a < b),
                                   OF(a <= b),
                                   OF(a == b),
                                   OF(a != b),
                                   OF(b > a ? b : a),
                                   OF(b < a ? b : a),
                                   LIBM(tanh),
                                   LIBM(atan),
                                   LIBM(erf),
                                   OF(a / b),
                                   OF(__builtin_pow(a, b)),
                                   OF(__builtin_hypot(a, b)),
                                   LIBM(sqrt),
                                   LIBM(exp),
                                   LIBM(expm1),
                                   LIBM(log),
                                   LIBM(log1p),
                                   LIBM(log2),
                                   LIBM(log10),
                                   LIBM(sin),
                                   LIBM(cos),
                                   LIBM(tan),
                                   OF(a == b ? 0 : __builtin_nan(""))};
constexpr int64_t kFirstPartial = 15, kCount = sizeof kFunctions / sizeof *kFunctions;

double number_in(const Tensor& x, const Operand& operand) {
  if (!x) return 0;
  return operand.integer || x.shape[0] == 2 ? read<double>(x.data) : *x.data;
}

void python_float(const Instruction& instruction, const Frame& frame) {
  const auto [a, b, result] = tensors<3>(instruction, frame).each;
  const Operand* operands = instruction.operands;
  const double value = kFunctions[instruction.ints[0]](number_in(a, operands[0]), number_in(b, operands[1]));
  if (instruction.ints[0] >= kFirstPartial && !__builtin_isfinite(value)) *frame.fault = Fault::kNotFinite;
  operands[2].integer ? write<double>(result.data, value) : write<float>(result.data, value);
}

int64_t prepare(const Instruction& instruction) {
  return instruction.ints[0] >= 0 && instruction.ints[0] < kCount ? 0 : kInvalid;
}

}  // namespace

extern const Operator kPythonFloat{"python_float", "A~,B~?->c~", "", 1, 0, prepare, python_float};

}  // namespace stagebench::STAGEBENCH_ISA
