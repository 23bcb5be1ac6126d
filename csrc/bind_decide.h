// The Python bindings of the join and decide kernels, the same for the CPU and CUDA.
#pragma once

#include <pybind11/pybind11.h>

#include "decide.h"

namespace gradnorm {

// Writes each int and float of a nested tuple as one word.
inline void append_words(PyObject* tuple, uint64_t*& next, const uint64_t* end) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); ++i) {
    PyObject* item = PyTuple_GET_ITEM(tuple, i);
    if (PyTuple_Check(item)) {
      append_words(item, next, end);
    } else if (next == end) {
      throw pybind11::value_error("too many fields for this kernel");
    } else if (PyFloat_Check(item)) {
      const double value = PyFloat_AS_DOUBLE(item);
      memcpy(next++, &value, sizeof value);
    } else {
      *next++ = PyLong_AsUnsignedLongLongMask(item);
    }
  }
}

template <class Struct>
Struct struct_of(const pybind11::tuple& fields) {
  uint64_t words[sizeof(Struct) / 8], *next = words;
  append_words(fields.ptr(), next, std::end(words));
  if (PyErr_Occurred()) throw pybind11::error_already_set();
  if (next != std::end(words)) throw pybind11::value_error("too few fields for this kernel");
  Struct result;
  memcpy(&result, words, sizeof result);
  return result;
}

// `context` is the stream for CUDA. The CPU ignores it.
template <class Arguments, class Context>
void bind_struct_kernel(pybind11::module_& module, const char* name,
                        void (*kernel)(const Arguments&, Context)) {
  module.def(name, [kernel](const pybind11::tuple& fields, uintptr_t context) {
    kernel(struct_of<Arguments>(fields), Context(context));
  });
}

}  // namespace gradnorm
