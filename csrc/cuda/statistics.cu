// Stage 2 with statistics: measure's norms, and each tensor's largest magnitude and counts.
#include "../statistics.h"
#include "norm.cuh"

namespace gradnorm::cuda {
namespace {

// One thread's largest magnitude and count of nonzero elements.
template <class Format>
struct Running {
  decltype(magnitude(typename Format::Real{})) largest = 0;
  uint32_t count = 0;

  __device__ __forceinline__ void add(const Pack& pack) {
#pragma unroll
    for (int i = 0; i < Format::kElements; ++i) {
      const auto next = magnitude(Format::decode(pack, i));
      largest = next > largest ? next : largest;
      count += next != 0;
    }
  }
  __device__ __forceinline__ double peak() const { return number(block_max(largest)); }
  __device__ __forceinline__ uint32_t nonzeros() const { return block_sum(count); }
};

// 16-bit elements are taken two at a time, or the integer units could not keep up with memory.
template <class Format>
  requires(Format::kElements == 8)
struct Running<Format> {
  uint32_t largest = 0;  // in the upper half
  uint32_t counts = 0;   // one in each half
  static_assert(kChunkBytes / 4 / kThreads < 1 << 16);

  __device__ __forceinline__ void add(const Pack& pack) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const uint32_t pair = pack.words[word] & 0x7fff7fff;
      largest = pair > largest ? pair : largest;
      largest = pair << 16 > largest ? pair << 16 : largest;
      counts += ((pair + 0x7fff7fff) & 0x80008000) >> 15;  // any set bit carries into the sign
    }
  }
  __device__ __forceinline__ double peak() const {
    return Format::decode(Pack{{block_max(largest)}}, 1);
  }
  __device__ __forceinline__ uint32_t nonzeros() const {
    return block_sum((counts & 0xffff) + (counts >> 16));
  }
};

// Only for a chunk that is known to hold NaN or inf. That is rare, so it loads single elements.
template <class Format>
__device__ __forceinline__ uint32_t count_nonfinite(const char* data, int bytes) {
  constexpr int kSize = 16 / Format::kElements;
  uint32_t count = 0;
#pragma unroll 1
  for (int at = threadIdx.x * kSize; at < bytes; at += kThreads * kSize) {
    count += !is_finite(Format::decode(load_edge<typename Format::Unit>(data + at, kSize), 0));
  }
  return block_sum(count);
}

// Adds the chunk to its tally and returns its norm. Every branch around a reduction depends on
// block-wide results alone, so the threads meet at the same barriers.
template <class Format>
__device__ __forceinline__ double statistics_of(const char* data, int bytes, double p,
                                                Tally* tallies, const Row& row) {
  Running<Format> running;
  // Orders other than 1 and 2 have no use for the sum, but it spares a third copy of the loop.
  const double sum = block_sum(p == 1 ? power_sum<Format, 1>(data, bytes, running)
                                      : power_sum<Format, 2>(data, bytes, running));
  const double peak = running.peak();
  const uint32_t elements = bytes / (16 / Format::kElements);
  const uint32_t zeros = elements - running.nonzeros();
  const uint32_t nonfinite = is_finite(peak) ? 0 : count_nonfinite<Format>(data, bytes);
  if (threadIdx.x == 0) {
    Tally& tally = tallies[row.slot()];
    atomicMax(&tally.peak, magnitude(peak));
    atomicAdd(&tally.elements, elements);
    if (zeros) atomicAdd(&tally.zeros, zeros);
    if (nonfinite) atomicAdd(&tally.nonfinite, nonfinite);
  }
  if ((p == 1 || p == 2) && in_range<typename Format::Real>(sum)) return root(sum, p);
  return norm_from_peak<Format>(data, bytes, peak, p);
}

template <int Capacity>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    statistics_kernel(const __grid_constant__ Batch<Capacity> batch, double p, Norms out,
                      Tally* tallies) {
  for (uint32_t index = batch.first_chunk + blockIdx.x; index < batch.end_chunk;
       index += gridDim.x) {
    const int at = find_row(batch.rows, batch.count, index);
    const Row& row = batch.rows[at];
    const Chunk chunk = chunk_of(row, index);
    const double norm = with_format(row.dtype(), [&](auto format) {
      return statistics_of<decltype(format)>(chunk.data, chunk.bytes, p, tallies, row);
    });
    if (threadIdx.x) continue;
    store_chunk_norm(out, row, index, norm);
    if (out.per_tensor && index == row.first_chunk) out.rows[batch.first_row + at] = row;
  }
}

}  // namespace

void statistics(Rows table, double p, Norms out, Tally* tallies, cudaStream_t stream) {
  launch_table(statistics_kernel<kSmallBatch>, statistics_kernel<kLargeBatch>, table, stream, p,
               out, tallies);
  finish_norms(table, p, out, stream);
}

}  // namespace gradnorm::cuda
