// Stage 1, gather: from Python tensors to one table for each device.
#pragma once

#include <dlpack.h>
#include <pybind11/pybind11.h>

#include "table.h"

namespace gradnorm {

// A new reference to `tensor.grad`, or null with a Python error set.
PyObject* gradient_of(PyObject* tensor);

// Fills `view`, and `row` but for its place in the table, if the kernels can take this tensor.
// The CPU's device_id is -1. With `as_bytes` any dtype is taken, but only in row-major order.
bool describe(PyObject* item, bool as_bytes, DLTensor& view, Row& row, DType& dtype);

uintptr_t current_stream(DLDevice device);

void bind_gather(pybind11::module_& module);

}  // namespace gradnorm
