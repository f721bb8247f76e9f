#include "cuda/stacked_step.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

namespace nb = nanobind;

namespace stagebench {
namespace {

#ifdef STAGEBENCH_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

void require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument("stacked step: " + message);
}

stacked::Rule parse_rule(const std::string& name) {
  if (name == "adam") return stacked::Rule::adam;
  if (name == "adamw") return stacked::Rule::adamw;
  require(name == "sgd", "unknown rule " + name);
  return stacked::Rule::sgd;
}

// Checks a stack's tensors once, and keeps them alive for its steps.
class StackedStep {
 public:
  StackedStep(const std::string& rule, double beta1, double beta2, double eps, int64_t runs, int64_t steps,
              const std::vector<int64_t>& bounds, const nb::dict& tensors) {
    require(runs > 0 && steps > 0, "no runs or no steps");
    require(bounds.size() > 1 && bounds[0] == 0 && std::ranges::is_sorted(bounds), "bounds must rise from 0");
    require(std::ranges::all_of(bounds, [](int64_t each) { return each % stacked::kQuad == 0; }),
            "bounds must be multiples of 4");
    const int64_t width = bounds.back(), segments = std::ssize(bounds) - 1;
    step_ = {
        .rule = parse_rule(rule),
        .beta1 = beta1,
        .beta2 = beta2,
        .eps = eps,
        .log_beta1 = std::log(beta1),
        .log_beta2 = std::log(beta2),
        .runs = runs,
        .width = width,
        .segments = segments,
        .steps = steps,
        .cursor = take<int64_t>(tensors, "cursor", {1}),
        .bounds = take<int64_t>(tensors, "bounds", {segments + 1}),
        .active = take<bool>(tensors, "active", {segments}),
        .lr = take<double>(tensors, "lr", {runs, segments}),
        .wd = take<double>(tensors, "wd", {runs, segments}),
        .counts = take<int64_t>(tensors, "counts", {runs, segments}),
        .lr_factors = take<double>(tensors, "lr_factors", {steps, runs}),
        .clip = take<float>(tensors, "clip", {runs}),
        .losses = take<float>(tensors, "losses", {steps, runs}),
        .diverged = take<bool>(tensors, "diverged", {runs}),
        .gradients = take<float>(tensors, "gradients", {runs, width}),
        .weights = take<float>(tensors, "weights", {runs, width}),
        .first = take<float>(tensors, "first", {runs, width}),
        .second = take<float>(tensors, "second", {runs, width}),
    };
    for (const void* rows :
         std::initializer_list<const void*>{step_.gradients, step_.weights, step_.first, step_.second}) {
      require(reinterpret_cast<uintptr_t>(rows) % sizeof(stacked::Quad) == 0, "rows must be aligned");
    }
    require(on_host() || (kHasCuda && device_ == nb::device::cuda::value), "not built for this device");
    require(!on_host() || std::equal(bounds.begin(), bounds.end(), step_.bounds), "two different bounds");
  }

  void step([[maybe_unused]] uintptr_t stream, int64_t lanes) const {
    require(lanes > 0 && (!on_host() || stacked::in_range(step_)), "cursor or lanes out of range");
    if (on_host()) stacked::step_on_host(step_, lanes);
#ifdef STAGEBENCH_CUDA
    if (!on_host()) stacked::step_on_device(step_, reinterpret_cast<void*>(stream));
#endif
  }

 private:
  bool on_host() const { return device_ == nb::device::cpu::value; }

  template <class T>
  T* take(const nb::dict& tensors, const std::string& name, const std::vector<int64_t>& shape) {
    nb::ndarray<nb::c_contig> array;
    const bool fits =
        nb::try_cast(tensors[name.c_str()], array, /*convert=*/false) && array.dtype() == nb::dtype<T>() &&
        std::equal(shape.begin(), shape.end(), array.shape_ptr(), array.shape_ptr() + array.ndim());
    require(fits, name + " has the wrong type, shape or layout");
    if (kept_.empty()) device_ = array.device_type();
    require(array.device_type() == device_, name + " is on another device");
    return static_cast<T*>(kept_.emplace_back(std::move(array)).data());
  }

  std::vector<nb::ndarray<nb::c_contig>> kept_;
  int device_ = 0;
  stacked::Step step_;
};

}  // namespace

void bind_stacked_step(nb::module_& module) {
  module.attr("HAS_CUDA") = kHasCuda;
  nb::class_<StackedStep>(module, "StackedStep")
      .def(nb::init<const std::string&, double, double, double, int64_t, int64_t, const std::vector<int64_t>&,
                    const nb::dict&>())
      .def("step", &StackedStep::step, nb::arg("stream") = 0, nb::arg("lanes") = 1);
}

}  // namespace stagebench
