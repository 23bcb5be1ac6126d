// Nothing is kept from step to step, since users replace parameters' memory and optimizers' state.
#include "gather_update.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <vector>

#include "gather.h"
#include "overlap.h"
#include "shard_reader.h"
#include "update.h"

namespace py = pybind11;

namespace gradnorm {
namespace {

// These are set at import and kept for the life of the process.
PyObject* state_keys[kStates];
enum Key {
  kStep,
  kParams,
  kLr,
  kBetas,
  kEps,
  kWeightDecay,
  kMaximize,
  kPrecision,
  kAmsgrad,
  kDifferentiable,
  kDecoupled,
  kKeys
};
constexpr const char* kKeyNames[] = {"step",
                                     "params",
                                     "lr",
                                     "betas",
                                     "eps",
                                     "weight_decay",
                                     "maximize",
                                     "precision",
                                     "amsgrad",
                                     "differentiable",
                                     "decoupled_weight_decay"};
PyObject* keys[kKeys];

// The rows of one device. The caller holds their tensors, apart from the moved learning rates.
struct UpdateTable {
  DLDevice device;
  std::vector<UpdateRow> rows;
  std::vector<uint32_t> positions;  // of the rows in the caller's lists
  std::vector<py::object> moved;
  uint32_t chunks = 0;

  bool gradients_overlap() const {
    std::vector<Row> spans;
    spans.reserve(rows.size());
    for (const UpdateRow& row : rows) {
      if (row.elements)
        spans.push_back({row.gradient, row.elements * item_size(row.dtype()), 0, 0});
    }
    return has_overlap(spans);
  }

  // Returns the dtype, precision, first chunk and end chunk of each run of rows of one kind.
  std::vector<std::array<uint32_t, 4>> runs() const {
    std::vector<std::array<uint32_t, 4>> found;
    for (size_t at = 0; at < rows.size(); ++at) {
      const UpdateRow& row = rows[at];
      if (!at || row.kind() != rows[at - 1].kind()) {
        found.push_back({uint32_t(row.dtype()), uint32_t(row.precision()), row.first_chunk, 0});
      }
      found.back()[3] = row.end_chunk();
    }
    return found;
  }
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

// Finds parameters in an optimizer's state. A tensor's hash is Python code, so it is quicker to go
// through the whole dict once, and to find them by their addresses.
class StateFinder {
 public:
  explicit StateFinder(const py::dict& state)
      : state_(state), keys_(state.size()), values_(keys_.cells()) {
    for (const auto [key, value] : state) {
      keys_.insert(key.ptr());
      values_[keys_.cell_of(key.ptr())] = py::reinterpret_borrow<py::object>(value);
    }
  }
  py::object operator()(PyObject* parameter) const {
    const py::object& found = values_[keys_.cell_of(parameter)];
    return found ? found : look_up(state_.ptr(), parameter);
  }

 private:
  const py::dict& state_;
  IdentitySet keys_;
  std::vector<py::object> values_;
};

TensorRef borrowed(py::handle object) { return {object.ptr(), nullptr}; }

struct Described {
  const Reader& reader;
  DLTensor view;
  Row row;
  DType dtype;
  bool is_dense_float;

