// What the executor and the kernels of one instruction set tell each other. Plain data only: see vec.h.
#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace stagebench {

struct SparsePattern;
struct ForeignCalls;

constexpr int kMaxRank = 6;

// Kernels may read, and discard, this many floats past the end of any operand or of their scratch.
constexpr int64_t kSlack = 16;

// A strided view into the arena. Offsets and strides count floats, of which an integer takes two.
// An absent optional operand has a rank of -1.
struct Operand {
  int64_t offset;
  int64_t advance;   // added to the offset for each slice of the batch
  bool sums_slices;  // an output that every slice after the first adds to
  bool integer;      // its elements are int64
  int rank;
  int64_t shape[kMaxRank];
  int64_t stride[kMaxRank];
  bool one_slice;  // every slice reuses its memory, so slices that run at once each need their own
};

struct Instruction {
  const Operand* operands;
  const int64_t* ints;
  const float* reals;
  int operand_count, int_count, real_count;
};

// What only the data can reveal. A kernel reports it and carries on within bounds.
enum class Fault { kNone, kIndexOutOfRange, kDivisionByZero, kNotFinite, kWrongPattern };

struct Frame {
  float* arena;
  float* scratch;
  int64_t slice;
  uint64_t random_key;
  const SparsePattern* patterns;
  int64_t pattern_count;
  Fault* fault;
  int part = 0, parts = 1;  // of the instruction, for an operator that divides itself among threads
  const ForeignCalls* foreign = nullptr;
};

constexpr int64_t kInvalid = -1;
constexpr char kDividesItself[] = "*";

struct Operator {
  const char* name;
  // "inputs->outputs", a letter per axis. Equal letters have equal lengths, a capital has stride 1 and
  // '?' marks an optional operand. "*" stands for any number of operands of one shape.
  // Operands hold floats, or with '#' integers, or with '~' either.
  const char* signature;
  // The axes along which the work splits. An output without that axis is the sum over the parts.
  const char* separable;
  int int_count, real_count;  // -1: any number
  // Checks what the signature cannot say. Returns the floats of scratch needed, or kInvalid.
  int64_t (*prepare)(const Instruction&);
  void (*run)(const Instruction&, const Frame&);
  // The axes along which threads may divide it without changing a bit: anywhere, or for a capital at
  // multiples of 16. Null stands for the separable ones, as capitals. An axis that an output lacks is never
  // divided.
  const char* divisible = nullptr;
};

enum class UpdateRule { kAdam, kSgd };

// One optimiser step on one parameter.
struct Update {
  UpdateRule rule;
  float* weights;
  const float* gradient;
  float* first;  // Adam's first moment, or SGD's momentum (null without)
  float* second;
  int64_t size;
  float gradient_scale;  // from clipping
  float penalty;         // weight decay added to the gradient
  float shrink;          // decoupled weight decay, as a factor
  float step_size;
  float beta1, beta2, one_minus_beta1, one_minus_beta2;
  float second_correction, epsilon;
};

struct KernelTable {
  const Operator* const* operators;      // ends with a null
  const char* const* elementwise_names;  // ends with a null
  const char* const* integer_names;      // ends with a null
  // Copies the rows of that number from [any, width] to [count, width].
  void (*gather_rows)(float* to, const float* from, int64_t width, const int64_t* rows, int64_t count);
  void (*update)(const Update&);
  double (*sum_of_squares)(const float* values, int64_t count);
  // Runs a register-only loop and returns its floating-point operations.
  double (*saturate_fma)(int64_t rounds);
  // Whether its products can take operands as pairs of bf16 on this machine.
  bool (*multiplies_pairs)();
};

#define STAGEBENCH_DECLARE_TABLE(isa) \
  namespace isa {                     \
  extern const KernelTable kTable;    \
  }
STAGEBENCH_EACH_ISA(STAGEBENCH_DECLARE_TABLE)
#undef STAGEBENCH_DECLARE_TABLE

const KernelTable& kernel_table(int isa);

}  // namespace stagebench
