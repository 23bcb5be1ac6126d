// Finds out whether the kernels can run, by launching an empty one with the largest arguments.
// That fails if the build has no code for this GPU, or if the driver is older than R530.
#include "launch.cuh"

namespace gradnorm::cuda {
namespace {

struct LargestArguments {
  char bytes[32764];
};

__global__ void probe_kernel(const __grid_constant__ LargestArguments) {}

}  // namespace

void probe(cudaStream_t stream) { launch(probe_kernel, 1, stream, LargestArguments{}); }

}  // namespace gradnorm::cuda
