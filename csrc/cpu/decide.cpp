// Join, decide and restore on the CPU, and the constants that Python and Triton share with them.
#include <cstring>

#include "../bind_decide.h"
#include "../restore.h"
#include "../rules.h"

namespace gradnorm::cpu {

void bind_decide(pybind11::module_& module) {
  bind_struct_kernel(module, "pack", +[](const PackArguments& in, int) { pack(in, OneThread{}); });
  bind_struct_kernel(
      module, "unpack", +[](const UnpackArguments& in, int) { unpack(in, OneThread{}); });
  bind_struct_kernel(
      module, "decide", +[](const DecideArguments& in, int) { decide(in, OneThread{}); });
  bind_struct_kernel(
      module, "rules", +[](const RulesArguments& in, int) {
        for (int64_t row = 0; row < in.count; ++row) rules(in, row, OneThread{});
      });
  bind_struct_kernel(
      module, "restore", +[](const RestoreArguments& in, int) {
        const bool restores = in.skipped && *in.skipped;
        for (int64_t at = 0; at < in.count; ++at) {
          const SavedSpan& span = in.spans[at];
          if (in.skipped && !restores && span.width) {
            keep_sound_values(span, 0, 1);
          } else {
            memcpy(restores ? span.live : span.saved, restores ? span.saved : span.live,
                   span.bytes);
          }
        }
      });
  module.def("read_header", [](uintptr_t address) {
    const auto* header = reinterpret_cast<const double*>(address);
    return pybind11::make_tuple(int(status_of(header)), header[kFailed], header[kHasFp64] != 0,
                                header[kHasAny] != 0);
  });
  module.attr("HEADER_SIZE") = int(kHeaderSize);
  module.attr("HISTORY_COLUMNS") = int(kHistoryColumns);
  module.attr("IDLE_STEPS") = kIdleSteps;
  module.attr("HEAVY_COEFFICIENT") = kHeavyCoefficient;
}

}  // namespace gradnorm::cpu
