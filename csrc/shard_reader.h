// Finds the local tensors of DTensors that are laid out as their parameter is.
#pragma once

#include <pybind11/stl.h>

#include <optional>
#include <vector>

namespace gradnorm {

class ShardReader {
 public:
  // `access` is DTensor, the getters of its local tensor, its spec and the layout in a spec, and
  // `shard_number` of stages/update.py.
  explicit ShardReader(const pybind11::tuple& access)
      : type_(access[0]),
        local_of_(access[1]),
        spec_of_(access[2]),
        layout_of_(access[3]),
        number_of_(access[4]) {}

  bool is_dtensor(pybind11::handle item) const {
    return reinterpret_cast<PyObject*>(Py_TYPE(item.ptr())) == type_.ptr();
  }

  // Makes this the parameter that others must be like, and returns the number of this rank's shard.
  // There is none if it is no DTensor, or a Partial one.
  std::optional<uint32_t> choose(pybind11::handle parameter) {
    if (!is_dtensor(parameter)) return {};
    spec_ = equal_spec_ = call(spec_of_, parameter);
    layout_ = call(layout_of_, spec_);
    const pybind11::object mesh = layout_[0], placements = layout_[1];
    for (const Sharding& known : shardings_) {
      if (known.mesh.is(mesh) && known.placements.equal(placements)) return known.number;
    }
    const auto number = number_of_(mesh, placements).cast<std::optional<uint32_t>>();
    if (shardings_.size() < 8) shardings_.push_back({mesh, placements, number});
    return number;
  }

  // Whether the item is a DTensor with the mesh, placements and shape of the chosen parameter.
  bool is_alike(pybind11::handle item) {
    if (!is_dtensor(item)) return false;
    // Comparing is slow. FSDP2's gradients have their parameter's spec, and the moments share one.
    const pybind11::object spec = call(spec_of_, item);
    if (spec.is(spec_) || spec.is(equal_spec_)) return true;
    if (!call(layout_of_, spec).equal(layout_)) return false;
    equal_spec_ = spec;
    return true;
  }

  pybind11::object local_of(pybind11::handle dtensor) const { return call(local_of_, dtensor); }

 private:
  // pybind11's own call would make a tuple of the argument.
  static pybind11::object call(pybind11::handle function, pybind11::handle argument) {
    PyObject* result = PyObject_CallOneArg(function.ptr(), argument.ptr());
    if (!result) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(result);
  }

  // A model has few of these, so Python is asked once for each.
  struct Sharding {
    pybind11::object mesh, placements;
    std::optional<uint32_t> number;
  };

  pybind11::object type_, local_of_, spec_of_, layout_of_, number_of_;
  std::vector<Sharding> shardings_;
  pybind11::object spec_, equal_spec_;
  pybind11::tuple layout_;
};

}  // namespace gradnorm
