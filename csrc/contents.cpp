// Tells, at a few nanoseconds an item, whether a model or an optimizer still holds the same
// objects.
#include <pybind11/pybind11.h>

namespace py = pybind11;

namespace gradnorm {
namespace {

// Calls visit for each item of each list or tuple, and each value of each dict, while it holds.
template <class Visit>
bool all_contents(const py::list& containers, Visit visit) {
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(containers.ptr()); ++i) {
    PyObject* container = PyList_GET_ITEM(containers.ptr(), i);
#ifdef Py_GIL_DISABLED
    // Another thread could resize the user's container and free its items, so a copy is read.
    const auto copy =
        py::reinterpret_steal<py::object>(PyDict_Check(container)   ? PyDict_Values(container)
                                          : PyList_Check(container) ? PyList_AsTuple(container)
                                                                    : Py_NewRef(container));
    if (!(container = copy.ptr())) throw py::error_already_set();
#endif
    if (PyDict_Check(container)) {
      PyObject* value;
      for (Py_ssize_t at = 0; PyDict_Next(container, &at, nullptr, &value);) {
        if (!visit(value)) return false;
      }
    } else if (PyList_Check(container) || PyTuple_Check(container)) {
      PyObject** items = PySequence_Fast_ITEMS(container);
      for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(container); ++at) {
        if (!visit(items[at])) return false;
      }
    } else {
      throw py::type_error("expected a list, a tuple or a dict");
    }
  }
  return true;
}

}  // namespace

void bind_contents(py::module_& module) {
  module.def("contents_of", [](const py::list& containers) {
    py::list contents;
    all_contents(containers,
                 [&](PyObject* item) { return contents.append(py::handle(item)), true; });
    return py::tuple(contents);
  });
  module.def("has_contents", [](const py::list& containers, const py::tuple& contents) {
    PyObject** next = PySequence_Fast_ITEMS(contents.ptr());
    PyObject** const end = next + contents.size();
    return all_contents(containers,
                        [&](PyObject* item) { return next != end && *next++ == item; }) &&
           next == end;
  });
}

}  // namespace gradnorm
