// Reductions over a block, in a fixed order.
#pragma once

#include "launch.cuh"

namespace gradnorm::cuda {

// Every thread must call it, and every thread gets the same result.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  constexpr int kWarps = kThreads / 32;
  __shared__ T warps[kWarps];
#pragma unroll
  for (int lanes = 16; lanes; lanes /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, lanes));
  }
  __syncthreads();  // the last reduction may still be reading `warps`
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = warps[0];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, warps[warp]);
  return value;
}

template <class T>
__device__ __forceinline__ T block_sum(T value) {
  return block_reduce(value, [](T a, T b) { return a + b; });
}

template <class T>
__device__ __forceinline__ T block_max(T value) {
  return block_reduce(value, [](T a, T b) { return a > b ? a : b; });
}

}  // namespace gradnorm::cuda
