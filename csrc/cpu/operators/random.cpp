// Counter-based random numbers: a draw depends on the step's key, the call (ints[0]) and its own position,
// never on the thread, the slicing of the batch or the vector width.
#include "cpu/simd/math.h"
#include "cpu/simd/tensor.h"
#include "cpu/split_mix.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

uint64_t stream_key(const Instruction& instruction, const Frame& frame, uint64_t stream = 0) {
  return split_mix(frame.random_key, 2 * static_cast<uint64_t>(instruction.ints[0]) + stream);
}

// Three multiply-xorshift rounds, with half of the key going in before and half after the first.
STAGEBENCH_INLINE BitVec random_bits(uint64_t key, int64_t position) {
  BitVec x = ((BitVec)lane_numbers() + static_cast<uint32_t>(position)) ^ static_cast<uint32_t>(key);
  x *= 0x9e3779b1u;
  x = (x ^ (x >> 16)) + static_cast<uint32_t>(key >> 32);
  x *= 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// In [0, 1), on the same grid of 2^24 values as torch.rand.
STAGEBENCH_INLINE Vec random_uniform(uint64_t key, int64_t position) {
  return __builtin_convertvector((IntVec)(random_bits(key, position) >> 8), Vec) * 0x1p-24f;
}

// Box-Muller.
STAGEBENCH_INLINE Vec random_normal(uint64_t radius_key, uint64_t angle_key, int64_t position) {
  const Vec radius = sqrt(-2.0f * log(1.0f - random_uniform(radius_key, position)));
  return radius * cos(6.283185307f * random_uniform(angle_key, position));
}

template <class Draw>
STAGEBENCH_INLINE void fill_with(const Instruction& instruction, const Frame& frame, Draw draw) {
  const Tensor out = tensor_of(instruction.operands[instruction.operand_count - 1], frame);
  const int64_t start = frame.slice * out.shape[0];
  const auto [first, end] = share_of((out.shape[0] + kLanes - 1) / kLanes, frame);
  for (int64_t i = first * kLanes; i < end * kLanes; i += kLanes) {
    store(out.data + i, draw(start + i), smaller<int64_t>(kLanes, out.shape[0] - i));
  }
}

void uniform(const Instruction& instruction, const Frame& frame) {
  const uint64_t key = stream_key(instruction, frame);
  fill_with(instruction, frame, [=](int64_t position) { return random_uniform(key, position); });
}

void normal(const Instruction& instruction, const Frame& frame) {
  const uint64_t radius_key = stream_key(instruction, frame), angle_key = stream_key(instruction, frame, 1);
  fill_with(instruction, frame,
            [=](int64_t position) { return random_normal(radius_key, angle_key, position); });
}

// Marsaglia and Tsang's rejection sampler. It gives the logarithm, since the draw itself often underflows at
// a small concentration. Each lane keeps the first proposal that it accepts, and a NaN accepts at once.
void log_of_gamma(const Instruction& instruction, const Frame& frame) {
  constexpr int kRounds = 32;  // each accepts more than 95%
  const uint64_t key = stream_key(instruction, frame), boost_key = stream_key(instruction, frame, 1);
  const Tensor concentrations = tensor_of(instruction.operands[0], frame);
  fill_with(instruction, frame, [=](int64_t position) {
    const Vec a = load(concentrations.at(position - frame.slice * concentrations.shape[0]));
    const Vec d = (a < 1.0f ? a + 1.0f : a) - 1.0f / 3, spread = 1.0f / (3.0f * sqrt(d));
    Vec growth{}, waiting = splat(1.0f);
    for (int n = 0; n < 3 * kRounds && max_lanes(waiting)[0] > 0.0f; n += 3) {
      const Vec z = random_normal(split_mix(key, n), split_mix(key, n + 1), position), y = spread * z;
      const Vec proposed = log1p(y), chance = 0.5f * z * z + d * (3.0f * (proposed - y) - y * y * (3.0f + y));
      const Vec toss = log(1.0f - random_uniform(split_mix(key, n + 2), position));
      growth = waiting > 0.0f ? proposed : growth;
      waiting = ((y <= -1.0f) | (toss > chance)) ? waiting : Vec{};
    }
    return log(d) + 3.0f * growth + (a < 1.0f ? log(1.0f - random_uniform(boost_key, position)) / a : Vec{});
  });
}

// 0 with probability reals[0], and otherwise the factor that keeps the mean at 1.
void dropout_mask(const Instruction& instruction, const Frame& frame) {
  const uint64_t key = stream_key(instruction, frame);
  const float drop = instruction.reals[0];
  const Vec kept = splat(1.0f / (1.0f - drop));
  fill_with(instruction, frame,
            [=](int64_t position) { return random_uniform(key, position) < drop ? Vec{} : kept; });
}

// Fisher-Yates, from the inside out.
void permutation(const Instruction& instruction, const Frame& frame) {
  const Tensor out = tensor_of(instruction.operands[0], frame);
  const uint64_t key = stream_key(instruction, frame);
  for (int64_t i = 0; i < out.shape[0]; ++i) {
    const int64_t other = (random_bits(key, i)[0] * static_cast<uint64_t>(i + 1)) >> 32;
    write(out.at(i), read<int64_t>(out.at(other)));
    write(out.at(other), i);
  }
}

}  // namespace

extern const Operator kUniform{"uniform", "->N", "n", 1, 0, no_scratch, uniform, kDividesItself};
extern const Operator kNormal{"normal", "->N", "n", 1, 0, no_scratch, normal, kDividesItself};
extern const Operator kLogOfGamma{"log_of_gamma", "N->N",       "n",           1, 0,
                                  no_scratch,     log_of_gamma, kDividesItself};
extern const Operator kDropoutMask{"dropout_mask", "->N",        "n",           1, 1,
                                   no_scratch,     dropout_mask, kDividesItself};
extern const Operator kPermutation{"permutation", "->N#", "", 1, 0, no_scratch, permutation};

}  // namespace stagebench::STAGEBENCH_ISA
