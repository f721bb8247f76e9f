// picked[o, j] = table[o, index[o, j]], which serves embeddings, class labels and permutations alike.
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {

// The data set lies outside the arena, so nothing is over-read.
void gather_rows(float* to, const float* from, int64_t width, const int64_t* rows, int64_t count) {
  for (int64_t row = 0; row < count; ++row, to += width) {
    const float* source = from + rows[row] * width;
    for_each_vector(width, [&](int64_t i, int lanes) { store(to + i, load(source + i, lanes), lanes); });
  }
}

namespace {

STAGEBENCH_INLINE int64_t checked(const float* place, int64_t limit, const Frame& frame) {
  const int64_t index = read<int64_t>(place);
  if (index >= 0 && index < limit) return index;
  *frame.fault = Fault::kIndexOutOfRange;
  return 0;
}

void forward(const Instruction& instruction, const Frame& frame) {
  const auto [table, index, picked] = tensors<3>(instruction, frame).each;
  const int64_t width = table.shape[2] * (1 + instruction.operands[0].integer);
  for (int64_t o = 0; o < index.shape[0]; ++o) {
    for (int64_t j = 0; j < index.shape[1]; ++j) {
      const float* row = table.at(o, checked(index.at(o, j), table.shape[1], frame));
      if (width == 1) {
        *picked.at(o, j) = *row;
      } else {
        copy(picked.at(o, j), row, width);
      }
    }
  }
}

void backward(const Instruction& instruction, const Frame& frame) {
  const auto [dpicked, index, dtable] = tensors<3>(instruction, frame).each;
  const int64_t entries = dtable.shape[1], width = dtable.shape[2];
  for (int64_t o = 0; o < index.shape[0]; ++o) {
    if (!dtable.accumulate) fill(dtable.at(o), entries * width, 0.0f);
    for (int64_t j = 0; j < index.shape[1]; ++j) {
      float* row = dtable.at(o, checked(index.at(o, j), entries, frame));
      if (width == 1) {
        *row += *dpicked.at(o, j);
      } else {
        add_to(row, dpicked.at(o, j), width);
      }
    }
  }
}

int64_t prepare_backward(const Instruction& instruction) {
  const Operand& dtable = instruction.operands[2];
  return dtable.shape[1] == 1 || dtable.stride[1] == dtable.shape[2] ? 0 : kInvalid;
}

}  // namespace

extern const Operator kLookup{"lookup", "onC~,oj#->ojC~", "oj", 0, 0, same_types, forward};
extern const Operator kLookupBackward{"lookup_backward", "ojC,oj#->onC", "oj", 0, 0,
                                      prepare_backward,  backward};

}  // namespace stagebench::STAGEBENCH_ISA
