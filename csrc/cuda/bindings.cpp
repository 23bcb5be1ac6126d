// gradnorm._cuda: the CUDA kernels.
#include "../bind_kernels.h"
#include "kernels.h"

namespace gradnorm::cuda {
namespace {

// Makes a device current, and gives the caller's back.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~OnDevice() noexcept(false) {
    if (previous_ == device_) return;
    const cudaError_t status = cudaSetDevice(previous_);
    if (!std::uncaught_exceptions()) check(status);
  }

 private:
  int device_, previous_;
};

using Place = std::pair<int, uintptr_t>;  // a device and one of its streams

template <auto kernel, class... Arguments>
void at_place(Rows table, Arguments... arguments, Place place) {
  const OnDevice guard(place.first);
  kernel(table, arguments..., reinterpret_cast<cudaStream_t>(place.second));
}

}  // namespace
}  // namespace gradnorm::cuda

PYBIND11_MODULE(_cuda, module) {
  using namespace gradnorm;
  using namespace gradnorm::cuda;
  bind_kernels<Place>(module, at_place<measure, double, Norms>, at_place<apply, Write>,
                      at_place<fingerprint, uint64_t*>);
  module.def("probe", [](int device) {
    const OnDevice guard(device);
    probe();
  });
}
