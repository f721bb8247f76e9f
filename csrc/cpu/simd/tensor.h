// An instruction's operands, as the operators see them.
#pragma once

#include "cpu/kernel_table.h"
#include "cpu/simd/vec.h"

namespace stagebench::STAGEBENCH_ISA {

struct Tensor {
  float* data;  // null when absent
  const int64_t* shape;
  const int64_t* stride;
  bool accumulate;  // add to what an earlier slice wrote

  explicit operator bool() const { return data != nullptr; }

  // The address at the given leading indices; null when absent.
  template <class... Index>
  STAGEBENCH_INLINE float* at(Index... index) const {
    int axis = 0;
    int64_t offset = 0;
    ((offset += index * stride[axis++]), ...);
    return data ? data + offset : nullptr;
  }
};

STAGEBENCH_INLINE Tensor tensor_of(const Operand& operand, const Frame& frame) {
  float* data = operand.rank < 0 ? nullptr : frame.arena + operand.offset + frame.slice * operand.advance;
  return {data, operand.shape, operand.stride, operand.sums_slices && frame.slice > 0};
}

template <int Count>
struct Tensors {
  Tensor each[Count];
};

// For structured bindings: `const auto [x, y] = tensors<2>(instruction, frame).each`.
template <int Count>
STAGEBENCH_INLINE Tensors<Count> tensors(const Instruction& instruction, const Frame& frame) {
  Tensors<Count> result;
  for (int i = 0; i < Count; ++i) result.each[i] = tensor_of(instruction.operands[i], frame);
  return result;
}

// This thread's share of [0, count), for an operator that divides itself.
struct Share {
  int64_t first, end;
};

STAGEBENCH_INLINE Share share_of(int64_t count, const Frame& frame) {
  if (frame.parts == 1) return {0, count};
  return {count * frame.part / frame.parts, count * (frame.part + 1) / frame.parts};
}

// An element of either type, from the arena's floats.
template <class T>
STAGEBENCH_INLINE T read(const float* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
STAGEBENCH_INLINE void write(float* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// An index below `count`. One out of range is a fault, and stands for 0.
STAGEBENCH_INLINE int64_t index_at(const float* place, int64_t count, const Frame& frame) {
  const int64_t index = read<int64_t>(place);
  if (__builtin_expect(index >= 0 && index < count, true)) return index;
  *frame.fault = Fault::kIndexOutOfRange;
  return 0;
}

// For an operator whose first input and last output hold elements of one type.
inline int64_t same_types(const Instruction& instruction) {
  return instruction.operands[0].integer == instruction.operands[instruction.operand_count - 1].integer
             ? 0
             : kInvalid;
}

inline int64_t no_scratch(const Instruction&) { return 0; }

STAGEBENCH_INLINE void fill(float* to, int64_t count, float value) {
  for_each_vector(count, [&](int64_t i, int lanes) { store(to + i, splat(value), lanes); });
}

STAGEBENCH_INLINE void copy(float* to, const float* from, int64_t count) {
  for_each_vector(count, [&](int64_t i, int lanes) { store(to + i, load(from + i), lanes); });
}

// x in its first `lanes` lanes, and `other` in the rest.
STAGEBENCH_INLINE Vec first_lanes(Vec x, int lanes, float other = 0.0f) {
  return lanes == kLanes ? x : (lane_numbers() < lanes ? x : splat(other));
}

}  // namespace stagebench::STAGEBENCH_ISA
