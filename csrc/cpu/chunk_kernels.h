// What one thread does to one chunk. chunk_kernels.cpp is built once for each instruction set.
#pragma once

#include "../arithmetic.h"
#include "../statistics.h"
#include "../update.h"

namespace gradnorm::cpu {

struct ChunkKernels {
  const char* name;
  double (*norm)(const char* data, int64_t bytes, DType dtype, double p);
  ChunkStatistics (*statistics)(const Chunk& chunk, DType dtype, double p);
  void (*apply)(const Chunk& chunk, DType dtype, Action action, double operand);
  uint64_t (*fingerprint)(const Chunk& chunk);
  void (*follow)(const Chunk& weights, DType dtype, char* masters);
  void (*update)(const AdvancedRow& row, uint32_t chunk);
};

extern const ChunkKernels portable, avx2, avx512;

// Whether AVX-512 reads a chunk as one range, which measured faster on AMD's processors, or as
// several, which measured a quarter faster on Intel's.
extern const bool prefers_one_range;

}  // namespace gradnorm::cpu
