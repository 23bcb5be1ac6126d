// How gather reads a tensor or its gradient. There are two readers: csrc/dlpack_reader.cpp works
// with every torch, and linked.cpp is compiled for one.
#pragma once

#include <Python.h>
#include <dlpack.h>

namespace gradnorm {

// A tensor, or whatever else a caller has listed. Exactly one of the two is set.
struct TensorRef {
  PyObject* object;
  void* impl;  // a gradient that has no Python object yet, and so is of no subclass
};

// The objects that hang on a tensor. Each of the last three is found through the one before it.
enum class Part { storage, autograd, gradient, gradient_storage };

// Every function needs the GIL, and none throws.
struct Reader {
  // Returns a new reference to the gradient of a tensor whose `grad` is torch's own. It returns
  // neither field if it has set a Python error, or if Python's own `grad` should be asked.
  TensorRef (*gradient_of)(PyObject* tensor);
  // Returns false for a tensor that has no plain storage, such as a sparse or a meta one.
  bool (*view)(TensorRef tensor, DLTensor& out);
  // Whether the memory holds the values with the other sign. -1 means a Python error.
  int (*is_negative)(TensorRef tensor);
  // Tells autograd of a write to each tensor, and passes None over. False means a Python error.
  bool (*bump_versions)(const TensorRef* tensors, size_t count);
  // Where a part of a Tensor or a Parameter lies, to prefetch it. Null means that it has none, or
  // that the reader cannot tell.
  const void* (*address_of)(TensorRef tensor, Part part);
  // These take an `impl`, so a reader that returns none leaves them null.
  PyObject* (*object_of)(void* impl);
  void (*release)(void* impl);
  int64_t (*version_of)(void* impl);  // -1 if it has none
};

}  // namespace gradnorm
