// Rounds the elements of two operands to bf16, to the nearest and to the even one in a tie, and pairs them.
#include "cpu/simd/pairs.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

#if defined(__AVX512BW__)
// The neighbours in a and b, laid end to end.
STAGEBENCH_INLINE Vec pair_neighbours(Vec a, Vec b) {
  Vec pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(a), "v"(b));
  return pairs;
}

STAGEBENCH_INLINE Vec pair_lanes(Vec a, Vec b) {
  const IntVec halves = lane_numbers() | (lane_numbers() + kLanes) << 16;
  return (Vec)_mm512_permutexvar_epi16((__m512i)halves, (__m512i)pair_neighbours(a, b));
}

void run(const Instruction& instruction, const Frame& frame) {
  const auto [firsts, seconds, pairs] = tensors<3>(instruction, frame).each;
  const int64_t width = pairs.shape[2], rows = pairs.shape[1], step = firsts.stride[2];
  const int64_t from_stride = firsts.stride[1], to_stride = pairs.stride[1],
                apart = seconds.data - firsts.data;
  const auto each_vector = [&](auto paired) __attribute__((always_inline)) {
    for (int64_t outer = 0; outer < pairs.shape[0]; ++outer) {
      const float* from = firsts.at(outer);
      float* to = pairs.at(outer);
      for (int64_t row = 0; row < rows; ++row, from += from_stride, to += to_stride) {
        for_each_vector(width, [&](int64_t i, int lanes) __attribute__((always_inline)) {
          store(to + i, paired(from, i, lanes), lanes);
        });
      }
    }
  };
  if (step == 1) {
    each_vector([=](const float* a, int64_t i, int) { return pair_lanes(load(a + i), load(a + apart + i)); });
  } else if (step == 2 && apart == 1) {
    each_vector([](const float* a, int64_t i, int lanes) {
      return pair_neighbours(load(a + 2 * i), 2 * lanes > kLanes ? load(a + 2 * i + kLanes) : Vec{});
    });
  } else {
    each_vector([=](const float* a, int64_t i, int lanes) {
      Vec first{}, second{};
      for (int j = 0; j < lanes; ++j) first[j] = a[(i + j) * step], second[j] = a[(i + j) * step + apart];
      return pair_lanes(first, second);
    });
  }
}
#else
constexpr auto run = nullptr;  // `prepare` refuses the plan
#endif

int64_t prepare(const Instruction& instruction) {
  const Operand &firsts = instruction.operands[0], &seconds = instruction.operands[1];
  for (int axis = 0; axis < firsts.rank; ++axis) {
    if (firsts.stride[axis] != seconds.stride[axis]) return kInvalid;
  }
  return multiplies_pairs() ? 0 : kInvalid;
}

}  // namespace

extern const Operator kPair{"pair", "orc,orc->orC", "orc", 0, 0, prepare, run, "orC"};

}  // namespace stagebench::STAGEBENCH_ISA
