// Tells, at a few nanoseconds an item, whether a model or an optimizer still holds the same
// objects.
#include <pybind11/pybind11.h>

namespace py = pybind11;

namespace gradnorm {
namespace {

// Calls visit for each item of a list or a tuple, or for each key of a dict and perhaps its value,
// while it holds. The end is visited too, so that an item cannot move to the next container unseen.
template <class Visit>
bool all_items(PyObject* container, bool with_values, Visit visit) {
#ifdef Py_GIL_DISABLED
  // Another thread could resize the user's container and free its items, so a copy is read.
  const auto copy =
      py::reinterpret_steal<py::object>(PyDict_Check(container)   ? PyDict_Copy(container)
                                        : PyList_Check(container) ? PyList_AsTuple(container)
                                                                  : Py_NewRef(container));
  if (!(container = copy.ptr())) throw py::error_already_set();
#endif
  if (PyDict_Check(container)) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(container, &at, &key, &value);) {
      if (!visit(key) || (with_values && !visit(value))) return false;
    }
  } else if (PyList_Check(container) || PyTuple_Check(container)) {
    PyObject** items = PySequence_Fast_ITEMS(container);
    for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(container); ++at) {
      if (!visit(items[at])) return false;
    }
  }
  return visit(Py_Ellipsis);
}

PyObject* module_members[3];  // the names of a module's dicts of parameters, children and buffers

// A container is a list, a tuple, or the `vars` of a module. The dicts in those
// are looked up each time,
// since modules replace them. Buffers count by name alone, since forward passes replace them.
template <class Visit>
bool all_contents(const py::list& containers, Visit visit) {
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(containers.ptr()); ++i) {
    PyObject* container = PyList_GET_ITEM(containers.ptr(), i);
    if (!PyDict_Check(container)) {
      if (!all_items(container, true, visit)) return false;
      continue;
    }
    for (PyObject* name : module_members) {
      const auto held = py::reinterpret_borrow<py::object>(PyDict_GetItem(container, name));
      if (held && !all_items(held.ptr(), name != module_members[2], visit)) return false;
    }
  }
  return true;
}

}  // namespace

void bind_contents(py::module_& module) {
  const py::tuple names = py::module_::import("gradnorm.torch_private").attr("MODULE_MEMBERS");
  for (int at = 0; at < 3; ++at) module_members[at] = py::object(names[at]).release().ptr();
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
