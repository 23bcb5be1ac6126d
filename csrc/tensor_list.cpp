#include "tensor_list.h"

#include <atomic>
#include <string>

namespace py = pybind11;

namespace gradnorm {
namespace {

std::atomic<const Reader*> reader_in_use = &dlpack_reader;

// These are set at import and kept for the life of the process.
PyTypeObject* tensor_type;
PyTypeObject* parameter_type;
PyObject* grad_name;
PyObject* version_name;

size_t checked(const TensorList& list, Py_ssize_t index) {
  const size_t position = index < 0 ? index + list.size() : index;
  if (position >= list.size()) throw py::index_error("list index out of range");
  return position;
}

TensorList gradients_of(const py::tuple& parameters) {
  TensorList gradients;
  gradients.reserve(parameters.size());
  GradientFinder find(gradients.reader());
  IdentitySet seen(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    prefetch_ahead(gradients.reader(), parameters, i, true);
    gradients.adopt(gradient_once(parameters, i, find, seen));
  }
  return gradients;
}

// Returns -1 for None, and for an inference tensor, which counts no writes.
py::object version_at(const TensorList& list, size_t position) {
  const TensorRef item = list[position];
  if (!item.object) return py::int_(list.reader().version_of(item.impl));
  if (item.object == Py_None) return py::int_(-1);
  return py::getattr(item.object, version_name, py::int_(-1));
}

py::list versions_of(const TensorList& list) {
  py::list versions(list.size());
  for (size_t at = 0; at < list.size(); ++at) versions[at] = version_at(list, at);
  return versions;
}

py::set types_of(const TensorList& list) {
  py::set types;
  PyTypeObject* last = nullptr;
  for (size_t position = 0; position < list.size(); ++position) {
    PyTypeObject* type = list[position].object ? Py_TYPE(list[position].object) : tensor_type;
    if (type != last) types.add(py::handle(reinterpret_cast<PyObject*>(last = type)));
  }
  return types;
}

}  // namespace

bool is_plain(PyObject* item) {
  return Py_TYPE(item) == tensor_type || Py_TYPE(item) == parameter_type;
}

bool is_tensor(PyObject* item) { return PyObject_TypeCheck(item, tensor_type); }

TensorList::TensorList() : reader_(reader_in_use.load(std::memory_order_relaxed)) {}

TensorList::TensorList(const py::iterable& items) : TensorList() {
  const py::tuple fixed(items);  // another thread could change a list
  reserve(fixed.size());
  for (const py::handle item : fixed) adopt({item.inc_ref().ptr(), nullptr});
}

TensorList::~TensorList() {
  for (const TensorRef item : items_) release(item);
}

void TensorList::release(TensorRef item) const {
  if (!item.object) return reader_->release(item.impl);
  Py_DECREF(item.object);
}

py::handle TensorList::object(size_t position) {
  if (!items_[position].object) {
    const auto made = py::reinterpret_steal<py::object>(reader_->object_of(items_[position].impl));
    if (!made) throw py::error_already_set();
    replace(position, made);
  }
  return items_[position].object;
}

void TensorList::replace(size_t position, py::handle object) {
  release(std::exchange(items_[position], {object.inc_ref().ptr(), nullptr}));
}

void TensorList::bump_versions() const {
  if (!reader_->bump_versions(items_.data(), items_.size())) throw py::error_already_set();
}

// A subclass such as DTensor has torch's own `grad`, unless it redefines that or sees every call.
GradientFinder::Kind GradientFinder::kind_of(PyTypeObject* type) {
  if (!PyType_IsSubtype(type, tensor_type)) return Kind::no_tensor;
  const auto as_in_parameter = [&](const char* name) {
    const auto member = [&](PyTypeObject* of) -> py::object {
      return py::handle(reinterpret_cast<PyObject*>(of)).attr(name);
    };
    return member(type).is(member(parameter_type));
  };
  const bool is_usual = type->tp_getattro == parameter_type->tp_getattro &&
                        as_in_parameter("grad") && as_in_parameter("__torch_function__");
  return is_usual ? Kind::torchs_grad : Kind::own_grad;
}

TensorRef GradientFinder::operator()(PyObject* item) {
  Kind kind = Kind::torchs_grad;
  if (!is_plain(item)) {
    if (Py_TYPE(item) != last_type_) last_kind_ = kind_of(Py_TYPE(item));
    last_type_ = Py_TYPE(item);
    kind = last_kind_;
  }
  if (kind == Kind::no_tensor) return {Py_NewRef(item), nullptr};
  TensorRef gradient = kind == Kind::torchs_grad ? reader_.gradient_of(item) : TensorRef{};
  if (gradient.object || gradient.impl) return gradient;
  if (PyErr_Occurred() || !(gradient.object = PyObject_GetAttr(item, grad_name))) {
    throw py::error_already_set();
  }
  return gradient;
}

void bind_tensor_list(py::module_& module) {
  set_up_dlpack_reader();
  const auto torch = py::module_::import("torch");
  const auto kept = [](py::object type) {
    return reinterpret_cast<PyTypeObject*>(type.release().ptr());
  };
  tensor_type = kept(torch.attr("Tensor"));
  parameter_type = kept(torch.attr("nn").attr("Parameter"));
  grad_name = PyUnicode_InternFromString("grad");
  version_name = PyUnicode_InternFromString("_version");

  py::class_<TensorList>(module, "TensorList")
      .def(py::init<const py::iterable&>())
      .def("__len__", &TensorList::size)
      .def("__getitem__",
           [](TensorList& list, Py_ssize_t index) { return list.object(checked(list, index)); })
      .def("__setitem__", [](TensorList& list, Py_ssize_t index,
                             py::handle object) { list.replace(checked(list, index), object); })
      .def("__iter__",
           [](TensorList& list) {
             py::list objects(list.size());
             for (size_t at = 0; at < list.size(); ++at) objects[at] = list.object(at);
             return py::iter(objects);
           })
      .def("last_version",
           [](const TensorList& list) { return version_at(list, checked(list, -1)); })
      .def("present", [](const TensorList& list) {
        std::string flags(list.size(), 0);
        for (size_t at = 0; at < list.size(); ++at) flags[at] = list[at].object != Py_None;
        return py::bytes(flags);
      });
  py::implicitly_convertible<py::list, TensorList>();
  py::implicitly_convertible<py::tuple, TensorList>();
  module.def("gradients_of", gradients_of);
  module.def("types_of", types_of);
  module.def("versions_of", versions_of);
  module.def("bump_versions", &TensorList::bump_versions);
  module.def("has_linked_reader", [] { return reader_in_use != &dlpack_reader; });
  module.def("use_reader", [](uintptr_t address) {
    reader_in_use = address ? reinterpret_cast<const Reader*>(address) : &dlpack_reader;
  });
}

}  // namespace gradnorm
