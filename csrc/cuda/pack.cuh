// A pack is 16 bytes of raw elements. A format turns it into numbers and back.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "launch.cuh"

namespace gradnorm::cuda {

struct Pack {
  uint32_t words[4];

  __device__ __forceinline__ uint64_t wide(int i) const {
    return uint64_t(words[2 * i + 1]) << 32 | words[2 * i];
  }
};

// A block walks a chunk in tiles. Thread t holds packs t, t + kThreads, ... of each.
constexpr int kTileBytes = kThreads * kUnroll * 16;

__device__ __forceinline__ int pack_offset(int tile, int u) {
  return tile + (u * kThreads + int(threadIdx.x)) * 16;
}

__device__ __forceinline__ bool is_aligned(const char* data) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0;
}

__device__ __forceinline__ Pack load(const char* data) {
  __builtin_assume(__isGlobal(data));
  const uint4 raw = *reinterpret_cast<const uint4*>(data);
  return {{raw.x, raw.y, raw.z, raw.w}};
}

__device__ __forceinline__ void store(char* data, const Pack& pack) {
  __builtin_assume(__isGlobal(data));
  *reinterpret_cast<uint4*>(data) = {pack.words[0], pack.words[1], pack.words[2], pack.words[3]};
}

// A pack that may be misaligned or cut short by the end, read in Units and padded with zeros. It
// holds the same elements as an aligned load would, so results do not depend on addresses.
template <class Unit>
__device__ __forceinline__ Pack load_edge(const char* data, int left) {
  if (left >= 16 && is_aligned(data)) return load(data);
  Pack pack{};
  if (left <= 0) return pack;
#pragma unroll
  for (int at = 0; at < 16; at += sizeof(Unit)) {
    if (at >= left) continue;
    pack.words[at / 4] |= uint32_t(*reinterpret_cast<const Unit*>(data + at)) << at % 4 * 8;
  }
  return pack;
}

template <class Unit>
__device__ __forceinline__ void store_edge(char* data, int left, const Pack& pack) {
  if (left >= 16 && is_aligned(data)) return store(data, pack);
#pragma unroll
  for (int at = 0; at < 16; at += sizeof(Unit)) {
    if (at < left) *reinterpret_cast<Unit*>(data + at) = Unit(pack.words[at / 4] >> at % 4 * 8);
  }
}

// Calls visit(packs, tile, whole) for each tile. All of a thread's loads are issued before it.
template <class Unit, class Visit>
__device__ __forceinline__ void for_each_tile(const char* data, int bytes, Visit visit) {
  Pack packs[kUnroll];
  int tile = 0;
  if (is_aligned(data)) {
#pragma unroll 1
    for (; tile + kTileBytes <= bytes; tile += kTileBytes) {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) packs[u] = load(data + pack_offset(tile, u));
      visit(packs, tile, true);
    }
  }
#pragma unroll 1
  for (; tile < bytes; tile += kTileBytes) {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int at = pack_offset(tile, u);
      packs[u] = load_edge<Unit>(data + at, bytes - at);
    }
    visit(packs, tile, false);
  }
}

struct Narrow {
  using Real = float;
  using Unit = uint16_t;
  static constexpr int kElements = 8;
};

struct F16 : Narrow {
  __device__ __forceinline__ static float decode(const Pack& pack, int i) {
    return __half2float(__ushort_as_half(uint16_t(pack.words[i / 2] >> i % 2 * 16)));
  }
  __device__ __forceinline__ static uint32_t encode(const float* x, int word) {
    const __half2_raw raw = __floats2half2_rn(x[2 * word], x[2 * word + 1]);
    return uint32_t(raw.y) << 16 | raw.x;
  }
};

struct BF16 : Narrow {
  __device__ __forceinline__ static float decode(const Pack& pack, int i) {
    return __uint_as_float(i % 2 ? pack.words[i / 2] & 0xffff0000 : pack.words[i / 2] << 16);
  }
  __device__ __forceinline__ static uint32_t encode(const float* x, int word) {
    const __nv_bfloat162_raw raw = __floats2bfloat162_rn(x[2 * word], x[2 * word + 1]);
    return uint32_t(raw.y) << 16 | raw.x;
  }
};

struct F32 {
  using Real = float;
  using Unit = uint32_t;
  static constexpr int kElements = 4;
  __device__ __forceinline__ static float decode(const Pack& pack, int i) {
    return __uint_as_float(pack.words[i]);
  }
  __device__ __forceinline__ static uint32_t encode(const float* x, int word) {
    return __float_as_uint(x[word]);
  }
};

struct F64 {
  using Real = double;
  using Unit = uint32_t;
  static constexpr int kElements = 2;
  __device__ __forceinline__ static double decode(const Pack& pack, int i) {
    return __longlong_as_double(pack.wide(i));
  }
  __device__ __forceinline__ static uint32_t encode(const double* x, int word) {
    return uint32_t(uint64_t(__double_as_longlong(x[word / 2])) >> word % 2 * 32);
  }
};

template <class Body>
__device__ __forceinline__ auto with_format(DType dtype, Body body) {
  if (dtype == DType::f32) return body(F32{});
  if (dtype == DType::bf16) return body(BF16{});
  if (dtype == DType::f16) return body(F16{});
  return body(F64{});
}

}  // namespace gradnorm::cuda
