// Join and decide on the CPU, and the constants that Python and Triton share with them.
#include "../bind_decide.h"

namespace gradnorm::cpu {

void bind_decide(pybind11::module_& module) {
  bind_struct_kernel(module, "pack", +[](const PackArguments& in, int) { pack(in, OneThread{}); });
  bind_struct_kernel(
      module, "unpack", +[](const UnpackArguments& in, int) { unpack(in, OneThread{}); });
  bind_struct_kernel(
      module, "decide", +[](const DecideArguments& in, int) { decide(in, OneThread{}); });
  module.def("read_header", [](uintptr_t address) {
    const auto* header = reinterpret_cast<const double*>(address);
    return pybind11::make_tuple(int(status_of(header)), header[kFailed], header[kHasFp64] != 0,
                                header[kHasAny] != 0);
  });
  module.attr("HEADER_SIZE") = int(kHeaderSize);
  module.attr("HISTORY_COLUMNS") = int(kHistoryColumns);
  module.attr("HEAVY_COEFFICIENT") = kHeavyCoefficient;
}

}  // namespace gradnorm::cpu
