// The Python module. Loading it registers the ops; this file adds what torch.ops cannot give.

#include <pybind11/functional.h>

#include "cpu/isa.h"
#include "cpu/pages.h"
#include "ops/operands.h"
#include "ops/override.h"
#include "python/direct_call.h"

namespace py = pybind11;

namespace torch_ext {
namespace comm {
void bind(py::module_& module);
}

PYBIND11_MODULE(_C, module) {
  module.def("direct_call", &direct_call);
  module.def("parameters_of", &parameters_of);
  module.def("add_override", &add_override);
  module.def("enable_overrides", &enable_overrides);
  module.def("prefer_huge_pages", [](const at::Tensor& fresh) {
    if (fresh.is_cpu() && is_plain_memory(fresh)) {
      cpu::prefer_huge_pages(fresh.mutable_data_ptr(), fresh.nbytes());
    }
  });
  module.def("instruction_set", [] { return cpu::isa_name(cpu::current_isa()); });
#ifdef TORCH_EXT_WITH_COMM
  comm::bind(module);
#endif
}

}  // namespace torch_ext
