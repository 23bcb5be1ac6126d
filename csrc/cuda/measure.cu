// Stage 2, measure: the norm of every chunk in one read, then the norm of those norms.
#include "norm.cuh"

namespace gradnorm::cuda {
namespace {

// Collects every bit that was set.
struct Seen : Pack {
  __device__ __forceinline__ void add(const Pack& pack) {
    words[0] |= pack.words[0] | pack.words[2];
    words[1] |= pack.words[1] | pack.words[3];
  }
};

template <class Format>
__device__ __forceinline__ bool any_nonzero(const Pack& seen) {
  bool any = false;
#pragma unroll
  for (int i = 0; i < Format::kElements / 2; ++i) any |= Format::decode(seen, i) != 0;
  return __syncthreads_or(any);
}

template <class Format>
__device__ __forceinline__ double peak_of(const char* data, int bytes) {
  auto peak = magnitude(typename Format::Real{});
  for_each_tile<typename Format::Unit>(data, bytes, [&](const Pack* packs, int, bool) {
#pragma unroll
    for (int i = 0; i < kUnroll * Format::kElements; ++i) {
      const auto next =
          magnitude(Format::decode(packs[i / Format::kElements], i % Format::kElements));
      peak = next > peak ? next : peak;
    }
  });
  return number(block_max(peak));
}

// Returns the norm to thread 0. Every branch around a reduction depends on block-wide results
// alone, so the threads meet at the same barriers.
template <class Format>
__device__ __forceinline__ double norm_of(const char* data, int bytes, double p) {
  if (p == 1 || p == 2) {
    Seen seen{};
    const double sum = block_sum(p == 1 ? power_sum<Format, 1>(data, bytes, seen)
                                        : power_sum<Format, 2>(data, bytes, seen));
    if (in_range<typename Format::Real>(sum)) return threadIdx.x ? 0 : root(sum, p);
    if (!any_nonzero<Format>(seen)) return 0;
  }
  return norm_from_peak<Format>(data, bytes, peak_of<Format>(data, bytes), p);
}

template <int Capacity>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    measure_kernel(const __grid_constant__ Batch<Capacity> batch, double p, Norms out) {
  for (uint32_t index = batch.first_chunk + blockIdx.x; index < batch.end_chunk;
       index += gridDim.x) {
    const int at = find_row(batch.rows, batch.count, index);
    const Row& row = batch.rows[at];
    const Chunk chunk = chunk_of(row, index);
    const double norm = with_format(row.dtype(), [&](auto format) {
      return norm_of<decltype(format)>(chunk.data, chunk.bytes, p);
    });
    if (threadIdx.x) continue;
    store_chunk_norm(out, row, index, norm);
    if (out.per_tensor && index == row.first_chunk) out.rows[batch.first_row + at] = row;
  }
}

// Block 0 finishes the total, and block i + 1 the tensor in row i.
__global__ void __launch_bounds__(kThreads, 1) finish_kernel(uint32_t chunks, double p, Norms out) {
  const Row row = blockIdx.x ? out.rows[blockIdx.x - 1] : Row{};
  const double* norms = blockIdx.x ? out.chunk_norms + row.first_chunk : out.shares;
  const int count = blockIdx.x ? row.chunks() : chunks;
  const double norm =
      count == 1 ? *norms : norm_of<F64>(reinterpret_cast<const char*>(norms), count * 8, p);
  if (threadIdx.x) return;
  if (blockIdx.x) {
    out.per_tensor[row.slot()] = norm;
  } else {
    store_total(out, norm);
  }
}

}  // namespace

void finish_norms(Rows table, double p, Norms out, cudaStream_t stream) {
  launch(finish_kernel, out.per_tensor ? 1 + table.count : 1, stream, table.chunks(), p, out);
}

void measure(Rows table, double p, Norms out, cudaStream_t stream) {
  launch_table(measure_kernel<kSmallBatch>, measure_kernel<kLargeBatch>, table, stream, p, out);
  if (out.total) finish_norms(table, p, out, stream);
}

}  // namespace gradnorm::cuda
