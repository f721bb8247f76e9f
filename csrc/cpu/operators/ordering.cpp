// Positions that follow from comparing elements. As in PyTorch, a NaN is larger than any number.
#include "cpu/ranking.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

// An integer that sorts as the float does.
STAGEBENCH_INLINE int64_t key_of(const float* place) {
  const int64_t magnitude = read<uint32_t>(place) & 0x7fffffff;
  return *place > 0 ? magnitude : *place < 0 ? -magnitude : *place == 0 ? 0 : int64_t{1} << 32;
}

// The positions of each row's first k elements in order. ints: whether it descends; the Ranking.
void argsort(const Instruction& instruction, const Frame& frame) {
  const auto [x, positions] = tensors<2>(instruction, frame).each;
  const bool integer = instruction.operands[0].integer, descending = instruction.ints[0];
  Ranked* entries = reinterpret_cast<Ranked*>(frame.scratch);
  for (int64_t row = 0; row < x.shape[0]; ++row) {
    for (int64_t i = 0; i < x.shape[1]; ++i) {
      const int64_t key = integer ? read<int64_t>(x.at(row, i)) : key_of(x.at(row, i));
      entries[i] = {descending ? ~key : key, i};
    }
    rank_keys(entries, x.shape[1], positions.shape[1], static_cast<Ranking>(instruction.ints[1]));
    for (int64_t i = 0; i < positions.shape[1]; ++i) write(positions.at(row, i), entries[i].position);
  }
}

int64_t prepare_argsort(const Instruction& instruction) {
  const int64_t count = instruction.operands[0].shape[1], ranking = instruction.ints[1];
  const bool known = ranking >= 0 && ranking <= static_cast<int64_t>(Ranking::kTopUnsorted);
  return known && instruction.operands[1].shape[1] <= count ? count * int64_t{sizeof(Ranked) / sizeof(float)}
                                                            : kInvalid;
}

// Where each value belongs in its row of bounds. ints: whether that is to the right of equal ones.
template <class T>
void search_of(const Instruction& instruction, const Frame& frame) {
  const auto [bounds, values, positions] = tensors<3>(instruction, frame).each;
  const bool right = instruction.ints[0];
  for (int64_t row = 0; row < values.shape[0]; ++row) {
    for (int64_t j = 0; j < values.shape[1]; ++j) {
      const T value = read<T>(values.at(row, j));
      int64_t low = 0, high = bounds.shape[1];
      while (low < high) {
        const int64_t middle = low + (high - low) / 2;
        const T bound = read<T>(bounds.at(row, middle));
        const bool before = right ? bound > value : bound >= value;
        low = before ? low : middle + 1;
        high = before ? middle : high;
      }
      write(positions.at(row, j), low);
    }
  }
}

void search(const Instruction& instruction, const Frame& frame) {
  (instruction.operands[0].integer ? search_of<int64_t> : search_of<float>)(instruction, frame);
}

int64_t prepare_search(const Instruction& instruction) {
  return instruction.operands[0].integer == instruction.operands[1].integer ? 0 : kInvalid;
}

// The position of the largest element so far. The last of equal ones wins.
template <class T>
void running_argmax_of(const Instruction& instruction, const Frame& frame) {
  const auto [x, positions] = tensors<2>(instruction, frame).each;
  for (int64_t row = 0; row < x.shape[0]; ++row) {
    int64_t best = 0;
    T largest = read<T>(x.at(row, 0));
    for (int64_t i = 0; i < x.shape[1]; ++i) {
      const T each = read<T>(x.at(row, i));
      if (each >= largest || each != each) largest = each, best = i;
      write(positions.at(row, i), best);
    }
  }
}

void running_argmax(const Instruction& instruction, const Frame& frame) {
  (instruction.operands[0].integer ? running_argmax_of<int64_t> : running_argmax_of<float>)(instruction,
                                                                                            frame);
}

}  // namespace

extern const Operator kArgsort{"argsort", "or~->ok#", "o", 2, 0, prepare_argsort, argsort};
extern const Operator kSearch{"search", "on~,oj~->oj#", "oj", 1, 0, prepare_search, search};
extern const Operator kRunningArgmax{"running_argmax", "or~->or#", "o", 0, 0, no_scratch, running_argmax};

}  // namespace stagebench::STAGEBENCH_ISA
