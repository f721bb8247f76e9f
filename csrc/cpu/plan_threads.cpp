// Runs a plan on a team. Every sum keeps its order, so the bits are those of one thread.
//
// Either each thread takes whole slices of the batch, and they add to the sums over slices in turn, or the
// threads divide each instruction along an axis of its outputs.
#include <algorithm>
#include <cmath>

#include "cpu/plan.h"

namespace stagebench {
namespace {

constexpr double kMeeting = 0.2;  // what it costs to hand out parts and wait for them, in least parts
constexpr int kMostThreads = 256;

struct alignas(64) Turn {
  std::atomic<int64_t> slice{0};
};

}  // namespace

int Plan::Call::parts_for(int threads) const { return std::min<int64_t>(threads, most_parts); }

double Plan::time_in_parts(const Stage& stage, int threads) {
  double time = 0;
  for (const Call& call : stage.calls) {
    const int parts = call.parts_for(threads);
    time += call.work / parts + (parts > 1 ? kMeeting : 0);
  }
  return time * stage.slices;
}

double Plan::time_in_slices(const Stage& stage, int threads) {
  double slice = 0, longest_turn = 0;
  for (const Call& call : stage.calls) {
    slice += call.work;
    if (call.sums_slices) longest_turn = std::max(longest_turn, call.work);
  }
  if (slice < 1) return INFINITY;
  const int64_t rounds = (stage.slices + threads - 1) / threads, last = (stage.slices - 1) % threads;
  return std::max(rounds * slice + last * longest_turn, slice + (stage.slices - 1) * longest_turn) + kMeeting;
}

int Plan::useful_threads() const {
  const auto time_on = [&](int threads) {
    double time = 0;
    for (const Stage& stage : stages_) {
      time += std::min(time_in_parts(stage, threads), time_in_slices(stage, threads));
    }
    return time;
  };
  const double alone = time_on(1);
  int useful = 1;
  for (int threads = 2; threads <= kMostThreads; ++threads) {
    const double time = time_on(threads);
    if (alone > time * (1 + 0.3 * (threads - 1)) && time < 0.98 * time_on(useful)) useful = threads;
  }
  return useful;
}

// After the first thread's workspace, each helper has its own activations of a slice, then its scratch.
int64_t Plan::workspace_size(int threads) const {
  const int64_t scratch = round_to_lines(scratch_size_ + kSlack);
  return scratch_offset_ + scratch + (threads - 1) * (slice_region_.size + scratch);
}

Frame Plan::frame_of(Frame frame, int worker, Fault* faults) const {
  frame.scratch = frame.arena + (worker ? workspace_size(worker) + slice_region_.size : scratch_offset_);
  frame.fault = faults + worker;
  frame.foreign = &foreign_;
  return frame;
}

void Plan::run_in_slices(const Stage& stage, const Frame& shared, Team& team, Fault* faults) const {
  std::vector<Turn> turns(stage.calls.size());
  team.share(stage.slices, [&](int64_t slice, int worker) {
    Frame frame = frame_of(shared, worker, faults);
    frame.slice = slice;
    const int64_t shift = worker ? workspace_size(worker) - slice_region_.offset : 0;
    for (size_t i = 0; i < stage.calls.size(); ++i) {
      const Call& call = stage.calls[i];
      if (call.sums_slices) wait_until([&] { return turns[i].slice == slice; });
      call.run_changed(frame, [&](Operand& operand, int) { operand.offset += operand.one_slice * shift; });
      if (call.sums_slices) ++turns[i].slice;
    }
  });
}

void Plan::run_in_parts(const Stage& stage, Frame shared, Team& team, Fault* faults) const {
  for (shared.slice = 0; shared.slice < stage.slices; ++shared.slice) {
    for (const Call& call : stage.calls) {
      shared.parts = call.parts_for(team.size());
      team.share(shared.parts, [&](int64_t part, int worker) {
        Frame frame = frame_of(shared, worker, faults);
        frame.part = part;
        if (call.division.axes.empty()) return call.run(call.instruction, frame);
        const auto& [axes, length, grain] = call.division;
        const int64_t first = length / grain * part / frame.parts * grain;
        const int64_t end =
            part + 1 < frame.parts ? length / grain * (part + 1) / frame.parts * grain : length;
        call.run_changed(frame, [&](Operand& operand, int number) {
          const int axis = call.division.axes[number];
          if (axis < 0) return;
          operand.offset += first * operand.stride[axis];
          operand.shape[axis] = end - first;
        });
      });
    }
  }
}

void Plan::run(const Frame& frame, Team& team) const {
  if (team.size() == 1) return run_alone(frame, [](size_t) {});
  std::vector<Fault> faults(team.size(), Fault::kNone);
  for (const Stage& stage : stages_) {
    if (time_in_slices(stage, team.size()) < time_in_parts(stage, team.size())) {
      run_in_slices(stage, frame, team, faults.data());
    } else {
      run_in_parts(stage, frame, team, faults.data());
    }
  }
  *frame.fault = std::ranges::max(faults);
}

}  // namespace stagebench
