// Adds each chunk's share to its tensor's fingerprint. Integer sums are exact in any order.
#include "pack.cuh"
#include "reduce.cuh"

namespace gradnorm::cuda {
namespace {

template <class Unit>
__device__ __forceinline__ unsigned long long chunk_fingerprint(const Chunk& chunk) {
  unsigned long long sum = 0;
  for_each_tile<Unit>(chunk.data, chunk.bytes, [&](const Pack* packs, int tile, bool whole) {
    const uint64_t first_key = kStep * ((chunk.offset + pack_offset(tile, 0)) / 8 + 1);
#pragma unroll
    for (int i = 0; i < 2 * kUnroll; ++i) {
      const int u = i / 2, word = i % 2;
      if (!whole && pack_offset(tile, u) + 8 * word >= chunk.bytes) continue;
      sum += mix(packs[u].wide(word) + first_key + kStep * (2 * u * kThreads + word));
    }
  });
  return block_sum(sum);
}

template <int Capacity>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    fingerprint_kernel(const __grid_constant__ Batch<Capacity> batch, uint64_t* out) {
  for (uint32_t index = batch.first_chunk + blockIdx.x; index < batch.end_chunk;
       index += gridDim.x) {
    const Row& row = batch.rows[find_row(batch.rows, batch.count, index)];
    const Chunk chunk = chunk_of(row, index);
    const bool in_words = (reinterpret_cast<uintptr_t>(chunk.data) | chunk.bytes) % 4 == 0;
    const auto share =
        in_words ? chunk_fingerprint<uint32_t>(chunk) : chunk_fingerprint<uint8_t>(chunk);
    if (threadIdx.x == 0) atomicAdd(reinterpret_cast<unsigned long long*>(out + row.slot()), share);
  }
}

}  // namespace

void fingerprint(Rows table, uint64_t* out, cudaStream_t stream) {
  launch_table(fingerprint_kernel<kSmallBatch>, fingerprint_kernel<kLargeBatch>, table, stream,
               out);
}

}  // namespace gradnorm::cuda
