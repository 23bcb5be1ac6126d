// The CUDA kernels. They run on the current device and never wait for it.
#pragma once

#include <cuda_runtime.h>

#include "../arithmetic.h"

namespace gradnorm::cuda {

void measure(Rows table, double p, Norms out, cudaStream_t stream);
void apply(Rows table, Write write, cudaStream_t stream);
void fingerprint(Rows table, uint64_t* out, cudaStream_t stream);

// Throws, with the cause, if the kernels cannot run on the current device.
void probe();

}  // namespace gradnorm::cuda
