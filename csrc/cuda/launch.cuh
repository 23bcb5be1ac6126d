// Passes a table to a kernel by value. Gradient addresses change from step to step, and a table
// kept in device memory would be overwritten under a captured graph.
#pragma once

#include <algorithm>

#include "kernels.h"

// `python -m bench.sweep` times other values of these.
#ifndef GRADNORM_THREADS
#define GRADNORM_THREADS 256
#endif
#ifndef GRADNORM_UNROLL
#define GRADNORM_UNROLL 4
#endif
#ifndef GRADNORM_BLOCKS_PER_SM
#define GRADNORM_BLOCKS_PER_SM 64
#endif

namespace gradnorm::cuda {

constexpr int kThreads = GRADNORM_THREADS;
constexpr int kUnroll = GRADNORM_UNROLL;  // 16-byte loads in flight for each thread
constexpr int kBlocksPerSm = GRADNORM_BLOCKS_PER_SM;
// 64 registers a thread, at 4 loads. The slow paths would otherwise take more and cost occupancy.
constexpr int kResidentBlocks = 4096 / kThreads / (kUnroll > 4 ? kUnroll : 4);

// The rows that fit in 4 KB and in 32 KB of kernel arguments. The small one launches faster.
constexpr int kSmallBatch = 160, kLargeBatch = 1360;

template <int Capacity>
struct Batch {
  int count;
  int first_row;  // of the whole table
  uint32_t first_chunk, end_chunk;
  Row rows[Capacity];
};

// Every launch goes through here, and the tests put a host version in its place.
template <class... Arguments>
void launch(void (*kernel)(Arguments...), uint32_t blocks, cudaStream_t stream,
            const Arguments&... arguments);

#ifdef __CUDACC__
template <class... Arguments>
void launch(void (*kernel)(Arguments...), uint32_t blocks, cudaStream_t stream,
            const Arguments&... arguments) {
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  // The overload that takes a function pointer is missing from older toolkits, such as 12.4.
  const void* entry = reinterpret_cast<const void*>(kernel);
  check(cudaLaunchKernel(entry, blocks, kThreads, pointers, 0, stream));
}
#endif

// The grid is bounded so that a launch with nothing to write ends within microseconds.
inline uint32_t grid_for(uint32_t chunks) {
  int device, multiprocessors;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  return std::min<uint32_t>(chunks, multiprocessors * kBlocksPerSm);
}

template <int Capacity, class... Arguments>
void launch_batch(void (*kernel)(Batch<Capacity>, Arguments...), Rows table, int first,
                  cudaStream_t stream, const Arguments&... arguments) {
  const Row* rows = table.rows + first;
  const int count = std::min(Capacity, table.count - first);
  Batch<Capacity> batch{count, first, rows[0].first_chunk, rows[count - 1].end_chunk(), {}};
  std::copy_n(rows, count, batch.rows);
  launch(kernel, grid_for(batch.end_chunk - batch.first_chunk), stream, batch, arguments...);
}

template <class Small, class Large, class... Arguments>
void launch_table(Small small, Large large, Rows table, cudaStream_t stream,
                  const Arguments&... arguments) {
  for (int first = 0; first < table.count; first += kLargeBatch) {
    if (table.count - first <= kSmallBatch) {
      launch_batch(small, table, first, stream, arguments...);
    } else {
      launch_batch(large, table, first, stream, arguments...);
    }
  }
}

}  // namespace gradnorm::cuda