  // Returns whether the tensor is a plain one in memory, of any dtype and strides.
  bool read(TensorRef tensor) {
    row.bytes = -1;  // `describe` sets it for such a tensor, also where it then returns false
    is_dense_float = describe(reader, tensor, false, view, row, dtype);
    return row.bytes == 0 || (row.bytes > 0 && view.data);
  }
  bool holds(DType wanted) const { return is_dense_float && dtype == wanted; }
  bool holds(Stored stored, DType parameter_dtype) const {
    if (stored == Stored::uint8) return view.dtype.code == kDLUInt && view.dtype.bits == 8;
    return holds(stored == Stored::float32 ? DType::f32 : parameter_dtype);
  }
  // The bytes from the first element to the end of the last.
  int64_t extent() const {
    if (is_dense_float || !row.bytes) return row.bytes;
    int64_t last = 0;
    for (int dim = 0; dim < view.ndim; ++dim) last += (view.shape[dim] - 1) * view.strides[dim];
    return (last + 1) * view.dtype.bits / 8;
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

// A negative view's memory holds its values with the other sign, which DLPack does not tell.
bool is_negative_view(const Reader& reader, TensorRef tensor) {
  const int answer = reader.is_negative(tensor);
  if (answer < 0) throw py::error_already_set();
  return answer;
}

std::optional<Precision> precision_named(py::handle name) {
  for (uint32_t code = 0; PyUnicode_Check(name.ptr()) && code < std::size(kPrecisionNames);
       ++code) {
    if (!PyUnicode_CompareWithASCIIString(name.ptr(), kPrecisionNames[code]))
      return Precision(code);
  }
  return {};
}

// Reads a plain Python number that lies in [0, end).
bool read_number(py::handle item, double& number, double end = INFINITY) {
  if (!PyFloat_Check(item.ptr()) && !PyLong_CheckExact(item.ptr())) return false;
  number = PyFloat_AsDouble(item.ptr());
  if (number == -1) PyErr_Clear();  // an int may be too large
  return number >= 0 && number < end;
}

// A parameter group's hyperparameters.
struct Group {
  Settings settings{};
  Precision precision{};
  py::object lr_tensor{};  // only one that the host cannot read
  int lr_device = -2;      // its index; -2 where no kernel runs

  // Takes the forms that nearly all groups have, and returns false for any other. Python takes
  // microseconds for a group, and layer-wise decay makes hundreds.
  bool read_plain(const Reader& reader, PyObject* group, Precision by_default) {
    const auto item = [&](Key key) { return look_up(group, keys[key]); };
    const auto is = [&](Key key, PyObject* flag) { return item(key).ptr() == flag; };
    const py::object lr = item(kLr), betas = item(kBetas), name = item(kPrecision);
    const auto named = name.is_none() ? by_default : precision_named(name);
    settings.maximize = is(kMaximize, Py_True);
    if (!named || !(settings.maximize || is(kMaximize, Py_False))) return false;
    precision = *named;
    if (!is(kAmsgrad, Py_False) || !is(kDifferentiable, Py_False) || !is(kDecoupled, Py_True))
      return false;
    if (!PyTuple_CheckExact(betas.ptr()) && !PyList_CheckExact(betas.ptr())) return false;
    return PySequence_Fast_GET_SIZE(betas.ptr()) == 2 &&
           read_number(PySequence_Fast_GET_ITEM(betas.ptr(), 0), settings.beta1, 1) &&
           read_number(PySequence_Fast_GET_ITEM(betas.ptr(), 1), settings.beta2, 1) &&
           read_number(item(kEps), settings.eps) &&
           read_number(item(kWeightDecay), settings.weight_decay) &&
           (read_number(lr, settings.lr) || read_lr_tensor(reader, lr));
  }

  // Takes the `Settings` of backends/base.py, which Python has checked.
  void read_checked(const Reader& reader, const py::tuple& checked) {
    const auto number = [&](int at) { return checked[at].cast<double>(); };
    settings = {{0}, number(1), number(2), number(3), number(4), 0, 0, checked[5].cast<bool>()};
    precision = precision_named(checked[6]).value();
    const py::object lr = checked[0];
    if (PyFloat_Check(lr.ptr())) {
      settings.lr = number(0);
    } else if (!read_lr_tensor(reader, lr)) {
      lr_tensor = lr;
    }
  }

  bool read_lr_tensor(const Reader& reader, const py::object& tensor) {
    Described lr{reader};
    if (!lr.read(borrowed(tensor)) || !(lr.holds(DType::f32) || lr.holds(DType::f64))) return false;
    if (lr.view.ndim || is_negative_view(reader, borrowed(tensor))) return false;
    if (lr.view.device.device_id < 0) {
      settings.lr = Scalar{lr.row.data, lr.holds(DType::f64), 0}.read();
      settings.lr_bytes = 0;
    } else {
      settings.lr_address = lr.row.data, settings.lr_bytes = lr.row.bytes;
      lr_tensor = tensor, lr_device = lr.view.device.device_id;
    }
    return true;
  }
};

// The group of each parameter that has a gradient, by its position among those.
struct Groups {
  std::vector<Group> groups;
  std::vector<uint32_t> index_of;

  const Group& operator[](size_t position) const { return groups[index_of.at(position)]; }
  // Returns each group's learning rate as a double, or None if the host cannot read them all.
  py::object rates() const {
    std::vector<double> found;
    for (const Group& group : groups) {
      if (group.lr_tensor) return py::none();
      found.push_back(group.settings.lr);
    }
    return py::bytes(reinterpret_cast<const char*>(found.data()), found.size() * sizeof(double));
  }
  // Returns the fields of `Settings` in backends/base.py.
  py::tuple settings_of(size_t position) const {
    const auto& [settings, precision, lr_tensor, lr_device] = (*this)[position];
    return py::make_tuple(lr_tensor ? lr_tensor : py::float_(settings.lr), settings.beta1,
                          settings.beta2, settings.eps, settings.weight_decay,
                          bool(settings.maximize), kPrecisionNames[int(precision)]);
  }
};

// Returns the parameters that have a gradient, the gradients, the state of each, which is None
// before its first step, and their Groups. `check` reads each group that is not plain, or raises.
// It reads them all if there is no default precision.
py::tuple operands_of(const py::tuple& param_groups, const py::dict& state,
                      const py::object& default_precision, const py::function& check) {
  py::list parameters, stepped, states;
  TensorList gradients;
  Groups found{std::vector<Group>(param_groups.size()), {}};
  std::vector<size_t> ends;
  const std::optional<Precision> by_default = precision_named(default_precision);
  py::list rates;  // as tensors, each is a chain of pointers to ask for in good time
  for (const py::handle group : param_groups) rates.append(look_up(group.ptr(), keys[kLr]));
  const bool has_tensors = !rates.empty() && is_plain(PyList_GET_ITEM(rates.ptr(), 0));
  for (Group& group : found.groups) {
    if (has_tensors) prefetch_ahead(gradients.reader(), rates, ends.size(), false);
    const py::handle given = PyTuple_GET_ITEM(param_groups.ptr(), ends.size());
    if (!by_default || !group.read_plain(gradients.reader(), given.ptr(), *by_default)) {
      group.read_checked(gradients.reader(), check(given));
    }
    const py::object own = given[py::handle(keys[kParams])];
    if (PyList_SetSlice(parameters.ptr(), PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, own.ptr())) {
      throw py::error_already_set();
    }
    ends.push_back(parameters.size());
  }

  GradientFinder gradient_of(gradients.reader());
  const StateFinder state_of(state);
  gradients.reserve(parameters.size());
  for (size_t position = 0, index = 0; position < parameters.size(); ++position) {
    prefetch_ahead(gradients.reader(), parameters, position, true);
    const py::handle parameter = PyList_GET_ITEM(parameters.ptr(), position);
    const TensorRef gradient = gradient_of(parameter.ptr());
    if (gradient.object == Py_None) {
      Py_DECREF(Py_None);
      continue;
    }
    while (position >= ends[index]) ++index;
    found.index_of.push_back(index);
    gradients.adopt(gradient);
    stepped.append(parameter);
    states.append(state_of(parameter.ptr()));
  }
  return py::make_tuple(stepped, std::move(gradients), states, std::move(found));
}

// What a parameter's state holds, with None for what it lacks.
struct OwnState {
  py::object step;
  std::array<py::object, kStates> tensors;
};

// This is a loop of its own, in which the processor can wait for several dicts at once.
std::vector<OwnState> look_up_states(const py::list& states, const Groups& groups) {
  std::vector<OwnState> found(states.size());
  for (size_t position = 0; position < found.size(); ++position) {
    PyObject* own = PyList_GET_ITEM(states.ptr(), position);
    found[position].step = look_up(own, keys[kStep]);
    for (int state = 0; state < kStates; ++state) {
      if (stored_as(state, groups[position].precision) == Stored::absent) continue;
      found[position].tensors[state] = look_up(own, state_keys[state]);
    }
  }
  return found;
}

// The memory that each parameter's step writes, apart from its state.
class Written {
 public:
  void add(const Described& tensor, uint32_t position) {
    if (!tensor.row.bytes) return;
    spans_.push_back({tensor.row.data, tensor.extent(), 0, 0});
    positions_.push_back(position);
  }
  // Calls visit(position) for every parameter that shares memory with another.
  template <class Visit>
  void for_each_shared(Visit visit) const {
    uintptr_t end = 0;
    uint32_t furthest = 0;  // the span that reaches `end`
    for (const Start& start : by_address(spans_)) {
      if (start.address < end) visit(positions_[furthest]), visit(positions_[start.row]);
      if (start.address + spans_[start.row].bytes <= end) continue;
      end = start.address + spans_[start.row].bytes;
      furthest = start.row;
    }
  }

 private:
  std::vector<Row> spans_;
  std::vector<uint32_t> positions_;
};

struct Candidate {
  UpdateRow row{};
  DLDevice device{};
  bool taken = false;  // by a kernel
};

struct Operands {
  py::list parameters;
  TensorList* gradients;
  py::list weights;
  std::vector<OwnState> states;
  const Groups& groups;
  std::vector<uint32_t> shard_numbers;
  std::optional<TensorList> own_gradients{};

  // Puts local tensors in place of each parameter's DTensors, where all of them are laid out alike.
  // The caller's lists stay as they are, since Python deals with any parameter that is not taken.
  void unwrap(ShardReader shards) {
    for (size_t position = 0; position < states.size(); ++position) {
      const py::handle parameter = PyList_GET_ITEM(parameters.ptr(), position);
      const std::optional<uint32_t> number = shards.choose(parameter);
      if (!number) continue;
      const py::handle weight = PyList_GET_ITEM(weights.ptr(), position);
      const py::handle gradient = gradients->object(position);
      const auto is_present = [](py::handle item) { return item && !item.is_none(); };
      const auto fits = [&](py::handle item) { return !is_present(item) || shards.is_alike(item); };
      auto& state = states[position].tensors;
      if (!fits(gradient) || !fits(weight) || !std::all_of(state.begin(), state.end(), fits))
        continue;
      if (!own_gradients) {
        parameters = parameters.attr("copy")(), weights = weights.attr("copy")();
        gradients = &own_gradients.emplace(py::cast(gradients));
      }
      shard_numbers[position] = *number;
      parameters[position] = shards.local_of(parameter);
      gradients->replace(position, shards.local_of(gradient));
      if (is_present(weight)) weights[position] = shards.local_of(weight);
      for (py::object& item : state) {
        if (is_present(item)) item = shards.local_of(item);
      }
    }
  }

  // Fills the row, but for its place in a table. Returns whether the kernels can take it.
  bool describe_row(uint32_t position, uint32_t slot, Candidate& out, Written& written) const {
    prefetch_ahead(gradients->reader(), parameters, position, false);
    gradients->prefetch_ahead(position);
    prefetch_state(position);
    const auto item = [&](const py::list& list) {
      return borrowed(PyList_GET_ITEM(list.ptr(), position));
    };
    const Reader& reader = gradients->reader();
    const TensorRef gradient = (*gradients)[position];
    UpdateRow& row = out.row;
    Described parameter{reader}, weight{reader}, other{reader};
    if (!parameter.read(item(parameters))) return false;
    written.add(parameter, position);

    DType weight_dtype = DType::f16;
    if (item(weights).object != Py_None) {
      if (!weight.read(item(weights))) return false;
      written.add(weight, position);
      if (!weight.holds(DType::f16) && !weight.holds(DType::bf16)) return false;
      if (!parameter.holds(DType::f32) || !weight.lines_up_with(parameter)) return false;
      row.weight = weight.row.data;
      weight_dtype = weight.dtype;
    }

    if (!parameter.is_dense_float || parameter.dtype == DType::f16) return false;
    out.device = parameter.view.device;
    row.parameter = parameter.row.data;
    row.elements = parameter.row.bytes / item_size(parameter.dtype);

    const auto read_alike = [&](TensorRef tensor, Stored stored) {
      return other.read(tensor) && other.holds(stored, parameter.dtype) &&
             other.lines_up_with(parameter);
    };
    if (!read_alike(gradient, Stored::as_parameter)) return false;
    if (is_negative_view(reader, item(parameters)) || is_negative_view(reader, gradient))
      return false;
    row.gradient = other.row.data;

    const Group& group = groups[position];
    row.settings = group.settings;
    row.settings.shard = shard_numbers[position];
    const Precision own = parameter.dtype == DType::bf16 ? group.precision : Precision::nearest;
    for (int state = 0; state < kStates; ++state) {
      if (stored_as(state, own) == Stored::absent) continue;
      if (!read_alike(borrowed(states[position].tensors[state]), stored_as(state, own)))
        return false;
      row.state[state] = other.row.data;
    }

    if (!other.read(borrowed(states[position].step)) || !other.holds(DType::f32)) return false;
    if (other.row.bytes != 4 || other.view.device.device_id != out.device.device_id) return false;
    row.step = reinterpret_cast<float*>(other.row.data);
    row.tag = UpdateRow::make_tag(slot, parameter.dtype, weight_dtype, own);
    return slot < kMaxTensors;
  }

  // As prefetch_ahead in tensor_list.h, for tensors that are in no Python list.
  GRADNORM_INLINE void prefetch_state(size_t position) const {
    if (position + 6 >= states.size()) return;
    const auto ask = [&](py::handle far, py::handle nearer, py::handle nearest)
                         __attribute__((always_inline)) {
                           if (!far || !nearer || !nearest) return;  // a precision without it
                           __builtin_prefetch(far.ptr());
                           prefetch_impl(guess_impl(nearer.ptr()));
                           prefetch_part(gradients->reader(), borrowed(nearest), Part::storage);
                         };
    const OwnState* next = &states[position];
    ask(next[6].step, next[4].step, next[2].step);
    for (int state = 0; state < kStates; ++state) {
      ask(next[6].tensors[state], next[4].tensors[state], next[2].tensors[state]);
    }
  }
};

// Returns the tables, and in list order the positions of the parameters that fit none.
// `move(tensor, index)` copies a learning rate to a table's device.
py::tuple tabulate_updates(py::list parameters, TensorList& gradients, py::list states,
                           const Groups& groups, py::list weights,
                           std::optional<std::vector<uint32_t>> slots,
                           const std::map<uint32_t, uint32_t>& shard_numbers,
                           std::optional<py::tuple> dtensor_access, const py::function& move) {
  const size_t count = parameters.size();
  for (const size_t size : {gradients.size(), states.size(), groups.index_of.size(), weights.size(),
                            slots ? slots->size() : count}) {
    if (size != count) throw py::value_error("need one of each operand a parameter");
  }
  Operands operands{parameters, &gradients,
                    weights,    look_up_states(states, groups),
                    groups,     std::vector<uint32_t>(count)};
  for (const auto [position, number] : shard_numbers) operands.shard_numbers.at(position) = number;
  if (dtensor_access) operands.unwrap(ShardReader(*dtensor_access));
  std::vector<Candidate> candidates(count);
  Written written;
  for (uint32_t position = 0; position < count; ++position) {
    Candidate& each = candidates[position];
    each.taken = operands.describe_row(position, slots ? (*slots)[position] : 0, each, written);
  }
  // Parameters that share memory would race in a kernel, so they are stepped one at a time.
  written.for_each_shared([&](uint32_t position) { candidates[position].taken = false; });

  std::vector<uint32_t> taken, fallback;
  for (uint32_t position = 0; position < count; ++position) {
    (candidates[position].taken ? taken : fallback).push_back(position);
  }
  const auto by_kind = [&](uint32_t a, uint32_t b) {
    return candidates[a].row.kind() < candidates[b].row.kind();
  };
  if (!std::is_sorted(taken.begin(), taken.end(), by_kind))
    std::stable_sort(taken.begin(), taken.end(), by_kind);

  std::vector<UpdateTable> tables;
  std::map<std::pair<PyObject*, int>, Group> moved;  // by the learning rate and the device
  for (const uint32_t position : taken) {
    Candidate& each = candidates[position];
    auto table = std::find_if(tables.begin(), tables.end(), [&](const UpdateTable& other) {
      return other.device.device_id == each.device.device_id;
    });
    if (table == tables.end()) {
      table = tables.insert(table, UpdateTable{each.device, {}, {}, {}});
      table->rows.reserve(taken.size());
    }
    const Group& group = groups[position];
    if (const int index = each.device.device_id; group.lr_tensor && group.lr_device != index) {
      const auto [entry, is_new] = moved.try_emplace({group.lr_tensor.ptr(), index});
      Group& copy = entry->second;
      if (is_new && !copy.read_lr_tensor(gradients.reader(),
                                         table->moved.emplace_back(move(group.lr_tensor, index)))) {
        throw py::value_error("lr is a tensor that has no value; pass a number");
      }
      Settings& settings = each.row.settings;
      settings.lr_bytes = copy.settings.lr_bytes;
      if (settings.lr_bytes) {
        settings.lr_address = copy.settings.lr_address;
      } else {
        settings.lr = copy.settings.lr;
      }
    }
    each.row.first_chunk = table->chunks;
    table->chunks = each.row.end_chunk();
    table->rows.push_back(each.row);
    table->positions.push_back(position);
  }
  return py::make_tuple(std::move(tables), fallback);
}

// Returns update_state.h as {precision: {key: the name of a dtype, or None for the parameter's}}.
py::dict declared_state() {
  py::dict declared;
  for (uint32_t precision = 0; precision < std::size(kPrecisionNames); ++precision) {
    py::dict dtypes;
    for (int state = 0; state < kStates; ++state) {
      const Stored stored = stored_as(state, Precision(precision));
      if (stored == Stored::as_parameter) dtypes[kStateKeys[state]] = py::none();
      if (stored == Stored::float32) dtypes[kStateKeys[state]] = "float32";
      if (stored == Stored::uint8) dtypes[kStateKeys[state]] = "uint8";
    }
    declared[kPrecisionNames[precision]] = dtypes;
  }
  return declared;
}

}  // namespace

void bind_gather_update(py::module_& module) {
  for (int i = 0; i < kStates; ++i) state_keys[i] = PyUnicode_InternFromString(kStateKeys[i]);
  for (int i = 0; i < kKeys; ++i) keys[i] = PyUnicode_InternFromString(kKeyNames[i]);

  module.attr("CHUNK_ELEMENTS") = kChunkElements;
  module.attr("UPDATE_ROW_WORDS") = sizeof(UpdateRow) / 8;
  module.attr("UPDATE_STATE") = declared_state();
  py::class_<UpdateTable>(module, "UpdateTable")
      .def_property_readonly("index",
                             [](const UpdateTable& table) { return table.device.device_id; })
      .def("gradients_overlap", &UpdateTable::gradients_overlap)
      .def("runs", &UpdateTable::runs)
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
  py::class_<Groups>(module, "Groups")
      .def("settings_of", &Groups::settings_of)
      .def("rates", &Groups::rates);
  module.def("operands_of", operands_of);
  module.def("tabulate_updates", tabulate_updates);
}

}  // namespace gradnorm
