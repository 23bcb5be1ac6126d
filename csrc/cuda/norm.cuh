// The parts of a chunk's norm, which measure and statistics share.
#pragma once

#include "pack.cuh"
#include "reduce.cuh"

namespace gradnorm::cuda {

// This thread's plain sum of |x|^P. An fp32 sum takes one pack, and a tile's sums then move to
// float64, which bounds the error at any length. `observer` is shown every pack.
template <class Format, int P, class Observer>
__device__ __forceinline__ double power_sum(const char* data, int bytes, Observer& observer) {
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
      observer.add(packs[u]);
    }
    total += tile;
  });
  return total;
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

// The norm where a plain sum of powers will not do.
template <class Format>
__device__ __forceinline__ double norm_from_peak(const char* data, int bytes, double peak,
                                                 double p) {
  if (p == INFINITY || peak == 0 || !is_finite(peak)) return peak;
  return peak * root(scaled_sum<Format>(data, bytes, peak, p), p);
}

// Launches the kernel that turns the chunks' norms into the total and each tensor's.
void finish_norms(Rows table, double p, Norms out, cudaStream_t stream);

}  // namespace gradnorm::cuda
