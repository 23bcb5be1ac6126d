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
  bind_struct_kernel(module, "rules", cuda::rules);
  bind_struct_kernel(module, "restore", cuda::restore);
  module.def(
      "measure_chunks", [](std::string_view rows, double p, uintptr_t norms, uintptr_t stream) {
        Norms out{};
        out.shares = reinterpret_cast<double*>(norms);
        const Rows table{reinterpret_cast<const Row*>(rows.data()), int(rows.size() / sizeof(Row))};
        cuda::measure(table, p, out, cudaStream_t(stream));
      });
  module.def(
      "probe", [](uintptr_t stream) { cuda::probe(cudaStream_t(stream)); },
      pybind11::arg("stream") = 0);
}
