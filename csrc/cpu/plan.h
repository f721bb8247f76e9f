// A training step as a static list of instructions over one arena of floats.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cpu/kernel_table.h"

namespace stagebench {

struct InstructionSpec {
  std::string name;
  std::vector<Operand> operands;
  std::vector<int64_t> ints;
  std::vector<float> reals;
};

// Its instructions run in order, once for each slice of the batch.
struct StageSpec {
  int64_t slices;
  std::vector<InstructionSpec> instructions;
};

struct Region {
  int64_t offset, size;
};

// A parameter, buffer or constant, which is copied into the arena before the first step.
struct Resident {
  Region home;
  std::optional<int64_t> gradient;  // where a step leaves it
  std::optional<int64_t> next;      // where a step leaves a buffer's new value
};

struct PlanSpec {
  int64_t arena_size;
  int64_t batch_size;
  std::vector<StageSpec> stages;
  std::vector<Region> columns;  // where the batch goes
  std::vector<Resident> residents;
  int64_t progress, loss;  // offsets of two scalars
};

class Plan {
 public:
  // Throws std::invalid_argument unless every access of every instruction stays inside the arena.
  Plan(PlanSpec spec, int isa);
  Plan(const Plan&) = delete;

  const PlanSpec& spec() const { return spec_; }
  const KernelTable& kernels() const { return kernels_; }
  int64_t instruction_count() const { return calls_.size(); }

  // The floats that `run` needs: the arena, then the operators' scratch.
  int64_t workspace_size() const { return scratch_offset_ + scratch_size_ + kSlack; }
  int64_t scratch_offset() const { return scratch_offset_; }

  // Forward and backward. `after` is called with each instruction's number.
  template <class After>
  void run(Frame frame, After after) const {
    size_t first = 0;
    for (const StageSpec& stage : spec_.stages) {
      const size_t end = first + stage.instructions.size();
      for (frame.slice = 0; frame.slice < stage.slices; ++frame.slice) {
        for (size_t i = first; i < end; ++i) {
          calls_[i].run(calls_[i].instruction, frame);
          after(i);
        }
      }
      first = end;
    }
  }

 private:
  struct Call {
    void (*run)(const Instruction&, const Frame&);
    Instruction instruction;
  };

  PlanSpec spec_;
  const KernelTable& kernels_;
  std::vector<Call> calls_;
  int64_t scratch_offset_ = 0, scratch_size_ = 0;
};

}  // namespace stagebench
