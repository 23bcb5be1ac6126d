// Nothing is kept from step to step, since users replace parameters' memory and optimizers' state.
#include "gather_update.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "gather.h"
#include "overlap.h"
#include "update.h"

namespace py = pybind11;

namespace gradnorm {
namespace {

// Set at import and kept for the life of the process.
PyObject* state_keys[3];
PyObject* is_neg;

// The rows of one device. They own nothing: the caller holds the tensors.
struct UpdateTable {
  DLDevice device;
  std::vector<UpdateRow> rows;
  std::vector<uint32_t> positions;  // of the rows in the caller's lists
  uint32_t chunks = 0;
};

py::object look_up(PyObject* dict, PyObject* key) {
  PyObject* value = nullptr;
#ifdef Py_GIL_DISABLED  // another thread could free a borrowed value
  if (PyDict_Check(dict)) PyDict_GetItemRef(dict, key, &value);
#else
  if (PyDict_Check(dict)) value = Py_XNewRef(PyDict_GetItemWithError(dict, key));
#endif
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return value ? py::reinterpret_steal<py::object>(value) : py::none();
}

// Five lists: the parameters that have a gradient, the gradients, and the exp_avg, exp_avg_sq and
// step of each, with None for what the state lacks.
py::tuple operands_of(const py::tuple& parameters, const py::dict& state) {
  py::list stepped, gradients, states, columns[3];
  for (size_t position = 0; position < parameters.size(); ++position) {
    prefetch_ahead(parameters, position);
    const py::handle parameter = PyTuple_GET_ITEM(parameters.ptr(), position);
    const auto gradient = py::reinterpret_steal<py::object>(gradient_of(parameter.ptr()));
    if (!gradient) throw py::error_already_set();
    if (gradient.is_none()) continue;
    stepped.append(parameter);
    gradients.append(gradient);
    states.append(look_up(state.ptr(), parameter.ptr()));
  }
  // In a loop of its own, where the processor can wait for several dicts at once.
  for (const py::handle own : states) {
    for (int i = 0; i < 3; ++i) columns[i].append(look_up(own.ptr(), state_keys[i]));
  }
  return py::make_tuple(stepped, gradients, columns[0], columns[1], columns[2]);
}

struct Described {
  DLTensor view;
  Row row;
  DType dtype;

  bool read(const py::list& tensors, size_t position) {
    return describe(PyList_GET_ITEM(tensors.ptr(), position), false, view, row, dtype);
  }
  // Whether the two have the same element at each offset, on one device.
  bool lines_up_with(const Described& other) const {
    if (view.device.device_id != other.view.device.device_id) return false;
    if (view.ndim != other.view.ndim) return false;
    for (int dim = 0; dim < view.ndim; ++dim) {
      if (view.shape[dim] != other.view.shape[dim]) return false;
      if (view.shape[dim] > 1 && view.strides[dim] != other.view.strides[dim]) return false;
    }
    return true;
  }
};

// Such a tensor's memory holds its values with the other sign, which DLPack does not tell.
bool is_negative_view(PyObject* tensor) {
  const auto answer = py::reinterpret_steal<py::object>(PyObject_CallOneArg(is_neg, tensor));
  if (!answer) throw py::error_already_set();
  return answer.ptr() == Py_True;
}

struct Operands {
  py::list parameters, gradients, exp_avgs, exp_avg_sqs, steps, weights;

