// Stage 1, gather: from Python tensors to one table for each device.
#pragma once

#include <dlpack.h>
#include <pybind11/pybind11.h>

#include <bit>
#include <vector>

#include "table.h"

namespace gradnorm {

// The rows of one device. They own nothing: the caller holds the tensors.
struct Table {
  DLDevice device{};
  std::vector<Row> rows;
  uint32_t chunks = 0;
  bool has_fp64 = false, has_fp16 = false;
  // The norms of the first chunks, where gather_one.cpp has measured them. Another thread fills it.
  alignas(64) std::vector<double> early;

  void append(Row row, uint32_t slot, DType dtype, bool counted) {
    has_fp64 |= dtype == DType::f64;
    has_fp16 |= dtype == DType::f16;
    if (!row.bytes) return;
    row.first_chunk = chunks;
    row.tag = Row::make_tag(slot, dtype, counted);
    chunks = row.end_chunk();
    rows.push_back(row);
  }
};

class IdentitySet {
 public:
  explicit IdentitySet(size_t count)
      : cells_(std::bit_ceil(2 * count + 2)), shift_(std::countl_zero(cells_.size()) + 1) {}

  bool insert(PyObject* item) {
    size_t at = reinterpret_cast<uint64_t>(item) * 0x9e3779b97f4a7c15 >> shift_;
    for (; cells_[at]; at = (at + 1) & (cells_.size() - 1)) {
      if (cells_[at] == item) return false;
    }
    cells_[at] = item;
    return true;
  }

 private:
  std::vector<PyObject*> cells_;
  int shift_;
};

// Tensors' objects have left the cache, and waiting for them is much of the host's time. This
// asks for the items of a list or tuple that come soon after `position`, and for what their first
// field points to, which in a tensor is its TensorImpl. A wrong guess only wastes a prefetch.
// It must be inlined, or GCC drops the call as one that does nothing.
GRADNORM_INLINE void prefetch_ahead(const pybind11::handle items, Py_ssize_t position) {
  if (position + 8 >= PySequence_Fast_GET_SIZE(items.ptr())) return;
  __builtin_prefetch(PySequence_Fast_GET_ITEM(items.ptr(), position + 8));
  PyObject* soon = PySequence_Fast_GET_ITEM(items.ptr(), position + 4);
  if (size_t(Py_TYPE(soon)->tp_basicsize) < sizeof(PyObject) + sizeof(uintptr_t)) return;
  const uintptr_t field = *reinterpret_cast<const uintptr_t*>(soon + 1);
  for (int at = 0; at < 256; at += 64) __builtin_prefetch(reinterpret_cast<void*>(field + at));
}

// Subclasses may redefine any operation, so only Tensor and Parameter themselves reach a kernel.
bool is_plain(PyObject* item);

// A new reference to the gradient, which is None for a parameter that `seen` already has. Anything
// that is not a tensor is passed on, so that gather can refuse it by its position.
PyObject* gradient_once(PyObject* item, IdentitySet& seen);

// A new reference to `tensor.grad`, or null with a Python error set.
PyObject* gradient_of(PyObject* tensor);

// Fills `view`, and `row` but for its place in the table, if the kernels can take this tensor.
// The CPU's device_id is -1. With `as_bytes` any dtype is taken, but only in row-major order.
bool describe(PyObject* item, bool as_bytes, DLTensor& view, Row& row, DType& dtype);

uintptr_t current_stream(DLDevice device);

void bind_gather(pybind11::module_& module);
void bind_gather_one(pybind11::module_& module);

}  // namespace gradnorm
