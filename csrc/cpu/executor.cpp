#include "cpu/executor.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "cpu/sparse_attention.h"

namespace stagebench {
namespace {

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

void check_residents(const BoundPlan& bound) {
  const PlanSpec& spec = bound.plan->spec();
  require(bound.residents.size() == spec.residents.size(), "the plan needs another number of tensors");
  for (size_t i = 0; i < spec.residents.size(); ++i) {
    require(std::ssize(bound.residents[i]) == spec.residents[i].home.size,
            "a tensor's size differs from the plan's");
  }
}

void check_binding(const BoundPlan& bound, const Steps& steps) {
  const PlanSpec& spec = bound.plan->spec();
  check_residents(bound);
  require(steps.columns.size() == spec.columns.size(), "the plan needs another number of data tensors");
  for (size_t i = 0; i < spec.columns.size(); ++i) {
    const int64_t size = spec.columns[i].size;
    require(size % spec.batch_size == 0 && size / spec.batch_size == steps.columns[i].width,
            "a data tensor's width differs from the plan's");
  }
  for (const auto table : bound.patterns) check_pattern_table(table.data(), table.size());
}

void check_steps(const Steps& steps) {
  require(steps.progress.size() == steps.batch_sizes.size(), "each step needs its progress");
  int64_t left = steps.order.size();
  for (const int64_t size : steps.batch_sizes) {
    require(size > 0 && size <= left, "the batches do not fit the order of the rows");
    left -= size;
  }
  int64_t rows = std::numeric_limits<int64_t>::max();
  for (const Column& column : steps.columns) rows = std::min(rows, column.rows);
  for (const int64_t row : steps.order) require(row >= 0 && row < rows, "a row index is out of range");
}

void check_optimizer(const Optimizer& optimizer, const PlanSpec& spec) {
  require(
      optimizer.slots.size() <= spec.residents.size() && optimizer.slots.size() == optimizer.counts.size(),
      "the optimiser has another number of parameters than the plan");
  for (size_t i = 0; i < optimizer.slots.size(); ++i) {
    const int64_t size = spec.residents[i].home.size;
    require(std::ssize(optimizer.slots[i].first) == size && std::ssize(optimizer.slots[i].second) == size,
            "a moment's size differs from its parameter's");
  }
}

// Returns the size of the workspace that the plans need.
int64_t check_training(const std::vector<BoundPlan>& plans, const Steps& steps, const Optimizer& optimizer,
                       std::span<float> losses) {
  check_steps(steps);
  require(losses.size() == steps.batch_sizes.size() && optimizer.lr_factors.size() == losses.size(),
          "each step needs its lr factor and a place for its loss");
  int64_t size = 1;
  for (const BoundPlan& bound : plans) {
    check_binding(bound, steps);
    check_optimizer(optimizer, bound.plan->spec());
    size = std::max(size, bound.plan->workspace_size());
  }
  return size;
}

// Likewise.
int64_t check_recorded(const RecordedUpdate& recorded, const std::vector<BoundPlan>& plans, int64_t steps) {
  require(
      std::ssize(recorded.choices) == steps && recorded.numbers.rows == steps && recorded.loss.size() == 1,
      "each step needs its branch and its numbers");
  for (const int64_t choice : recorded.choices)
    require(choice >= 0 && choice < std::ssize(recorded.branches), "a step has no branch");
  for (const BoundPlan& bound : plans) {
    const std::vector<Resident>& residents = bound.plan->spec().residents;
    require(recorded.gradients.size() <= residents.size(), "the plan has fewer parameters");
    for (size_t i = 0; i < recorded.gradients.size(); ++i) {
      const int64_t size = std::ssize(recorded.gradients[i]);
      require(!size || (residents[i].gradient && size == residents[i].home.size),
              "a gradient's size differs from the plan's");
    }
  }
  int64_t size = 1;
  for (const std::vector<BoundPlan>& parts : recorded.branches) {
    require(!parts.empty() && parts.size() <= recorded.random_keys.size(), "each pass needs its random key");
    for (const BoundPlan& part : parts) {
      const std::vector<Region>& columns = part.plan->spec().columns;
      check_residents(part);
      require(columns.size() == 1 && columns[0].size <= recorded.numbers.width, "a part needs more numbers");
      size = std::max(size, part.plan->workspace_size());
    }
  }
  return size;
}

const BoundPlan& plan_for(const std::vector<BoundPlan>& plans, int64_t batch_size) {
  const auto bound = std::ranges::find(plans, batch_size,
                                       [](const BoundPlan& each) { return each.plan->spec().batch_size; });
  require(bound != plans.end(), "a batch size has no plan");
  return *bound;
}

// Each thread keeps one, so that working memory grows with the threads and not with the runs.
// It starts as NaN, which makes any read of an unwritten value loud.
float* thread_workspace(int64_t size) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  const size_t needed = (size + 15) / 16;
#if defined(__SANITIZE_ADDRESS__)
  const size_t spare = 0;  // room left by a larger plan would hide an overrun
#else
  const size_t spare = 3 * needed + (1 << 16);
#endif
  if (lines.size() < needed || lines.size() > needed + spare) {
    Line poison;
    std::ranges::fill(poison.values, std::numeric_limits<float>::quiet_NaN());
    lines = std::vector<Line>();  // frees the old one first
    lines = std::vector<Line>(needed, poison);
  }
  return lines.data()->values;
}

uint64_t step_key(const Steps& steps, int64_t step) {
  uint64_t key = steps.random_key + (static_cast<uint64_t>(steps.first) + step) * 0xd1342543de82ef95u;
  key = (key ^ (key >> 32)) * 0xd6e8feb86659fd93u;
  return key ^ (key >> 32);
}

void throw_on(Fault fault) {
  if (fault == Fault::kIndexOutOfRange) throw std::out_of_range("an index or class label is out of range");
  if (fault == Fault::kDivisionByZero) throw std::out_of_range("an integer is divided by zero");
  require(fault == Fault::kNone, "a pattern does not fit the plan");
}

// Holds a run's tensors in the arena while it lives, and then writes the changed ones back.
class Residence {
 public:
  Residence(const BoundPlan& bound, float* workspace, size_t trained)
      : bound_(bound), spec_(bound.plan->spec()), arena_(workspace), trained_(trained) {
    for (const auto table : bound.patterns) patterns_.push_back(view_pattern_table(table.data()));
    for (size_t i = 0; i < spec_.residents.size(); ++i) std::ranges::copy(bound.residents[i], home(i));
  }

