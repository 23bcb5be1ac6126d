// Stage 1, gather: from Python tensors to one table for each device.
#pragma once

#include <pybind11/pybind11.h>

namespace gradnorm {

void bind_gather(pybind11::module_& module);

}  // namespace gradnorm
