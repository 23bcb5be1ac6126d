// Gather for the stage update: from an optimizer's tensors to one table for each device.
#pragma once

#include <pybind11/pybind11.h>

namespace gradnorm {

void bind_gather_update(pybind11::module_& module);

}  // namespace gradnorm