  ~Residence() {
    for (size_t i = 0; i < spec_.residents.size(); ++i) {
      const Resident& resident = spec_.residents[i];
      if (resident.next || (resident.gradient && i < trained_)) {
        std::copy_n(home(i), resident.home.size, bound_.residents[i].data());
      }
    }
  }

  const Plan& plan() const { return *bound_.plan; }
  float* home(size_t resident) const { return arena_ + spec_.residents[resident].home.offset; }

  // Empty for a resident that the loss does not depend on.
  std::span<const float> gradient(size_t number) const {
    const Resident& resident = spec_.residents[number];
    if (!resident.gradient) return {};
    return {arena_ + *resident.gradient, static_cast<size_t>(resident.home.size)};
  }

  void gather(const std::vector<Column>& columns, const int64_t* rows) const {
    for (size_t i = 0; i < columns.size(); ++i) {
      plan().kernels().gather_rows(arena_ + spec_.columns[i].offset, columns[i].data, columns[i].width, rows,
                                   spec_.batch_size);
    }
  }

  template <class After>
  float forward_backward(const Steps& steps, int64_t step, After after) const {
    Fault fault = Fault::kNone;
    arena_[spec_.progress] = steps.progress[step];
    plan().run({arena_, arena_ + plan().scratch_offset(), 0, step_key(steps, step), patterns_.data(),
                std::ssize(patterns_), &fault},
               after);
    throw_on(fault);
    for (size_t i = 0; i < spec_.residents.size(); ++i) {
      const Resident& resident = spec_.residents[i];
      if (resident.next) std::memmove(home(i), arena_ + *resident.next, resident.home.size * sizeof(float));
    }
    return arena_[spec_.loss];
  }

