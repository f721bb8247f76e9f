// h[t] = b[t] + a[t] h[t - 1] along the middle axis of [outer, steps, inner], from h[0] = b[0].
// With ints[0], its transpose: h[t] = b[t] + a[t + 1] h[t + 1], from the end.
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

// Floats are carried in double precision, as in PyTorch's running products.
template <class T, class State>
void recurrence_of(const Instruction& instruction, const Frame& frame) {
  const auto [a, b, h] = tensors<3>(instruction, frame).each;
  const bool reverse = instruction.ints[0];
  constexpr int64_t kColumns = 64;
  State states[kColumns];
  for (int64_t outer = 0; outer < h.shape[0]; ++outer) {
    for (int64_t column = 0; column < h.shape[2]; column += kColumns) {
      for (int64_t step = 0; step < h.shape[1]; ++step) {
        const int64_t t = reverse ? h.shape[1] - 1 - step : step;
        for (int64_t i = 0; i < smaller(kColumns, h.shape[2] - column); ++i) {
          const State term = read<T>(b.at(outer, t, column + i));
          states[i] = step ? term + read<T>(a.at(outer, t + reverse, column + i)) * states[i] : term;
          write<T>(h.at(outer, t, column + i), states[i]);
        }
      }
    }
  }
}

void recurrence(const Instruction& instruction, const Frame& frame) {
  const bool integer = instruction.operands[0].integer;
  (integer ? recurrence_of<uint64_t, uint64_t> : recurrence_of<float, double>)(instruction, frame);
}

int64_t prepare(const Instruction& instruction) {
  return instruction.operands[0].integer == instruction.operands[1].integer ? same_types(instruction)
                                                                            : kInvalid;
}

}  // namespace

extern const Operator kRecurrence{"recurrence", "oti~,oti~->oti~", "o", 1, 0, prepare, recurrence};

}  // namespace stagebench::STAGEBENCH_ISA
