// Lets g++ compile the unchanged CUDA sources: one host thread for each CUDA thread.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <barrier>
#include <bit>
#include <cstring>
#include <thread>
#include <vector>

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__ static  // blocks run one after another
#define __launch_bounds__(...)
#define __grid_constant__
#define __builtin_assume(condition)

#include "cuda/launch.cuh"

namespace shim {

using gradnorm::cuda::kThreads;

// A warp has a barrier of its own, so that a shuffle cannot hide a missing __syncthreads.
struct Warp {
  std::barrier<> barrier{32};
  uint64_t lanes[2][32];
};

struct Block {
  std::barrier<> barrier{kThreads};
  Warp warps[kThreads / 32];
  bool votes[kThreads];
};

inline thread_local Block* block;
inline thread_local unsigned shuffles;

}  // namespace shim

inline thread_local uint3 threadIdx, blockIdx, gridDim;

inline void __syncthreads() { shim::block->barrier.arrive_and_wait(); }

inline bool __syncthreads_or(bool vote) {
  shim::block->votes[threadIdx.x] = vote;
  __syncthreads();
  for (bool other : shim::block->votes) vote |= other;
  __syncthreads();
  return vote;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  shim::Warp& warp = shim::block->warps[threadIdx.x / 32];
  uint64_t* lanes = warp.lanes[shim::shuffles++ % 2];
  memcpy(lanes + threadIdx.x % 32, &value, sizeof value);
  warp.barrier.arrive_and_wait();
  memcpy(&value, lanes + (threadIdx.x % 32 ^ mask), sizeof value);
  return value;
}

inline void atomicAdd(unsigned long long* sum, unsigned long long value) {
  __atomic_fetch_add(sum, value, __ATOMIC_RELAXED);
}

inline void atomicMax(unsigned long long* most, unsigned long long value) {
  auto seen = __atomic_load_n(most, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(most, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
inline float __uint_as_float(uint32_t x) { return std::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return std::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return std::bit_cast<double>(x); }

template <class... Arguments>
void gradnorm::cuda::launch(void (*kernel)(Arguments...), uint32_t blocks, cudaStream_t,
                            const Arguments&... arguments) {
  static_assert((sizeof(Arguments) + ...) <= 32764, "CUDA's limit on kernel arguments");
  if (!blocks) check(cudaErrorInvalidConfiguration);
  shim::Block block;
  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      shim::block = &block;
      threadIdx.x = thread;
      gridDim.x = blocks;
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        kernel(arguments...);
        __syncthreads();
      }
    });
  }
}
