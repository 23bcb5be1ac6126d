// Stage 2, measure: the norm of every chunk in one read, then the norm of those norms.
#include "pack.cuh"
#include "reduce.cuh"

namespace gradnorm::cuda {
namespace {

// This thread's plain sum of |x|^P. An fp32 sum takes one pack, and a tile's sums then move to
// float64, which bounds the error at any length. `seen` collects every bit that was set.
template <class Format, int P>
__device__ __forceinline__ double power_sum(const char* data, int bytes, Pack& seen) {
  using Real = typename Format::Real;
  double total = 0;
  for_each_tile<typename Format::Unit>(data, bytes, [&](const Pack* packs, int, bool) {
    Real tile = 0;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      Real sum = 0;
#pragma unroll
      for (int i = 0; i < Format::kElements; ++i) {
        const Real x = Format::decode(packs[u], i);
        sum = P == 1 ? sum + fabs(x) : fma(x, x, sum);
      }
      tile += sum;
      seen.words[0] |= packs[u].words[0] | packs[u].words[2];
      seen.words[1] |= packs[u].words[1] | packs[u].words[3];
    }
    total += tile;
  });
  return total;
}

template <class Format>
__device__ __forceinline__ bool any_nonzero(const Pack& seen) {
  bool any = false;
#pragma unroll
  for (int i = 0; i < Format::kElements / 2; ++i) any |= Format::decode(seen, i) != 0;
  return __syncthreads_or(any);
}

// The largest magnitude, found on the bits: as integers NaN is above inf, which is above the rest.
__device__ __forceinline__ uint32_t magnitude(float x) { return __float_as_uint(x) & ~0u >> 1; }
__device__ __forceinline__ unsigned long long magnitude(double x) {
  return __double_as_longlong(x) & ~0ull >> 1;
}
__device__ __forceinline__ double number(uint32_t bits) { return __uint_as_float(bits); }
__device__ __forceinline__ double number(unsigned long long bits) {
  return __longlong_as_double(bits);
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

// The rare slow path is bound by arithmetic, so it loads single elements and keeps the code small.
template <class Format>
__device__ __forceinline__ double scaled_sum(const char* data, int bytes, double peak, double p) {
  constexpr int kSize = 16 / Format::kElements;
  double sum = 0;
#pragma unroll 1
  for (int at = threadIdx.x * kSize; at < bytes; at += kThreads * kSize) {
    sum += scaled_power(Format::decode(load_edge<typename Format::Unit>(data + at, kSize), 0), peak,
                        p);
  }
  return block_sum(sum);
}

// Every branch depends on block-wide results alone, so the threads meet at the same barriers.
template <class Format>
__device__ __forceinline__ double norm_of(const char* data, int bytes, double p) {
  if (p == 1 || p == 2) {
    Pack seen{};
    const double sum = block_sum(p == 1 ? power_sum<Format, 1>(data, bytes, seen)
                                        : power_sum<Format, 2>(data, bytes, seen));
    if (in_range<typename Format::Real>(sum)) return root(sum, p);
    if (!any_nonzero<Format>(seen)) return 0;
  }
  const double peak = peak_of<Format>(data, bytes);
  if (p == INFINITY || peak == 0 || !is_finite(peak)) return peak;
  return peak * root(scaled_sum<Format>(data, bytes, peak, p), p);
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

void measure(Rows table, double p, Norms out, cudaStream_t stream) {
  launch_table(measure_kernel<kSmallBatch>, measure_kernel<kLargeBatch>, table, stream, p, out);
  launch(finish_kernel, out.per_tensor ? 1 + table.count : 1, stream, table.chunks(), p, out);
}

}  // namespace gradnorm::cuda
