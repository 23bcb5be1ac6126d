// gradnorm._cuda: the CUDA kernels.
#include "../bind_decide.h"
#include "../bind_kernels.h"
#include "../bind_update.h"
#include "decide.h"
#include "kernels.h"

PYBIND11_MODULE(_cuda, module, pybind11::mod_gil_not_used()) {
  using namespace gradnorm;
  bind_kernels(module, cuda::measure, cuda::statistics, cuda::apply, cuda::fingerprint,
               cuda::follow);
  bind_update(module, cuda::update);
  bind_struct_kernel(module, "pack", cuda::pack);
  bind_struct_kernel(module, "unpack", cuda::unpack);
  bind_struct_kernel(module, "decide", cuda::decide);
  module.def(
      "probe", [](uintptr_t stream) { cuda::probe(cudaStream_t(stream)); },
      pybind11::arg("stream") = 0);
}
