// The launchers of the kernels that take a struct and no table.
#pragma once

#include "../decide.h"
#include "../restore.h"
#include "../rules.h"
#include "kernels.h"

namespace gradnorm::cuda {

void pack(const PackArguments& in, cudaStream_t stream);
void unpack(const UnpackArguments& in, cudaStream_t stream);
void decide(const DecideArguments& in, cudaStream_t stream);
void rules(const RulesArguments& in, cudaStream_t stream);
void restore(const RestoreArguments& in, cudaStream_t stream);

}  // namespace gradnorm::cuda