 private:
  const BoundPlan& bound_;
  const PlanSpec& spec_;
  float* arena_;
  size_t trained_;
  std::vector<SparsePattern> patterns_;
};

float clipping_scale(const Residence& run, const Optimizer& optimizer) {
  if (!optimizer.clip) return 1.0f;
  double squares = 0;
  for (size_t i = 0; i < optimizer.slots.size(); ++i) {
    squares += run.plan().kernels().sum_of_squares(run.gradient(i).data(), run.gradient(i).size());
  }
  const double scale = *optimizer.clip / (std::sqrt(squares) + 1e-6);
  return scale > 1.0 ? 1.0 : scale;
}

void update(const Residence& run, const Optimizer& optimizer, double lr_factor) {
  const bool adam = optimizer.rule == UpdateRule::kAdam;
  Update shared{};
  shared.rule = optimizer.rule;
  shared.gradient_scale = clipping_scale(run, optimizer);
  shared.beta1 = optimizer.beta1, shared.one_minus_beta1 = 1 - optimizer.beta1;
  shared.beta2 = optimizer.beta2, shared.one_minus_beta2 = 1 - optimizer.beta2;
  shared.epsilon = optimizer.epsilon;
  int64_t corrected_for = -1;
  double first_correction = 1;
  for (size_t i = 0; i < optimizer.slots.size(); ++i) {
    if (run.gradient(i).empty()) continue;
    const Slot& slot = optimizer.slots[i];
    const int64_t count = ++optimizer.counts[i];
    if (adam && count != corrected_for) {
      corrected_for = count;
      first_correction = 1 / (1 - std::pow(optimizer.beta1, count));
      shared.second_correction = 1 / std::sqrt(1 - std::pow(optimizer.beta2, count));
    }
    const double lr = slot.lr * lr_factor;
    Update each = shared;
    each.weights = run.home(i);
    each.gradient = run.gradient(i).data();
    each.first = adam || optimizer.beta1 != 0 ? slot.first.data() : nullptr;
    each.second = slot.second.data();
    each.size = slot.first.size();
    each.penalty = optimizer.decoupled_decay ? 0 : slot.weight_decay;
    each.shrink = optimizer.decoupled_decay ? 1 - lr * slot.weight_decay : 1;
    each.step_size = lr * first_correction;
    run.plan().kernels().update(each);
  }
}

void run_part(const BoundPlan& part, const float* numbers, float* arena) {
  const PlanSpec& spec = part.plan->spec();
  std::copy_n(numbers, spec.columns[0].size, arena + spec.columns[0].offset);
  for (size_t i = 0; i < spec.residents.size(); ++i) {
    if (!spec.residents[i].next) std::ranges::copy(part.residents[i], arena + spec.residents[i].home.offset);
  }
  Fault fault = Fault::kNone;
  part.plan->run({arena, arena + part.plan->scratch_offset(), 0, 0, nullptr, 0, &fault}, [](size_t) {});
  throw_on(fault);
  for (size_t i = 0; i < spec.residents.size(); ++i) {
    const Resident& resident = spec.residents[i];
    if (resident.next) std::copy_n(arena + *resident.next, resident.home.size, part.residents[i].data());
  }
}

// Adds the time since its last use to one of the totals, if there are any.
class Stopwatch {
 public:
  explicit Stopwatch(std::span<double> totals) : totals_(totals) {}

  void operator()(size_t total) {
    if (totals_.empty()) return;
    const auto now = std::chrono::steady_clock::now();
    totals_[total] += std::chrono::duration<double>(now - last_).count();
    last_ = now;
  }

