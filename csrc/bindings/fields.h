// Python passes the executor plain tuples. This names their fields, and turns them into its arguments.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <tuple>

#include "cpu/executor.h"

namespace stagebench {

using Ints = std::vector<int64_t>;
using MaybeOffset = std::optional<int64_t>;
using OperandFields = std::optional<std::tuple<int64_t, int64_t, bool, Ints, Ints, bool, bool>>;
using InstructionFields =
    std::tuple<std::string, std::vector<OperandFields>, Ints, std::vector<double>, double>;
using StageFields = std::tuple<int64_t, std::vector<InstructionFields>>;
using RegionFields = std::tuple<int64_t, int64_t>;
using ResidentFields = std::tuple<int64_t, int64_t, MaybeOffset, MaybeOffset>;
using PlanFields = std::tuple<int64_t, int64_t, std::vector<StageFields>, std::vector<RegionFields>,
                              std::vector<ResidentFields>, int64_t, RegionFields>;

// An Array is contiguous, and has data(), size(), ndim() and shape(axis).
template <template <class> class Array>
struct ArrayFields {
  using Binding = std::tuple<const Plan*, std::vector<Array<float>>, std::vector<Array<const int32_t>>>;
  using Steps = std::tuple<std::vector<Array<const float>>, Array<const int64_t>, Array<const int64_t>,
                           Array<const float>, uint64_t, int64_t>;
  using Slot = std::tuple<double, double, Array<float>, Array<float>>;
  using Optimizer = std::tuple<std::string, double, double, double, std::optional<double>, std::vector<Slot>,
                               Array<int64_t>, Array<const double>>;
  using RecordedUpdate =
      std::tuple<std::vector<std::vector<Binding>>, Array<const int64_t>, Array<const float>,
                 std::vector<Array<float>>, Array<float>, std::vector<uint64_t>>;
};

inline constexpr auto span_of = [](const auto& array) { return std::span(array.data(), array.size()); };

template <class Item, class Convert>
auto each_of(const std::vector<Item>& items, Convert convert) {
  std::vector<decltype(convert(items[0]))> converted;
  converted.reserve(items.size());
  for (const Item& item : items) converted.push_back(convert(item));
  return converted;
}

inline Operand to_operand(const OperandFields& fields) {
  if (!fields) return {0, 0, false, false, -1, {}, {}, false};
  const auto& [offset, advance, sums_slices, shape, strides, integer, one_slice] = *fields;
  if (shape.size() != strides.size() || shape.size() > kMaxRank) {
    throw std::invalid_argument("invalid plan: an operand has an unsupported rank");
  }
  Operand operand{offset, advance, sums_slices, integer, static_cast<int>(shape.size()), {}, {}, one_slice};
  std::ranges::copy(shape, operand.shape);
  std::ranges::copy(strides, operand.stride);
  return operand;
}

inline InstructionSpec to_instruction(const InstructionFields& fields) {
  const auto& [name, operands, ints, reals, work] = fields;
  return {name, each_of(operands, to_operand), ints, {reals.begin(), reals.end()}, work};
}

inline StageSpec to_stage(const StageFields& fields) {
  const auto& [slices, instructions] = fields;
  return {slices, each_of(instructions, to_instruction)};
}

inline Region to_region(const RegionFields& fields) {
  const auto& [offset, size] = fields;
  return {offset, size};
}

inline Resident to_resident(const ResidentFields& fields) {
  const auto& [offset, size, gradient, next] = fields;
  return {{offset, size}, gradient, next};
}

inline PlanSpec to_plan(const PlanFields& fields) {
  const auto& [arena_size, batch_size, stages, columns, residents, progress, loss] = fields;
  return {arena_size,
          batch_size,
          each_of(stages, to_stage),
          each_of(columns, to_region),
          each_of(residents, to_resident),
          progress,
          to_region(loss)};
}

inline constexpr auto to_bound_plan = [](const auto& fields) {
  const auto& [plan, residents, patterns] = fields;
  if (!plan) throw std::invalid_argument("a plan is missing");
  return BoundPlan{plan, each_of(residents, span_of), each_of(patterns, span_of)};
};

inline constexpr auto to_column = [](const auto& array) {
  if (array.ndim() != 2) throw std::invalid_argument("a data tensor must have two axes");
  return Column{array.data(), static_cast<int64_t>(array.shape(0)), static_cast<int64_t>(array.shape(1))};
};

RecordedUpdate to_recorded_update(const auto& fields) {
  const auto& [branches, choices, numbers, gradients, loss, random_keys] = fields;
  const auto to_parts = [](const auto& parts) { return each_of(parts, to_bound_plan); };
  return {each_of(branches, to_parts), span_of(choices), to_column(numbers),
          each_of(gradients, span_of), span_of(loss),    random_keys};
}

Steps to_steps(const auto& fields) {
  const auto& [columns, order, batch_sizes, progress, random_key, first] = fields;
  return {each_of(columns, to_column), span_of(order), span_of(batch_sizes),
          span_of(progress),           random_key,     first};
}

Optimizer to_optimizer(const auto& fields) {
  const auto& [rule, beta1, beta2, epsilon, clip, slots, counts, lr_factors] = fields;
  if (rule != "adam" && rule != "adamw" && rule != "sgd")
    throw std::invalid_argument("unknown optimiser " + rule);
  const auto to_slot = [](const auto& slot) {
    const auto& [lr, weight_decay, first, second] = slot;
    return Slot{lr, weight_decay, span_of(first), span_of(second)};
  };
  return {rule == "sgd" ? UpdateRule::kSgd : UpdateRule::kAdam,
          rule == "adamw",
          beta1,
          beta2,
          epsilon,
          clip,
          each_of(slots, to_slot),
          span_of(counts),
          span_of(lr_factors)};
}

}  // namespace stagebench
