#include "cpu/executor.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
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

void check_threads(int threads) { require(threads >= 1 && threads <= 4096, "a run takes 1 to 4096 threads"); }

void check_scalar_loss(const PlanSpec& spec) { require(spec.loss.size == 1, "the plan's loss is no scalar"); }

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
                       std::span<float> losses, int threads) {
  check_threads(threads);
  check_steps(steps);
  require(losses.size() == steps.batch_sizes.size() && optimizer.lr_factors.size() == losses.size(),
          "each step needs its lr factor and a place for its loss");
  int64_t size = 1;
  for (const BoundPlan& bound : plans) {
    check_binding(bound, steps);
    check_optimizer(optimizer, bound.plan->spec());
    check_scalar_loss(bound.plan->spec());
    size = std::max(size, bound.plan->workspace_size(threads));
  }
  return size;
}

// Likewise.
int64_t check_recorded(const RecordedUpdate& recorded, const std::vector<BoundPlan>& plans, int64_t steps,
                       int threads) {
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
      size = std::max(size, part.plan->workspace_size(threads));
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
  if (fault == Fault::kNotFinite) throw std::out_of_range("a Python number is not finite");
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

  // `execute` runs the plan on a frame. Returns the loss.
  template <class Execute>
  std::span<const float> step(const Steps& steps, int64_t number, Execute execute) const {
    Fault fault = Fault::kNone;
    arena_[spec_.progress] = steps.progress[number];
    execute(
        Frame{arena_, nullptr, 0, step_key(steps, number), patterns_.data(), std::ssize(patterns_), &fault});
    throw_on(fault);
    for (size_t i = 0; i < spec_.residents.size(); ++i) {
      const Resident& resident = spec_.residents[i];
      if (resident.next) std::memmove(home(i), arena_ + *resident.next, resident.home.size * sizeof(float));
    }
    return {arena_ + spec_.loss.offset, static_cast<size_t>(spec_.loss.size)};
  }

  std::span<const float> step(const Steps& steps, int64_t number, Team& team) const {
    return step(steps, number, [&](const Frame& frame) { plan().run(frame, team); });
  }

 private:
  const BoundPlan& bound_;
  const PlanSpec& spec_;
  float* arena_;
  size_t trained_;
  std::vector<SparsePattern> patterns_;
};

// Weights that are worth another thread's while. A multiple of every vector's length.
constexpr int64_t kWeightsPerTask = 1 << 14;

// The weights that have a gradient, in runs that do not depend on the number of threads.
class WeightTasks {
 public:
  WeightTasks(const Residence& run, size_t parameters) {
    for (size_t i = 0; i < parameters; ++i) {
      const int64_t size = run.gradient(i).size();
      total_ += size;
      for (int64_t first = 0; first < size; first += kWeightsPerTask) {
        tasks_.push_back({i, first, std::min(kWeightsPerTask, size - first)});
      }
    }
  }

  size_t size() const { return tasks_.size(); }

  // Calls visit(parameter, first weight, count, task).
  template <class Visit>
  void share(Team& team, Visit visit) const {
    const auto one = [&](int64_t task, int) {
      visit(tasks_[task].parameter, tasks_[task].first, tasks_[task].count, task);
    };
    if (total_ >= 2 * kWeightsPerTask) return team.share(size(), one);
    for (size_t task = 0; task < size(); ++task) one(task, 0);
  }

 private:
  struct Task {
    size_t parameter;
    int64_t first, count;
  };

  std::vector<Task> tasks_;
  int64_t total_ = 0;
};

// The built-in optimisers, on the weights that a Residence holds.
class Updater {
 public:
  Updater(const Residence& run, const Optimizer& optimizer)
      : run_(run),
        optimizer_(optimizer),
        tasks_(run, optimizer.slots.size()),
        squares_(tasks_.size()),
        updates_(optimizer.slots.size()) {}

