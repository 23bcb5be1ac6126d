// The reader that is linked to one build of torch. A gradient that comes fresh from backward has no
// Python object, and making one costs more than all else that gather does, so this makes none.
#include <ATen/DLConvertor.h>
#include <torch/csrc/autograd/python_variable.h>

#include "interface.h"
#include "operators.h"

namespace gradnorm {
namespace {

using Impl = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

c10::TensorImpl* impl_of(TensorRef tensor) {
  return tensor.object ? THPVariable_Unpack(tensor.object).unsafeGetTensorImpl()
                       : static_cast<c10::TensorImpl*>(tensor.impl);
}

// An at::Tensor that leaves the reference count alone. It is lent as a constant, since a callee
// that moved from it would take a reference that it does not own.
class Borrowed {
 public:
  explicit Borrowed(c10::TensorImpl* impl) : tensor_(Impl::reclaim(impl)) {}
  ~Borrowed() { tensor_.unsafeReleaseTensorImpl(); }
  const at::Tensor& operator*() const { return tensor_; }

 private:
  at::Tensor tensor_;
};

TensorRef gradient_of(PyObject* tensor) {
  const at::Tensor& parameter = THPVariable_Unpack(tensor);
  const at::Tensor& gradient = parameter.unsafeGetTensorImpl()->grad();
  if (!gradient.defined()) {
    // Python warns if the tensor is no leaf, and so will never have a gradient.
    return parameter.is_leaf() ? TensorRef{Py_NewRef(Py_None), nullptr} : TensorRef{};
  }
  if (gradient.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj()) {
    return {THPVariable_Wrap(gradient), nullptr};
  }
  return {nullptr, at::Tensor(gradient).unsafeReleaseTensorImpl()};
}

// This is the function behind DLPack's exchange API, so both readers describe tensors alike.
bool view(TensorRef tensor, DLTensor& out) try {
  at::toDLPackNonOwning(*Borrowed(impl_of(tensor)), &out);
  // FSDP1 and offloaders free a storage under its views, whose addresses are then mere offsets.
  return impl_of(tensor)->unsafe_storage().nbytes() || !impl_of(tensor)->numel();
} catch (...) {
  PyErr_Clear();  // a subclass's Python code may have raised
  return false;
}

int is_negative(TensorRef tensor) { return impl_of(tensor)->is_neg(); }

// Returns null for None.
c10::TensorImpl* checked_impl_of(TensorRef tensor) {
  if (tensor.object == Py_None) return nullptr;
  // THPVariable_Check would call the metaclass for each subclass, such as DTensor.
  const auto type = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  TORCH_CHECK(!tensor.object || PyObject_TypeCheck(tensor.object, type), "expected a tensor");
  return impl_of(tensor);
}

// An atomic increment waits for its memory, and nothing overtakes it. So the counters of a batch
// are all asked for before the first is raised.
bool bump_versions(const TensorRef* tensors, size_t count) try {
  constexpr size_t kBatch = 64;
  for (size_t first = 0; first < count; first += kBatch) {
    c10::TensorImpl* counted[kBatch];
    size_t size = 0;
    for (size_t at = first; at < std::min(first + kBatch, count); ++at) {
      c10::TensorImpl* impl = checked_impl_of(tensors[at]);
      if (!impl || !impl->version_counter().enabled()) continue;  // an inference tensor has none
      // The version is a private pointer to the counter. A wrong guess only wastes a prefetch.
      __builtin_prefetch(*reinterpret_cast<char* const*>(&impl->version_counter()) + 16, 1);
      counted[size++] = impl;
    }
    for (c10::TensorImpl* impl : c10::ArrayRef(counted, size)) impl->bump_version();
  }
  return true;
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
  return false;
}

const void* address_of(TensorRef tensor, Part part) {
  const c10::TensorImpl* impl = impl_of(tensor);
  if (part != Part::storage) {
    const c10::AutogradMetaInterface* autograd = impl->autograd_meta();
    if (!autograd || part == Part::autograd) return autograd;
    impl = autograd->grad().unsafeGetTensorImpl();
    if (part == Part::gradient) return impl;
  }
  return impl->unsafe_storage().unsafeGetStorageImpl();
}

PyObject* object_of(void* impl) {
  return THPVariable_Wrap(*Borrowed(static_cast<c10::TensorImpl*>(impl)));
}

void release(void* impl) { Impl::reclaim(static_cast<c10::TensorImpl*>(impl)); }

int64_t version_of(void* impl) {
  const auto& counter = static_cast<c10::TensorImpl*>(impl)->version_counter();
  return counter.enabled() ? int64_t(counter.current_version()) : -1;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const Reader gradnorm_reader{
    gradient_of, view, is_negative, bump_versions, address_of, object_of, release, version_of};

}  // namespace gradnorm
