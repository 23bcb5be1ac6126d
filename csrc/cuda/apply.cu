// Stage 5, apply: scales or clamps in place.
#include "pack.cuh"

namespace gradnorm::cuda {
namespace {

template <class Format, class Operation>
__device__ __forceinline__ void rewrite(const Chunk& chunk, Operation operation) {
  using Unit = typename Format::Unit;
  for_each_tile<Unit>(chunk.data, chunk.bytes, [&](const Pack* packs, int tile, bool whole) {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      typename Format::Real x[Format::kElements];
#pragma unroll
      for (int i = 0; i < Format::kElements; ++i) x[i] = operation(Format::decode(packs[u], i));
      Pack pack;
#pragma unroll
      for (int word = 0; word < 4; ++word) pack.words[word] = Format::encode(x, word);
      const int at = pack_offset(tile, u);
      if (whole) {
        store(chunk.data + at, pack);
      } else {
        store_edge<Unit>(chunk.data + at, chunk.bytes - at, pack);
      }
    }
  });
}

template <int Capacity>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    apply_kernel(const __grid_constant__ Batch<Capacity> batch, Write write) {
  const bool each = write.action == Action::scale_each;
  const double shared = each ? 0 : write.operand(0);
  if (!each && write.changes_nothing(shared)) return;
  for (uint32_t i = blockIdx.x; i < batch.end_chunk - batch.first_chunk; i += gridDim.x) {
    // Backwards, because what measure read last is still in the cache.
    const uint32_t index = batch.end_chunk - 1 - i;
    const Row& row = batch.rows[find_row(batch.rows, batch.count, index)];
    const double operand = each ? write.value.read(row.slot()) : shared;
    if (write.changes_nothing(operand)) continue;
    with_format(row.dtype(), [&](auto format) {
      using Format = decltype(format);
      using Real = typename Format::Real;
      if (write.action == Action::clamp) {
        rewrite<Format>(chunk_of(row, index), Clamp<Real>(operand));
      } else {
        rewrite<Format>(chunk_of(row, index), Scale<Real>(operand));
      }
    });
  }
}

}  // namespace

void apply(Rows table, Write write, cudaStream_t stream) {
  launch_table(apply_kernel<kSmallBatch>, apply_kernel<kLargeBatch>, table, stream, write);
}

}  // namespace gradnorm::cuda