  // Fills `row`, but for its place in the table, if the kernels can take this parameter.
  bool describe_row(size_t position, uint32_t slot, DLDevice& device, UpdateRow& row) const {
    for (const py::list* list : {&parameters, &gradients, &exp_avgs, &exp_avg_sqs, &steps}) {
      prefetch_ahead(*list, position);
    }
    Described parameter, other;
    if (!parameter.read(parameters, position) || parameter.dtype == DType::f16) return false;
    device = parameter.view.device;
    row.parameter = parameter.row.data;
    row.elements = parameter.row.bytes / item_size(parameter.dtype);

    const auto read_alike = [&](const py::list& tensors) {
      return other.read(tensors, position) && other.dtype == parameter.dtype &&
             other.lines_up_with(parameter);
    };
    if (!read_alike(gradients)) return false;
    for (const py::list* list : {&parameters, &gradients}) {
      if (is_negative_view(PyList_GET_ITEM(list->ptr(), position))) return false;
    }
    row.gradient = other.row.data;
    if (!read_alike(exp_avgs)) return false;
    row.exp_avg = other.row.data;
    if (!read_alike(exp_avg_sqs)) return false;
    row.exp_avg_sq = other.row.data;

    if (!other.read(steps, position) || other.dtype != DType::f32) return false;
    if (other.row.bytes != 4 || other.view.device.device_id != device.device_id) return false;
    row.step = reinterpret_cast<float*>(other.row.data);

    row.weight = nullptr;
    if (PyList_GET_ITEM(weights.ptr(), position) != Py_None) {
      if (parameter.dtype != DType::f32 || !other.read(weights, position)) return false;
      if (item_size(other.dtype) != 2 || !other.lines_up_with(parameter)) return false;
      row.weight = other.row.data;
    }
    row.tag = UpdateRow::make_tag(slot, parameter.dtype, other.dtype);
    return true;
  }
};

// Numbers the chunks. A parameter that shares memory with an earlier one would race with it, so it
// is moved to `fallback`, which is stepped one tensor at a time.
void finish(UpdateTable& table, std::vector<uint32_t>& fallback) {
  std::vector<Row> spans;
  spans.reserve(table.rows.size());
  for (const UpdateRow& row : table.rows) {
    spans.push_back({row.parameter, row.elements * item_size(row.dtype()), 0, 0});
  }
  std::vector<bool> shares(spans.size());
  uintptr_t end = 0;
  for (const Start& start : by_address(spans)) {
    shares[start.row] = start.address < end && spans[start.row].bytes;
    end = std::max<uintptr_t>(end, start.address + spans[start.row].bytes);
  }
  size_t kept = 0;
  for (size_t i = 0; i < spans.size(); ++i) {
    if (shares[i]) {
      fallback.push_back(table.positions[i]);
      continue;
    }
    table.rows[i].first_chunk = table.chunks;
    table.chunks = table.rows[i].end_chunk();
    table.rows[kept] = table.rows[i];
    table.positions[kept++] = table.positions[i];
  }
  table.rows.resize(kept);
  table.positions.resize(kept);
}

// Returns the tables, and the positions of the parameters that fit none.
py::tuple tabulate_updates(py::list parameters, py::list gradients, py::list exp_avgs,
                           py::list exp_avg_sqs, py::list steps, py::list weights,
                           std::optional<std::vector<uint32_t>> slots) {
  const size_t count = parameters.size();
  for (const size_t size : {gradients.size(), exp_avgs.size(), exp_avg_sqs.size(), steps.size(),
                            weights.size(), slots ? slots->size() : count}) {
    if (size != count) throw py::value_error("need one of each operand a parameter");
  }
  const Operands operands{parameters, gradients, exp_avgs, exp_avg_sqs, steps, weights};
  std::vector<UpdateTable> tables;
  std::vector<uint32_t> fallback;
  for (uint32_t position = 0; position < count; ++position) {
    const uint32_t slot = slots ? (*slots)[position] : 0;
    DLDevice device;
    UpdateRow row;
    if (slot >= kMaxTensors || !operands.describe_row(position, slot, device, row)) {
      fallback.push_back(position);
      continue;
    }
    auto table = std::find_if(tables.begin(), tables.end(), [&](const UpdateTable& other) {
      return other.device.device_id == device.device_id;
    });
    if (table == tables.end()) {
      table = tables.insert(table, UpdateTable{device, {}, {}});
      table->rows.reserve(count - position);
    }
    table->rows.push_back(row);
    table->positions.push_back(position);
  }
  for (UpdateTable& table : tables) finish(table, fallback);
  return py::make_tuple(std::move(tables), fallback);
}

}  // namespace

void bind_gather_update(py::module_& module) {
  using namespace py::literals;
  state_keys[0] = PyUnicode_InternFromString("exp_avg");
  state_keys[1] = PyUnicode_InternFromString("exp_avg_sq");
  state_keys[2] = PyUnicode_InternFromString("step");
  is_neg = py::object(py::module_::import("torch").attr("Tensor").attr("is_neg")).release().ptr();

  module.attr("CHUNK_ELEMENTS") = kChunkElements;
  module.attr("UPDATE_ROW_WORDS") = sizeof(UpdateRow) / 8;
  py::class_<UpdateTable>(module, "UpdateTable")
      .def_property_readonly("index",
                             [](const UpdateTable& table) { return table.device.device_id; })
      .def_readonly("chunks", &UpdateTable::chunks)
      .def("__len__", [](const UpdateTable& table) { return table.rows.size(); })
      .def("rows",
           [](const UpdateTable& table) {
             return py::bytes(reinterpret_cast<const char*>(table.rows.data()),
                              table.rows.size() * sizeof(UpdateRow));
           })
      .def("positions", [](const UpdateTable& table) { return table.positions; })
      .def("scratch_size",
           [](const UpdateTable& table) { return table.rows.size() * sizeof(AdvancedRow) / 8; })
      .def("stream", [](const UpdateTable& table) { return current_stream(table.device); });
  module.def("operands_of", operands_of, "parameters"_a, "state"_a);
  module.def("tabulate_updates", tabulate_updates, "parameters"_a, "gradients"_a, "exp_avgs"_a,
             "exp_avg_sqs"_a, "steps"_a, "weights"_a, "slots"_a);
}

}  // namespace gradnorm
