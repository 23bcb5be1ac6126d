// The CUDA kernels. They run on the current device and never wait for it.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../arithmetic.h"
#include "../statistics.h"
#include "../update.h"

namespace gradnorm::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

void measure(Rows table, double p, Norms out, cudaStream_t stream);
void statistics(Rows table, double p, Norms out, Tally* tallies, cudaStream_t stream);
void follow(Rows weights, char* const* masters, cudaStream_t stream);  // `masters` is by slot
void apply(Rows table, Write write, cudaStream_t stream);
void fingerprint(Rows table, uint64_t* out, cudaStream_t stream);
void update(UpdateRows table, Clip clip, AdvancedRow* scratch, cudaStream_t stream);

// Throws, with the cause, if the kernels cannot run on the current device.
void probe(cudaStream_t stream);

}  // namespace gradnorm::cuda
