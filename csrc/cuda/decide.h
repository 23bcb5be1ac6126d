// The launchers of decide.cu.
#pragma once

#include "../decide.h"
#include "kernels.h"

namespace gradnorm::cuda {

void pack(const PackArguments& in, cudaStream_t stream);
void unpack(const UnpackArguments& in, cudaStream_t stream);
void decide(const DecideArguments& in, cudaStream_t stream);

}  // namespace gradnorm::cuda
