#include "gather.h"

#include <pybind11/stl.h>

#include <optional>
#include <string_view>
#include <vector>

#include "arithmetic.h"
#include "overlap.h"
#include "table.h"

namespace py = pybind11;

namespace gradnorm {
namespace {

py::bytes to_bytes(const std::vector<Row>& rows) {
  return {reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(Row)};
}

std::optional<DType> float_dtype(DLDataType type) {
  if (type.lanes != 1) return {};
  if (type.code == kDLBfloat && type.bits == 16) return DType::bf16;
  if (type.code != kDLFloat) return {};
  if (type.bits == 16) return DType::f16;
  if (type.bits == 32) return DType::f32;
  if (type.bits == 64) return DType::f64;
  return {};
}

bool is_row_major(const DLTensor& view) {
  int64_t expected = 1;
  for (int dim = view.ndim - 1; dim >= 0; --dim) {
    if (view.shape[dim] != 1 && view.strides[dim] != expected) return false;
    expected *= view.shape[dim];
  }
  return true;
}

// Whether the elements fill one block of memory in some order, as a transposed tensor's do.
bool is_dense(const DLTensor& view, int64_t count) {
  for (int64_t covered = 1; covered < count;) {
    int dim = 0;
    while (dim < view.ndim && (view.shape[dim] == 1 || view.strides[dim] != covered)) ++dim;
    if (dim == view.ndim) return false;
    covered *= view.shape[dim];
  }
  return true;
}

Table& table_on(DLDevice device, std::vector<Table>& tables, size_t most_rows) {
  for (Table& table : tables) {
    if (table.device.device_id == device.device_id) return table;
  }
  tables.push_back({device, {}});
  tables.back().rows.reserve(most_rows);
  return tables.back();
}

// Returns the tables, the slots of the tensors that fit none, and the number of Nones.
// With `as_bytes` a row is the bytes of a row-major tensor of any dtype.
py::tuple tabulate(const TensorList& tensors, std::optional<std::string_view> counted,
                   bool as_bytes) {
  const size_t count = tensors.size();
  if (count > kMaxTensors) throw py::value_error("too many tensors for one table");
  if (counted && counted->size() != count) throw py::value_error("need one flag a tensor");
  std::vector<Table> tables;
  py::list fallback;
  size_t missing = 0;
  for (uint32_t slot = 0; slot < count; ++slot) {
    tensors.prefetch_ahead(slot);
    const TensorRef item = tensors[slot];
    DLTensor view;
    Row row;
    DType dtype = DType::f32;
    if (item.object == Py_None) {
      ++missing;
      continue;
    }
    if (!describe(tensors.reader(), item, as_bytes, view, row, dtype)) {
      fallback.append(slot);
      continue;
    }
    table_on(view.device, tables, count - slot)
        .append(row, slot, dtype, !counted || (*counted)[slot]);
  }
  return py::make_tuple(std::move(tables), fallback, missing);
}

// Whether `master` is in fp32, and has each element where `weight` has it, on the same device.
bool lines_up(const DLTensor& master, const DLTensor& weight) {
  const int device = master.device.device_type == kDLCPU ? -1 : master.device.device_id;
  if (!master.data || device != weight.device.device_id) return false;
  if (float_dtype(master.dtype) != DType::f32 || master.ndim != weight.ndim) return false;
  for (int dim = 0; dim < master.ndim; ++dim) {
    if (master.shape[dim] != weight.shape[dim]) return false;
    if (master.shape[dim] > 1 && master.strides[dim] != weight.strides[dim]) return false;
  }
  return true;
}

// Returns tables of half-precision weights, their masters' addresses by slot, and the slots of the
// pairs that fit no table.
py::tuple tabulate_pairs(const TensorList& weights, const py::list& masters) {
  const size_t count = weights.size();
  if (count > kMaxTensors) throw py::value_error("too many tensors for one table");
  std::vector<Table> tables;
  std::vector<char*> addresses(count);
  py::list fallback;
  for (uint32_t slot = 0; slot < count; ++slot) {
    DLTensor weight, master;
    Row row;
    DType dtype;
    if (describe(weights.reader(), weights[slot], false, weight, row, dtype) && row.bytes &&
        item_size(dtype) == 2 && weights.reader().view({masters[slot].ptr(), nullptr}, master) &&
        lines_up(master, weight)) {
      addresses[slot] = static_cast<char*>(master.data) + master.byte_offset;
      table_on(weight.device, tables, count - slot).append(row, slot, dtype, true);
    } else {
      fallback.append(slot);
    }
  }
  const py::bytes by_slot(reinterpret_cast<const char*>(addresses.data()), count * sizeof(char*));
  return py::make_tuple(std::move(tables), by_slot, fallback);
}

}  // namespace

bool describe(const Reader& reader, TensorRef item, bool as_bytes, DLTensor& view, Row& row,
              DType& dtype) {
  if (!is_plain(item) || !reader.view(item, view)) return false;
  DLDevice& device = view.device;
  if (device.device_type == kDLCPU) {
    device.device_id = -1;
  } else if (device.device_type != kDLCUDA && device.device_type != kDLROCM) {
    return false;
  }
  int64_t count = 1;
  for (int dim = 0; dim < view.ndim; ++dim) count *= view.shape[dim];
  const int64_t size = view.dtype.bits * view.dtype.lanes / 8;
  row.data = static_cast<char*>(view.data) + view.byte_offset;
  row.bytes = count * size;
  if (count && !view.data) return false;
  if (as_bytes) return !count || is_row_major(view);
  const auto known = float_dtype(view.dtype);
  if (!known || reinterpret_cast<uintptr_t>(row.data) & (size - 1)) return false;
  dtype = *known;
  return is_row_major(view) || is_dense(view, count);
}

// Returns each tensor's address and size as the bytes of two int64, or None if no kernel takes it.
static py::list memories_of(const TensorList& list) {
  py::list memories(list.size());
  for (size_t at = 0; at < list.size(); ++at) {
    list.prefetch_ahead(at);
    DLTensor view;
    Row row;
    DType dtype;
    memories[at] = py::none();
    if (!describe(list.reader(), list[at], false, view, row, dtype) || !row.bytes) continue;
    const int64_t words[] = {reinterpret_cast<intptr_t>(row.data), int64_t(row.bytes)};
    memories[at] = py::bytes(reinterpret_cast<const char*>(words), sizeof words);
  }
  return memories;
}

void bind_gather(py::module_& module) {
  module.attr("CHUNK_BYTES") = kChunkBytes;
  module.attr("MAX_TENSORS") = kMaxTensors;
  module.attr("ROW_WORDS") = sizeof(Row) / 8;
  module.attr("SLOT_BITS") = kSlotBits;
  py::class_<Table>(module, "Table")
      .def_property_readonly("index", [](const Table& table) { return table.device.device_id; })
      .def_readonly("chunks", &Table::chunks)
      .def_readonly("has_fp64", &Table::has_fp64)
      .def_readonly("has_fp16", &Table::has_fp16)
      .def("__len__", [](const Table& table) { return table.rows.size(); })
      .def("rows", [](const Table& table) { return to_bytes(table.rows); })
      .def("slots",
           [](const Table& table) {
             std::vector<uint32_t> slots;
             for (const Row& row : table.rows) slots.push_back(row.slot());
             return slots;
           })
      .def("spans",
           [](const Table& table) {
             std::vector<std::pair<uintptr_t, uintptr_t>> spans;
             for (const Row& row : table.rows) {
               const auto start = reinterpret_cast<uintptr_t>(row.data);
               spans.emplace_back(start, start + row.bytes);
             }
             return spans;
           })
      .def("scratch_size",
           [](const Table& table, bool per_tensor) {
             return Norms::scratch_size({table.rows.data(), int(table.rows.size())}, per_tensor);
           })
      .def("stream", [](const Table& table) { return current_stream(table.device); })
      .def("disjoint", [](const Table& table) {
        Table result = table;
        result.chunks = remove_overlap(result.rows);
        return result;
      });
  module.def("current_stream",
             [](int index) { return current_stream({index < 0 ? kDLCPU : kDLCUDA, index}); });
  module.def("memories_of", memories_of);
  module.def("tabulate", tabulate);
  module.def("tabulate_pairs", tabulate_pairs);
}

}  // namespace gradnorm
