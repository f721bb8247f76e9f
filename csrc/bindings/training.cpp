// Plans and the executor.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/fields.h"
#include "cpu/row_order.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace stagebench {
namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Fields = ArrayFields<Array>;

// The descriptions are the same on every instruction set.
void describe_operators(nb::module_& module) {
  const KernelTable& kernels = kernel_table(0);
  nb::dict operators;
  for (auto entry = kernels.operators; *entry; ++entry) {
    operators[(*entry)->name] = nb::make_tuple((*entry)->signature, (*entry)->separable);
  }
  module.attr("operators") = operators;
  const auto listed = [](const char* const* name) {
    nb::list names;
    for (; *name; ++name) names.append(*name);
    return names;
  };
  module.attr("elementwise_functions") = listed(kernels.elementwise_names);
  module.attr("integer_functions") = listed(kernels.integer_names);
}

ForeignCalls in_python(const nb::callable& function) {
  return {[function](int64_t number, float* arena) {
    const nb::gil_scoped_acquire held;
    function(number, reinterpret_cast<uintptr_t>(arena));
  }};
}

}  // namespace

void bind_training(nb::module_& module) {
  describe_operators(module);

  nb::class_<Plan>(module, "Plan")
      .def(
          "__init__",
          [](Plan* self, const PlanFields& fields, const std::optional<nb::callable>& foreign) {
            new (self) Plan(to_plan(fields), active_isa(), foreign ? in_python(*foreign) : ForeignCalls{});
          },
          "fields"_a, "foreign"_a = nb::none())
      .def_prop_ro("useful_threads", &Plan::useful_threads);

  module.def(
      "train",
      [](const std::vector<Fields::Binding>& plans, const Fields::Steps& steps,
         const Fields::Optimizer& optimizer, const Array<float>& losses, const Array<double>& seconds,
         int threads, const std::optional<Fields::RecordedUpdate>& recorded) {
        const nb::gil_scoped_release released;
        return train(each_of(plans, to_bound_plan), to_steps(steps), to_optimizer(optimizer), span_of(losses),
                     span_of(seconds), threads,
                     recorded ? std::optional(to_recorded_update(*recorded)) : std::nullopt);
      },
      "plans"_a.noconvert(), "steps"_a.noconvert(), "optimizer"_a.noconvert(), "losses"_a.noconvert(),
      "seconds"_a.noconvert(), "threads"_a = 1, "recorded"_a.noconvert() = nb::none());

  module.def(
      "differentiate",
      [](const Fields::Binding& plan, const Fields::Steps& step, const std::vector<Array<float>>& gradients,
         int threads) {
        const nb::gil_scoped_release released;
        return differentiate(to_bound_plan(plan), to_steps(step), each_of(gradients, span_of), threads);
      },
      "plan"_a.noconvert(), "step"_a.noconvert(), "gradients"_a.noconvert(), "threads"_a = 1);

  module.def(
      "evaluate",
      [](const Fields::Binding& plan, const Fields::Steps& steps, const Array<float>& results, int threads) {
        const nb::gil_scoped_release released;
        evaluate(to_bound_plan(plan), to_steps(steps), span_of(results), threads);
      },
      "plan"_a.noconvert(), "steps"_a.noconvert(), "results"_a.noconvert(), "threads"_a = 1);

  module.def("multiplies_pairs", [] { return kernel_table(active_isa()).multiplies_pairs(); });

  module.def(
      "shuffle_rows",
      [](const nb::ndarray<int64_t, nb::c_contig, nb::device::cpu, nb::ndim<2>>& epochs, uint64_t key,
         uint64_t first) {
        const nb::gil_scoped_release released;
        const size_t rows = epochs.shape(1);
        for (size_t i = 0; i < epochs.shape(0); ++i)
          shuffle_rows({epochs.data() + i * rows, rows}, key, first + i);
      },
      "epochs"_a.noconvert(), "key"_a, "first"_a);

  module.def("saturate_fma", [](int64_t rounds) {
    const KernelTable& active = kernel_table(active_isa());
    const nb::gil_scoped_release released;
    return active.saturate_fma(rounds);
  });
}

}  // namespace stagebench
