// gradnorm._cuda: the CUDA kernels.
#include "../bind_kernels.h"
#include "../bind_update.h"
#include "kernels.h"

PYBIND11_MODULE(_cuda, module) {
  using namespace gradnorm;
  bind_kernels(module, cuda::measure, cuda::statistics, cuda::apply, cuda::fingerprint);
  bind_update(module, cuda::update);
  module.def(
      "probe", [](uintptr_t stream) { cuda::probe(cudaStream_t(stream)); },
      pybind11::arg("stream") = 0);
}
