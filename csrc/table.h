// The table of tensors that gather fills and every kernel walks.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define GRADNORM_INLINE __host__ __device__ __forceinline__
#else
// Always inlined, so the linker cannot pick a copy that was built for a wider instruction set.
#define GRADNORM_INLINE inline __attribute__((always_inline))
#endif

#ifndef GRADNORM_CHUNK_BYTES
#define GRADNORM_CHUNK_BYTES 65536
#endif

namespace gradnorm {

constexpr int64_t kChunkBytes = GRADNORM_CHUNK_BYTES;
constexpr int kSlotBits = 20;
constexpr int64_t kMaxTensors = int64_t{1} << kSlotBits;

enum class DType : uint32_t { f16, bf16, f32, f64 };

GRADNORM_INLINE int64_t item_size(DType dtype) {
  return dtype == DType::f64 ? 8 : dtype == DType::f32 ? 4 : 2;
}

// One dense tensor. triton_kernels/table.py reads the same layout as three int64.
struct Row {
  char* data;
  int64_t bytes;
  uint32_t first_chunk;
  uint32_t tag;  // slot, dtype and counted

  GRADNORM_INLINE static uint32_t make_tag(uint32_t slot, DType dtype, bool counted) {
    return slot | uint32_t(dtype) << kSlotBits | uint32_t(counted) << (kSlotBits + 2);
  }
  // The tensor's position in the caller's list.
  GRADNORM_INLINE uint32_t slot() const { return tag & (kMaxTensors - 1); }
  GRADNORM_INLINE DType dtype() const { return DType(tag >> kSlotBits & 3); }
  GRADNORM_INLINE bool counted() const { return tag >> (kSlotBits + 2) & 1; }
  GRADNORM_INLINE uint32_t chunks() const { return (bytes + kChunkBytes - 1) / kChunkBytes; }
  GRADNORM_INLINE uint32_t end_chunk() const { return first_chunk + chunks(); }
};
static_assert(sizeof(Row) == 24);

// Rows in chunk order. Empty tensors have no row, and a table has at least one.
template <class AnyRow>
struct RowsOf {
  const AnyRow* rows;
  int count;

  GRADNORM_INLINE uint32_t chunks() const { return rows[count - 1].end_chunk(); }
};
using Rows = RowsOf<Row>;

// The unit of work: up to kChunkBytes of one tensor.
struct Chunk {
  char* data;
  int bytes;
  int64_t offset;  // from the start of the tensor
};

template <class AnyRow>
GRADNORM_INLINE int find_row(const AnyRow* rows, int count, uint32_t chunk) {
  int low = 0, high = count;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (rows[middle].first_chunk <= chunk ? low : high) = middle;
  }
  return low;
}

GRADNORM_INLINE Chunk chunk_of(const Row& row, uint32_t chunk) {
  const int64_t offset = (chunk - row.first_chunk) * kChunkBytes;
  const int64_t left = row.bytes - offset;
  return {row.data + offset, int(left < kChunkBytes ? left : kChunkBytes), offset};
}

}  // namespace gradnorm
