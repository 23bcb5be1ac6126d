// gradnorm._C: gather and the CPU kernels.
#include "bind_kernels.h"
#include "bind_update.h"
#include "cpu/kernels.h"
#include "gather.h"
#include "gather_update.h"

namespace gradnorm {
void bind_contents(pybind11::module_& module);
namespace cpu {
void bind_decide(pybind11::module_& module);
}
}  // namespace gradnorm

// Calls share only what is set at import, so free-threaded Python may leave the GIL off.
PYBIND11_MODULE(_C, module, pybind11::mod_gil_not_used()) {
  using namespace gradnorm;
  bind_tensor_list(module);
  bind_gather(module);
  bind_contents(module);
  cpu::bind_decide(module);
  bind_gather_update(module);
  bind_kernels(module, cpu::measure, cpu::statistics, cpu::apply, cpu::fingerprint, cpu::follow);
  bind_update(module, cpu::update);
  bind_gather_one(module);
  module.def("instruction_sets", [] {
    pybind11::list names;
    for (const auto* kernels : cpu::supported()) names.append(kernels->name);
    return names;
  });
  module.def("getenv", [](const char* name) -> const char* { return std::getenv(name); });
  module.def("use_instruction_set", cpu::use_instruction_set);
}
