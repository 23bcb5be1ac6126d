// The stage update: AdamW's step, in two kernels. The blocks that share a row all need its step
// count, so a kernel of its own counts the step first. That one also copies the table to the
// device, which lets one launch update any number of rows.
#include <type_traits>

#include "pack.cuh"

namespace gradnorm::cuda {
namespace {

template <int Capacity>
__global__ void __launch_bounds__(kThreads)
    advance_kernel(const __grid_constant__ Batch<Capacity, UpdateRow> batch, Settings settings,
                   AdvancedRow* out) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i >= batch.count || settings.skips()) return;
  out[batch.first_row + i] = advance(batch.rows[i], settings);
}

// The fused operations are spelled out, so that packs and single elements round alike.
struct Math {
  GRADNORM_INLINE static float multiply_add(float x, float y, float z) { return fmaf(x, y, z); }
  GRADNORM_INLINE static double multiply_add(double x, double y, double z) { return fma(x, y, z); }
  GRADNORM_INLINE static float square_root(float x) { return sqrtf(x); }
  GRADNORM_INLINE static double square_root(double x) { return sqrt(x); }
};

template <int Bytes>
using Word =
    std::conditional_t<Bytes == 2, uint16_t, std::conditional_t<Bytes == 4, uint32_t, uint64_t>>;

// The first `Bytes` of a pack, at an address that is a multiple of as many.
template <int Bytes>
__device__ __forceinline__ Pack load_first(const char* data) {
  if (Bytes == 16) return load(data);
  __builtin_assume(__isGlobal(data));
  const uint64_t word = *reinterpret_cast<const Word<Bytes>*>(data);
  return {{uint32_t(word), uint32_t(word >> 32), 0, 0}};
}

template <int Bytes, class Format>
__device__ __forceinline__ void store_first(char* data, const typename Format::Real* x) {
  Pack pack{};
#pragma unroll
  for (int word = 0; 4 * word < Bytes; ++word) pack.words[word] = Format::encode(x, word);
  if (Bytes == 16) return store(data, pack);
  __builtin_assume(__isGlobal(data));
  *reinterpret_cast<Word<Bytes>*>(data) = Word<Bytes>(pack.wide(0));
}

// Each thread takes `Count` elements at a time. It has loads from four tensors in flight, so the
// loop needs no unrolling.
template <class Format, int Count>
__device__ __forceinline__ void update_by(const UpdateChunk& chunk, DType weight_dtype,
                                          const AdamW<typename Format::Real>& rule) {
  constexpr int kElements = Format::kElements, kBytes = Count * 16 / kElements;
#pragma unroll 1
  for (int at = threadIdx.x * kBytes; at < chunk.bytes; at += kThreads * kBytes) {
    const Pack packs[] = {
        load_first<kBytes>(chunk.parameter + at), load_first<kBytes>(chunk.gradient + at),
        load_first<kBytes>(chunk.exp_avg + at), load_first<kBytes>(chunk.exp_avg_sq + at)};
    typename Format::Real parameter[kElements]{}, exp_avg[kElements]{}, exp_avg_sq[kElements]{};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      parameter[i] = Format::decode(packs[0], i);
      exp_avg[i] = Format::decode(packs[2], i);
      exp_avg_sq[i] = Format::decode(packs[3], i);
      rule.template step<Math>(parameter[i], Format::decode(packs[1], i), exp_avg[i],
                               exp_avg_sq[i]);
    }
    store_first<kBytes, Format>(chunk.parameter + at, parameter);
    store_first<kBytes, Format>(chunk.exp_avg + at, exp_avg);
    store_first<kBytes, Format>(chunk.exp_avg_sq + at, exp_avg_sq);
    if constexpr (std::is_same_v<Format, F32>) {
      if (!chunk.weight) continue;
      if (weight_dtype == DType::bf16) {
        store_first<kBytes / 2, BF16>(chunk.weight + at / 2, parameter);
      } else {
        store_first<kBytes / 2, F16>(chunk.weight + at / 2, parameter);
      }
    }
  }
}

template <class Format>
__device__ __forceinline__ void update_chunk(const AdvancedRow& row, uint32_t index,
                                             const Settings& settings) {
  const UpdateChunk chunk = chunk_of(row, index);
  const AdamW<typename Format::Real> rule(row, settings);
  const DType weight_dtype = row.weight_dtype();
  const bool aligned = is_aligned(chunk.parameter) && is_aligned(chunk.gradient) &&
                       is_aligned(chunk.exp_avg) && is_aligned(chunk.exp_avg_sq) &&
                       is_aligned(chunk.weight);
  if (aligned && chunk.bytes % 16 == 0) {
    update_by<Format, Format::kElements>(chunk, weight_dtype, rule);
  } else {
    update_by<Format, 1>(chunk, weight_dtype, rule);
  }
}

// One block to a chunk. Unlike apply, this rarely has nothing to do, so its grid needs no bound.
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    update_kernel(const AdvancedRow* rows, int count, Settings settings) {
  if (settings.skips()) return;
  // Backwards, because what measure read last is still in the cache.
  const uint32_t index = gridDim.x - 1 - blockIdx.x;
  const AdvancedRow& row = rows[find_row(rows, count, index)];
  if (row.dtype() == DType::f32) {
    update_chunk<F32>(row, index, settings);
  } else if (row.dtype() == DType::bf16) {
    update_chunk<BF16>(row, index, settings);
  } else {
    update_chunk<F64>(row, index, settings);
  }
}

template <int Capacity>
void launch_advance(const Batch<Capacity, UpdateRow>& batch, const Settings& settings,
                    AdvancedRow* out, cudaStream_t stream) {
  const uint32_t blocks = (batch.count + kThreads - 1) / kThreads;
  launch(advance_kernel<Capacity>, blocks, stream, batch, settings, out);
}

}  // namespace

void update(UpdateRows table, Settings settings, AdvancedRow* scratch, cudaStream_t stream) {
  for_each_batch(table,
                 [&](const auto& batch) { launch_advance(batch, settings, scratch, stream); });
  const AdvancedRow* rows = scratch;
  if (table.chunks()) launch(update_kernel, table.chunks(), stream, rows, table.count, settings);
}

}  // namespace gradnorm::cuda
