// Stages 3 and 4, join and decide: the code of ../join.h, ../decide.h and ../rules.h, by a block.
#include "decide.h"
#include "reduce.cuh"

namespace gradnorm::cuda {
namespace {

struct OneBlock {
  static constexpr int kCount = kThreads;
  __device__ int index() const { return threadIdx.x; }
  __device__ double sum(double value) const { return block_sum(value); }
  __device__ double max(double value) const { return block_max(value); }
  __device__ void sync() const { __syncthreads(); }
};

__global__ void __launch_bounds__(kThreads, 1)
    pack_kernel(const __grid_constant__ PackArguments in) {
  gradnorm::pack(in, OneBlock{});
}

__global__ void __launch_bounds__(kThreads, 1)
    unpack_kernel(const __grid_constant__ UnpackArguments in) {
  gradnorm::unpack(in, OneBlock{});
}

__global__ void __launch_bounds__(kThreads, 1)
    decide_kernel(const __grid_constant__ DecideArguments in) {
  gradnorm::decide(in, OneBlock{});
}

__global__ void __launch_bounds__(kThreads, 1)
    rules_kernel(const __grid_constant__ RulesArguments in) {
  gradnorm::rules(in, blockIdx.x, OneBlock{});
}

}  // namespace

void pack(const PackArguments& in, cudaStream_t stream) { launch(pack_kernel, 1, stream, in); }

void unpack(const UnpackArguments& in, cudaStream_t stream) {
  launch(unpack_kernel, 1, stream, in);
}

void decide(const DecideArguments& in, cudaStream_t stream) {
  launch(decide_kernel, 1, stream, in);
}

void rules(const RulesArguments& in, cudaStream_t stream) {
  launch(rules_kernel, in.count, stream, in);
}

}  // namespace gradnorm::cuda
