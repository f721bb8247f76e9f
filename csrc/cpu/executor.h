// Runs plans on a run's tensors: batch gather, forward, backward and update.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cpu/plan.h"

namespace stagebench {

// A plan with one run's values for it.
struct BoundPlan {
  const Plan* plan;
  std::vector<std::span<float>> residents;
  std::vector<std::span<const int32_t>> patterns;
};

// One tensor of the data set, [rows, width]. Here and in residents, an integer is the bits of two floats.
struct Column {
  const float* data;
  int64_t rows, width;
};

// Consecutive steps. Each takes the next `batch_sizes[step]` rows of `order`.
struct Steps {
  std::vector<Column> columns;
  std::span<const int64_t> order;
  std::span<const int64_t> batch_sizes;
  std::span<const float> progress;
  uint64_t random_key;
  int64_t first;
};

// The optimiser's state for the resident of the same number.
struct Slot {
  double lr, weight_decay;
  std::span<float> first, second;
};

struct Optimizer {
  UpdateRule rule;
  bool decoupled_decay;
  double beta1, beta2, epsilon;  // beta1 is SGD's momentum
  std::optional<double> clip;
  std::vector<Slot> slots;
  std::span<int64_t> counts;
  std::span<const double> lr_factors;  // per step
};

// An update as plans of one row. Such a plan only writes a resident that has a `next`, and only reads the
// others.
struct RecordedUpdate {
  // For each branch of the update, its parts. Each part follows one forward and backward pass.
  std::vector<std::vector<BoundPlan>> branches;
  std::span<const int64_t> choices;  // the branch of each step
  Column numbers;                    // a row for each step, whose start is a part's batch
  // Where each pass leaves its loss, and the gradients of the first residents unless their span is empty.
  std::vector<std::span<float>> gradients;
  std::span<float> loss;
  std::vector<uint64_t> random_keys;  // for each pass of a step
};

// These functions throw std::invalid_argument if their arguments do not fit the plans, and
// std::out_of_range if the data holds an index or a divisor that the step cannot take. What a foreign call
// throws passes through them.
// `threads` counts the calling one, and changes no bit of the results.

// There is a plan for each batch size. Fills `losses`, and returns how many: it stops at one that is not
// finite, before the update. If `seconds` is not empty, it gains the time of each instruction of the
// first plan, then of the gather, then of the update, on one thread.
// A recorded update follows the optimiser's, which may then have no slots. A step that throws leaves no loss,
// and changes nothing unless it has a recorded update.
int64_t train(const std::vector<BoundPlan>& plans, const Steps& steps, const Optimizer& optimizer,
              std::span<float> losses, std::span<double> seconds, int threads,
              const std::optional<RecordedUpdate>& recorded = {});

// One step without an update. Overwrites the gradients of the first residents and returns the loss.
float differentiate(const BoundPlan& plan, const Steps& step, const std::vector<std::span<float>>& gradients,
                    int threads);

// Runs a plan without gradients on each batch, and lays what it gives end to end in `results`.
void evaluate(const BoundPlan& plan, const Steps& steps, std::span<float> results, int threads);

}  // namespace stagebench