  void step(double lr_factor, Team& team) {
    set_updates(lr_factor, optimizer_.clip ? clipping_scale(team) : 1.0f);
    tasks_.share(team, [&](size_t parameter, int64_t first, int64_t count, int64_t) {
      Update part = updates_[parameter];
      part.weights += first, part.gradient += first, part.second += first, part.size = count;
      if (part.first) part.first += first;
      run_.plan().kernels().update(part);
    });
  }

 private:
  float clipping_scale(Team& team) {
    tasks_.share(team, [&](size_t parameter, int64_t first, int64_t count, int64_t task) {
      squares_[task] = run_.plan().kernels().sum_of_squares(run_.gradient(parameter).data() + first, count);
    });
    const double scale =
        *optimizer_.clip / (std::sqrt(std::accumulate(squares_.begin(), squares_.end(), 0.0)) + 1e-6);
    return scale > 1.0 ? 1.0 : scale;
  }

  void set_updates(double lr_factor, float gradient_scale);

  const Residence& run_;
  const Optimizer& optimizer_;
  WeightTasks tasks_;
  std::vector<double> squares_;  // by task
  std::vector<Update> updates_;  // by parameter
};

void Updater::set_updates(double lr_factor, float gradient_scale) {
  const Optimizer& optimizer = optimizer_;
  const bool adam = optimizer.rule == UpdateRule::kAdam;
  Update shared{};
  shared.rule = optimizer.rule;
  shared.gradient_scale = gradient_scale;
  shared.beta1 = optimizer.beta1, shared.one_minus_beta1 = 1 - optimizer.beta1;
  shared.beta2 = optimizer.beta2, shared.one_minus_beta2 = 1 - optimizer.beta2;
  shared.epsilon = optimizer.epsilon;
  int64_t corrected_for = -1;
  double first_correction = 1;
  for (size_t i = 0; i < optimizer.slots.size(); ++i) {
    if (run_.gradient(i).empty()) continue;
    const Slot& slot = optimizer.slots[i];
    const int64_t count = ++optimizer.counts[i];
    if (adam && count != corrected_for) {
      corrected_for = count;
      first_correction = 1 / (1 - std::pow(optimizer.beta1, count));
      shared.second_correction = 1 / std::sqrt(1 - std::pow(optimizer.beta2, count));
    }
    const double lr = slot.lr * lr_factor;
    Update& each = updates_[i] = shared;
    each.weights = run_.home(i);
    each.gradient = run_.gradient(i).data();
    each.first = adam || optimizer.beta1 != 0 ? slot.first.data() : nullptr;
    each.second = slot.second.data();
    each.penalty = optimizer.decoupled_decay ? 0 : slot.weight_decay;
    each.shrink = optimizer.decoupled_decay ? 1 - lr * slot.weight_decay : 1;
    each.step_size = lr * first_correction;
  }
}

