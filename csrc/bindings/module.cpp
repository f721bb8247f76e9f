#include <nanobind/nanobind.h>

#include "cpu/isa.h"

namespace nb = nanobind;
using namespace stagebench;

namespace stagebench {
void bind_attention(nb::module_& module);
void bind_training(nb::module_& module);
void bind_stacked_step(nb::module_& module);
}  // namespace stagebench

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // cached plans may live until the process ends
  module.def("active_isa", [] { return isa_name(active_isa()); });
  module.def("supported_isas", [] {
    nb::list names;
    for (int isa = 0; isa < isa_count(); ++isa) {
      if (isa_supported(isa)) names.append(isa_name(isa));
    }
    return names;
  });
  bind_attention(module);
  bind_training(module);
  bind_stacked_step(module);
}
