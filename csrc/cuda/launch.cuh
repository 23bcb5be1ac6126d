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

// The rows that fit in 4 KB and in 32 KB of kernel arguments, with room for a kernel's others. The
// small batch launches faster.
template <class AnyRow>
constexpr int kSmallBatchOf = 3840 / sizeof(AnyRow);
template <class AnyRow>
constexpr int kLargeBatchOf = 32640 / sizeof(AnyRow);
constexpr int kSmallBatch = kSmallBatchOf<Row>, kLargeBatch = kLargeBatchOf<Row>;

template <int Capacity, class AnyRow = Row>
struct Batch {
  int count;
  int first_row;  // of the whole table
  uint32_t first_chunk, end_chunk;
  AnyRow rows[Capacity];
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

template <int Capacity, class AnyRow>
Batch<Capacity, AnyRow> batch_from(RowsOf<AnyRow> table, int first) {
  const AnyRow* rows = table.rows + first;
  const int count = std::min(Capacity, table.count - first);
  Batch<Capacity, AnyRow> batch{count, first, rows[0].first_chunk, rows[count - 1].end_chunk(), {}};
  std::copy_n(rows, count, batch.rows);
  return batch;
}

// Calls visit(batch) with the table's rows in order. Only the last batch can be a small one.
template <class AnyRow, class Visit>
void for_each_batch(RowsOf<AnyRow> table, Visit visit) {
  for (int first = 0; first < table.count; first += kLargeBatchOf<AnyRow>) {
    if (table.count - first <= kSmallBatchOf<AnyRow>) {
      visit(batch_from<kSmallBatchOf<AnyRow>>(table, first));
    } else {
      visit(batch_from<kLargeBatchOf<AnyRow>>(table, first));
    }
  }
}

// Launches a kernel whose blocks share out each batch's chunks.
template <class Small, class Large, class... Arguments>
void launch_table(Small small, Large large, Rows table, cudaStream_t stream,
                  const Arguments&... arguments) {
  for_each_batch(table, [&](const auto& batch) {
    const uint32_t blocks = grid_for(batch.end_chunk - batch.first_chunk);
    if constexpr (sizeof batch == sizeof(Batch<kSmallBatch>)) {
      launch(small, blocks, stream, batch, arguments...);
    } else {
      launch(large, blocks, stream, batch, arguments...);
    }
  });
}

}  // namespace gradnorm::cuda