void run_part(const BoundPlan& part, const float* numbers, float* arena, Team& team) {
  const PlanSpec& spec = part.plan->spec();
  std::copy_n(numbers, spec.columns[0].size, arena + spec.columns[0].offset);
  for (size_t i = 0; i < spec.residents.size(); ++i) {
    if (!spec.residents[i].next) std::ranges::copy(part.residents[i], arena + spec.residents[i].home.offset);
  }
  Fault fault = Fault::kNone;
  part.plan->run({arena, nullptr, 0, 0, nullptr, 0, &fault}, team);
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
              std::span<float> losses, std::span<double> seconds, int threads,
              const std::optional<RecordedUpdate>& recorded) {
  require(
      seconds.empty() || (plans.size() == 1 && std::ssize(seconds) == plans[0].plan->instruction_count() + 2),
      "timing needs one plan and a total for each of its parts");
  int64_t size = check_training(plans, steps, optimizer, losses, threads);
  if (recorded) size = std::max(size, check_recorded(*recorded, plans, losses.size(), threads));
  float* workspace = thread_workspace(size);
  const FlushDenormals flush;
  Team team(seconds.empty() ? threads : 1);
  std::optional<Residence> run;
  std::optional<Updater> updater;
  Stopwatch stopwatch(seconds);
  const size_t gather_total = seconds.size() - 2, update_total = seconds.size() - 1;
  Steps drawing = steps;
  const int64_t* rows = steps.order.data();
  for (int64_t step = 0; step < std::ssize(losses); rows += steps.batch_sizes[step++]) {
    const std::vector<BoundPlan>* parts = recorded ? &recorded->branches[recorded->choices[step]] : nullptr;
    float first_loss = 0;
    for (size_t pass = 0; pass < (parts ? parts->size() : 1); ++pass) {
      if (!run || run->plan().spec().batch_size != steps.batch_sizes[step]) {
        run.emplace(plan_for(plans, steps.batch_sizes[step]), workspace, optimizer.slots.size());
        updater.emplace(*run, optimizer);
        stopwatch(update_total);
      }
      run->gather(steps.columns, rows);
      stopwatch(gather_total);
      if (parts) drawing.random_key = recorded->random_keys[pass];
      const float loss = run->step(drawing, step, [&](const Frame& frame) {
        seconds.empty() ? run->plan().run(frame, team) : run->plan().run_alone(frame, std::ref(stopwatch));
      })[0];
      if (pass == 0) {
        first_loss = loss;
        if (!std::isfinite(loss)) return losses[step] = loss, step + 1;
        updater->step(optimizer.lr_factors[step], team);
      }
      if (parts) {
        recorded->loss[0] = loss;
        for (size_t i = 0; i < recorded->gradients.size(); ++i)
          std::copy_n(run->gradient(i).data(), recorded->gradients[i].size(), recorded->gradients[i].data());
        run.reset();  // the part takes the workspace
        run_part((*parts)[pass], recorded->numbers.data + step * recorded->numbers.width, workspace, team);
      }
      stopwatch(update_total);
    }
    losses[step] = first_loss;
  }
  return losses.size();
}

float differentiate(const BoundPlan& bound, const Steps& step, const std::vector<std::span<float>>& gradients,
                    int threads) {
  const PlanSpec& spec = bound.plan->spec();
  check_threads(threads);
  check_scalar_loss(spec);
  check_steps(step);
  check_binding(bound, step);
  require(step.batch_sizes.size() == 1 && step.batch_sizes[0] == spec.batch_size,
          "the plan needs one batch of its size");
  require(gradients.size() <= spec.residents.size(), "the plan has fewer parameters");
  const FlushDenormals flush;
  const Residence run(bound, thread_workspace(bound.plan->workspace_size(threads)), 0);
  for (size_t i = 0; i < gradients.size(); ++i) {
    require(gradients[i].size() == run.gradient(i).size(), "a gradient's size differs from the plan's");
  }
  run.gather(step.columns, step.order.data());
  Team team(threads);
  const float loss = run.step(step, 0, team)[0];
  for (size_t i = 0; i < gradients.size(); ++i) std::ranges::copy(run.gradient(i), gradients[i].data());
  return loss;
}

void evaluate(const BoundPlan& bound, const Steps& steps, std::span<float> results, int threads) {
  const PlanSpec& spec = bound.plan->spec();
  const int64_t batches = steps.batch_sizes.size();
  check_threads(threads);
  check_steps(steps);
  check_binding(bound, steps);
  require(std::ranges::count(steps.batch_sizes, spec.batch_size) == batches,
          "the plan needs batches of its size");
  require(std::ssize(results) == batches * spec.loss.size, "each batch needs a place for its result");
  const FlushDenormals flush;
  const Residence run(bound, thread_workspace(bound.plan->workspace_size(threads)), 0);
  Team team(threads);
  for (int64_t batch = 0; batch < batches; ++batch) {
    run.gather(steps.columns, steps.order.data() + batch * spec.batch_size);
    std::ranges::copy(run.step(steps, batch, team), results.data() + batch * spec.loss.size);
  }
}

}  // namespace stagebench
