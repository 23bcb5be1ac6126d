// The reader for every torch: it asks Python for gradients, and DLPack's C API for their memory.
#include "tensor_list.h"

namespace py = pybind11;

namespace gradnorm {
namespace {

// These are set at import and kept for the life of the process.
const DLPackExchangeAPI* exchange;
PyObject* grad_property;
PyObject* is_neg;
PyObject* increment_version;

// Calls the property itself, which saves looking it up for every tensor.
TensorRef gradient_of(PyObject* tensor) {
  const auto type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  return {Py_TYPE(grad_property)->tp_descr_get(grad_property, tensor, type), nullptr};
}

bool view(TensorRef tensor, DLTensor& out) {
  if (exchange->dltensor_from_py_object_no_sync(tensor.object, &out) == 0) return true;
  PyErr_Clear();
  return false;
}

int is_negative(TensorRef tensor) {
  const auto answer = py::reinterpret_steal<py::object>(PyObject_CallOneArg(is_neg, tensor.object));
  return answer ? answer.ptr() == Py_True : -1;
}

bool bump_versions(const TensorRef* tensors, size_t count) {
  const auto is_present = [](TensorRef tensor) { return tensor.object != Py_None; };
  const auto listed = py::reinterpret_steal<py::object>(
      PyList_New(std::count_if(tensors, tensors + count, is_present)));
  if (!listed) return false;
  for (size_t at = 0, next = 0; at < count; ++at) {
    if (!is_present(tensors[at])) continue;
    PyList_SET_ITEM(listed.ptr(), next++, Py_NewRef(tensors[at].object));
  }
  return bool(
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(increment_version, listed.ptr())));
}

const void* address_of(TensorRef, Part) { return nullptr; }

}  // namespace

const Reader dlpack_reader{gradient_of, view,    is_negative, bump_versions,
                           address_of,  nullptr, nullptr,     nullptr};

uintptr_t current_stream(DLDevice device) {
  void* stream = nullptr;
  if (device.device_type != kDLCPU &&
      exchange->current_work_stream(device.device_type, device.device_id, &stream)) {
    throw py::error_already_set();
  }
  return reinterpret_cast<uintptr_t>(stream);
}

void set_up_dlpack_reader() {
  const auto kept = [](py::object object) { return object.release().ptr(); };
  const py::object tensor = py::module_::import("torch").attr("Tensor");
  exchange = py::capsule(tensor.attr("__dlpack_c_exchange_api__")).get_pointer<DLPackExchangeAPI>();
  if (exchange->header.version.major != DLPACK_MAJOR_VERSION) {
    throw py::import_error("this torch uses another major version of DLPack than gradnorm does");
  }
  grad_property = kept(tensor.attr("grad"));
  is_neg = kept(tensor.attr("is_neg"));
  increment_version = kept(py::module_::import("gradnorm.torch_private").attr("increment_version"));
}

}  // namespace gradnorm
