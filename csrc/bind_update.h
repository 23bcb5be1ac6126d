// The Python binding of the update kernel, the same for the CPU and CUDA.
#pragma once

#include <pybind11/pybind11.h>

#include <string_view>

#include "update.h"

namespace gradnorm {

// `context` is the stream or the thread count, and integers are addresses, as in bind_kernels.h.
template <class Context>
void bind_update(pybind11::module_& module,
                 void (*update)(UpdateRows, Clip, AdvancedRow*, Context)) {
  module.def(
      "update",
      [=](std::string_view rows, uintptr_t factors, uintptr_t skipped, bool writes_back,
          uintptr_t scratch, uintptr_t context) {
        if (!scratch) throw pybind11::value_error("real parameters under a fake mode");
        const Clip clip{reinterpret_cast<const double*>(factors),
                        reinterpret_cast<const bool*>(skipped), writes_back};
        const UpdateRows table{reinterpret_cast<const UpdateRow*>(rows.data()),
                               int(rows.size() / sizeof(UpdateRow))};
        update(table, clip, reinterpret_cast<AdvancedRow*>(scratch), Context(context));
      },
      pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace gradnorm