 private:
  std::span<double> totals_;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

}  // namespace

int64_t train(const std::vector<BoundPlan>& plans, const Steps& steps, const Optimizer& optimizer,
              std::span<float> losses, std::span<double> seconds) {
  require(
      seconds.empty() || (plans.size() == 1 && std::ssize(seconds) == plans[0].plan->instruction_count() + 2),
      "timing needs one plan and a total for each of its parts");
  float* workspace = thread_workspace(check_training(plans, steps, optimizer, losses));
  const FlushDenormals flush;
  std::optional<Residence> run;
  Stopwatch stopwatch(seconds);
  const int64_t* rows = steps.order.data();
  for (int64_t step = 0; step < std::ssize(losses); ++step) {
    const int64_t batch_size = steps.batch_sizes[step];
    if (!run || run->plan().spec().batch_size != batch_size) {
      run.emplace(plan_for(plans, batch_size), workspace, optimizer.slots.size());
    }
    run->gather(steps.columns, rows);
    rows += batch_size;
    stopwatch(seconds.size() - 2);
    losses[step] = run->forward_backward(steps, step, [&](size_t instruction) { stopwatch(instruction); });
    if (!std::isfinite(losses[step])) return step + 1;
    update(*run, optimizer, optimizer.lr_factors[step]);
    stopwatch(seconds.size() - 1);
  }
  return losses.size();
}

int64_t train(const std::vector<BoundPlan>& plans, const Steps& steps, const Optimizer& optimizer,
              const RecordedUpdate& recorded, std::span<float> losses) {
  float* workspace = thread_workspace(std::max(check_training(plans, steps, optimizer, losses),
                                               check_recorded(recorded, plans, std::ssize(losses))));
  const FlushDenormals flush;
  Steps drawing = steps;
  const int64_t* rows = steps.order.data();
  for (int64_t step = 0; step < std::ssize(losses); rows += steps.batch_sizes[step++]) {
    const std::vector<BoundPlan>& parts = recorded.branches[recorded.choices[step]];
    for (size_t pass = 0; pass < parts.size(); ++pass) {
      {
        const Residence run(plan_for(plans, steps.batch_sizes[step]), workspace, optimizer.slots.size());
        run.gather(steps.columns, rows);
        drawing.random_key = recorded.random_keys[pass];
        recorded.loss[0] = run.forward_backward(drawing, step, [](size_t) {});
        if (pass == 0) {
          losses[step] = recorded.loss[0];
          if (!std::isfinite(losses[step])) return step + 1;
          update(run, optimizer, optimizer.lr_factors[step]);
        }
        for (size_t i = 0; i < recorded.gradients.size(); ++i)
          std::copy_n(run.gradient(i).data(), recorded.gradients[i].size(), recorded.gradients[i].data());
      }
      run_part(parts[pass], recorded.numbers.data + step * recorded.numbers.width, workspace);
    }
  }
  return losses.size();
}

float differentiate(const BoundPlan& bound, const Steps& step,
                    const std::vector<std::span<float>>& gradients) {
  const PlanSpec& spec = bound.plan->spec();
  check_steps(step);
  check_binding(bound, step);
  require(step.batch_sizes.size() == 1 && step.batch_sizes[0] == spec.batch_size,
          "the plan needs one batch of its size");
  require(gradients.size() <= spec.residents.size(), "the plan has fewer parameters");
  const FlushDenormals flush;
  const Residence run(bound, thread_workspace(bound.plan->workspace_size()), 0);
  for (size_t i = 0; i < gradients.size(); ++i) {
    require(gradients[i].size() == run.gradient(i).size(), "a gradient's size differs from the plan's");
  }
  run.gather(step.columns, step.order.data());
  const float loss = run.forward_backward(step, 0, [](size_t) {});
  for (size_t i = 0; i < gradients.size(); ++i) std::ranges::copy(run.gradient(i), gradients[i].data());
  return loss;
}

}  // namespace stagebench
