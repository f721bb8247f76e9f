// Plans and the executor. Python passes plain tuples, whose fields the aliases below name.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "cpu/executor.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace stagebench {
namespace {

using Ints = std::vector<int64_t>;
using MaybeOffset = std::optional<int64_t>;
using OperandFields = std::optional<std::tuple<int64_t, int64_t, bool, Ints, Ints>>;
using InstructionFields = std::tuple<std::string, std::vector<OperandFields>, Ints, std::vector<double>>;
using StageFields = std::tuple<int64_t, std::vector<InstructionFields>>;
using ResidentFields = std::tuple<int64_t, int64_t, MaybeOffset, MaybeOffset>;

template <class T, class... Constraint>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu, Constraint...>;
using BindingFields = std::tuple<const Plan*, std::vector<Array<float>>, std::vector<Array<const int32_t>>>;
using StepsFields = std::tuple<std::vector<Array<const float, nb::ndim<2>>>, Array<const int64_t>,
                               Array<const int64_t>, Array<const float>, uint64_t, int64_t>;
using SlotFields = std::tuple<double, double, Array<float>, Array<float>>;
using OptimizerFields = std::tuple<std::string, double, double, double, std::optional<double>,
                                   std::vector<SlotFields>, Array<int64_t>, Array<const double>>;

template <class T, class... Constraint>
std::span<T> span_of(const nb::ndarray<T, Constraint...>& array) {
  return {array.data(), array.size()};
}

template <class Item, class Convert>
auto each_of(const std::vector<Item>& items, Convert convert) {
  std::vector<decltype(convert(items[0]))> converted;
  converted.reserve(items.size());
  for (const Item& item : items) converted.push_back(convert(item));
  return converted;
}

template <class T>
std::vector<std::span<T>> spans_of(const std::vector<Array<T>>& arrays) {
  return each_of(arrays, [](const Array<T>& array) { return span_of(array); });
}

Operand to_operand(const OperandFields& fields) {
  if (!fields) return {0, 0, false, -1, {}, {}};
  const auto& [offset, advance, sums_slices, shape, strides] = *fields;
  if (shape.size() != strides.size() || shape.size() > kMaxRank) {
    throw std::invalid_argument("invalid plan: an operand has an unsupported rank");
  }
  Operand operand{offset, advance, sums_slices, static_cast<int>(shape.size()), {}, {}};
  std::ranges::copy(shape, operand.shape);
  std::ranges::copy(strides, operand.stride);
  return operand;
}

StageSpec to_stage(const StageFields& stage) {
  return {std::get<0>(stage), each_of(std::get<1>(stage), [](const InstructionFields& fields) {
            const auto& [name, operands, ints, reals] = fields;
            return InstructionSpec{name, each_of(operands, to_operand), ints, {reals.begin(), reals.end()}};
          })};
}

Resident to_resident(const ResidentFields& fields) {
  const auto& [offset, size, gradient, next] = fields;
  return {{offset, size}, gradient, next};
}

BoundPlan to_bound_plan(const BindingFields& fields) {
  const auto& [plan, residents, patterns] = fields;
  if (!plan) throw std::invalid_argument("a plan is missing");
  return {plan, spans_of(residents), spans_of(patterns)};
}

Steps to_steps(const StepsFields& fields) {
  const auto& [columns, order, batch_sizes, progress, random_key, first] = fields;
  const auto to_column = [](const auto& array) {
    return Column{array.data(), static_cast<int64_t>(array.shape(0)), static_cast<int64_t>(array.shape(1))};
  };
  return {each_of(columns, to_column), span_of(order), span_of(batch_sizes),
          span_of(progress),           random_key,     first};
}

Optimizer to_optimizer(const OptimizerFields& fields) {
  const auto& [rule, beta1, beta2, epsilon, clip, slots, counts, lr_factors] = fields;
  if (rule != "adam" && rule != "adamw" && rule != "sgd")
    throw std::invalid_argument("unknown optimiser " + rule);
  const auto to_slot = [](const SlotFields& slot) {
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

}  // namespace

void bind_training(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def("__init__",
           [](Plan* self, int64_t arena_size, int64_t batch_size, const std::vector<StageFields>& stages,
              const std::vector<std::tuple<int64_t, int64_t>>& columns,
              const std::vector<ResidentFields>& residents, int64_t progress, int64_t loss) {
             const auto to_region = [](const auto& fields) {
               return Region{std::get<0>(fields), std::get<1>(fields)};
             };
             new (self) Plan({arena_size, batch_size, each_of(stages, to_stage), each_of(columns, to_region),
                              each_of(residents, to_resident), progress, loss},
                             active_isa());
           });

  module.def(
      "train",
      [](const std::vector<BindingFields>& plans, const StepsFields& steps, const OptimizerFields& optimizer,
         const Array<float>& losses, const Array<double>& seconds) {
        const nb::gil_scoped_release released;
        return train(each_of(plans, to_bound_plan), to_steps(steps), to_optimizer(optimizer), span_of(losses),
                     span_of(seconds));
      },
      "plans"_a.noconvert(), "steps"_a.noconvert(), "optimizer"_a.noconvert(), "losses"_a.noconvert(),
      "seconds"_a.noconvert());

  module.def(
      "differentiate",
      [](const BindingFields& plan, const StepsFields& step, const std::vector<Array<float>>& gradients) {
        const nb::gil_scoped_release released;
        return differentiate(to_bound_plan(plan), to_steps(step), spans_of(gradients));
      },
      "plan"_a.noconvert(), "step"_a.noconvert(), "gradients"_a.noconvert());

  // The descriptions are the same on every instruction set.
  const KernelTable& kernels = kernel_table(0);
  nb::dict operators;
  for (auto entry = kernels.operators; *entry; ++entry) {
    operators[(*entry)->name] = nb::make_tuple((*entry)->signature, (*entry)->separable);
  }
  module.attr("operators") = operators;
  nb::list functions;
  for (auto name = kernels.elementwise_names; *name; ++name) functions.append(*name);
  module.attr("elementwise_functions") = functions;

  module.def("saturate_fma", [](int64_t rounds) {
    const KernelTable& active = kernel_table(active_isa());
    const nb::gil_scoped_release released;
    return active.saturate_fma(rounds);
  });
}

}  // namespace stagebench
