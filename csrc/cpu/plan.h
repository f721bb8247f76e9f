// A training step as a static list of instructions over one arena of floats.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cpu/kernel_table.h"
#include "cpu/team.h"

namespace stagebench {

struct InstructionSpec {
  std::string name;
  std::vector<Operand> operands;
  std::vector<int64_t> ints;
  std::vector<float> reals;
  double work;  // of one slice, in the least parts that are worth handing to another thread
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
  int64_t progress;  // the offset of a scalar
  Region loss;       // or whatever else a plan without gradients gives
};

// Makes the calls that no kernel serves. The instruction "foreign" has no operands, and its one int is the
// number of the call. It runs on the thread that entered the executor, and may throw.
struct ForeignCalls {
  std::function<void(int64_t number, float* arena)> make;
};

// How threads divide an instruction.
struct Division {
  std::vector<int> axes;  // of each operand, or -1
  int64_t length = 1, grain = 1;
};

constexpr int kMaxOperands = 48;

constexpr int64_t round_to_lines(int64_t floats) { return (floats + 15) / 16 * 16; }

class Plan {
 public:
  // Throws std::invalid_argument unless every access of every instruction stays inside the arena.
  Plan(PlanSpec spec, int isa, ForeignCalls foreign = {});
  Plan(const Plan&) = delete;

  const PlanSpec& spec() const { return spec_; }
  const KernelTable& kernels() const { return kernels_; }
  int64_t instruction_count() const;

  // The most threads that each still add a good part of one thread's speed, by an estimate.
  int useful_threads() const;

  // The floats that `run` needs at `frame.arena`. It chooses the frame's scratch and slice itself.
  int64_t workspace_size(int threads) const;

  void run(const Frame& frame, Team& team) const;

  // `after` is called with each instruction's number.
  template <class After>
  void run_alone(Frame frame, After after) const {
    frame.scratch = frame.arena + scratch_offset_;
    frame.foreign = &foreign_;
    size_t first = 0;
    for (const Stage& stage : stages_) {
      for (frame.slice = 0; frame.slice < stage.slices; ++frame.slice) {
        size_t number = first;
        for (const Call& call : stage.calls) {
          call.run(call.instruction, frame);
          after(number++);
        }
      }
      first += stage.calls.size();
    }
  }

 private:
  struct Call {
    void (*run)(const Instruction&, const Frame&);
    Instruction instruction;
    double work;
    bool sums_slices;
    Division division;
    int64_t most_parts;

    int parts_for(int threads) const;

    // On copies of the operands, after change(operand, its number).
    template <class Change>
    void run_changed(const Frame& frame, Change change) const {
      Operand operands[kMaxOperands];
      Instruction changed = instruction;
      for (int i = 0; i < instruction.operand_count; ++i) change(operands[i] = instruction.operands[i], i);
      changed.operands = operands;
      run(changed, frame);
    }
  };

  struct Stage {
    int64_t slices;
    std::vector<Call> calls;
  };

  Call call_of(const InstructionSpec& instruction, int64_t slices);

  static double time_in_parts(const Stage& stage, int threads);
  static double time_in_slices(const Stage& stage, int threads);
  Frame frame_of(Frame frame, int worker, Fault* faults) const;
  void run_in_parts(const Stage& stage, Frame shared, Team& team, Fault* faults) const;
  void run_in_slices(const Stage& stage, const Frame& shared, Team& team, Fault* faults) const;

  PlanSpec spec_;
  const KernelTable& kernels_;
  ForeignCalls foreign_;
  std::vector<Stage> stages_;
  Region slice_region_{};  // whole lines round all operands that are `one_slice`
  int64_t scratch_offset_ = 0, scratch_size_ = 0;
};

}  // namespace stagebench
