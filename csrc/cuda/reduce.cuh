// Reductions over a block, in a fixed order.
#pragma once

#include "launch.cuh"

namespace gradnorm::cuda {

// Every thread must call it, and every thread gets the same result. One warp does the arithmetic,
// since on most GPUs float64 is so slow that the others repeating it would hold up the reading.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  __shared__ T values[kThreads], result;
  values[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x < 32) {
#pragma unroll
    for (int at = 32; at < kThreads; at += 32) value = combine(value, values[at + threadIdx.x]);
#pragma unroll
    for (int lanes = 16; lanes; lanes /= 2) {
      value = combine(value, __shfl_xor_sync(0xffffffff, value, lanes));
    }
    if (threadIdx.x == 0) result = value;
  }
  __syncthreads();
  return result;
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
