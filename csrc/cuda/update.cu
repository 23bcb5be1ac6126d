// The stage update: AdamW's step, in two kernels. The blocks that share a row all need its step
// count, so a kernel of its own counts the step first. That one also copies the table to the
// device, which lets one launch update any number of rows of one dtype and precision.
#include <cstring>
#include <type_traits>

#include "../update_bf16.h"
#include "pack.cuh"

namespace gradnorm::cuda {
namespace {

template <int Capacity>
__global__ void __launch_bounds__(kThreads)
    advance_kernel(const __grid_constant__ Batch<Capacity, UpdateRow> batch, Clip clip,
                   AdvancedRow* out) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < batch.count) out[batch.first_row + i] = advance(batch.rows[i], clip);
}

template <class To, class From>
GRADNORM_INLINE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The fused operations are spelled out, so that packs and single elements round alike.
struct Math {
  GRADNORM_INLINE static float multiply_add(float x, float y, float z) { return fmaf(x, y, z); }
  GRADNORM_INLINE static double multiply_add(double x, double y, double z) { return fma(x, y, z); }
  GRADNORM_INLINE static float square_root(float x) { return sqrtf(x); }
  GRADNORM_INLINE static double square_root(double x) { return sqrt(x); }
  GRADNORM_INLINE static float to_float(uint32_t bits) { return same_bits<float>(bits); }
  GRADNORM_INLINE static uint32_t to_bits(float x) { return same_bits<uint32_t>(x); }
};

template <int Bytes>
using Word = std::conditional_t<
    Bytes == 1, uint8_t,
    std::conditional_t<Bytes == 2, uint16_t, std::conditional_t<Bytes == 4, uint32_t, uint64_t>>>;

// Reads the first `Bytes` of a pack, at an address that is a multiple of as many.
template <int Bytes>
__device__ __forceinline__ Pack load_first(const char* data) {
  if (Bytes == 16) return load(data);
  __builtin_assume(__isGlobal(data));
  const uint64_t word = *reinterpret_cast<const Word<Bytes>*>(data);
  return {{uint32_t(word), uint32_t(word >> 32), 0, 0}};
}

template <int Bytes>
__device__ __forceinline__ void store_first(char* data, const Pack& pack) {
  if (Bytes == 16) return store(data, pack);
  __builtin_assume(__isGlobal(data));
  *reinterpret_cast<Word<Bytes>*>(data) = Word<Bytes>(pack.wide(0));
}

template <int Bytes, class Format>
__device__ __forceinline__ void store_rounded(char* data, const typename Format::Real* x) {
  Pack pack{};
#pragma unroll
  for (int word = 0; 4 * word < Bytes; ++word) pack.words[word] = Format::encode(x, word);
  store_first<Bytes>(data, pack);
}

// Stores `Count` gradients as apply would leave them.
template <class Format, int Count>
__device__ __forceinline__ void store_clipped(char* data, const Pack& gradients,
                                              const Scale<typename Format::Real>& clip) {
  typename Format::Real clipped[Format::kElements]{};
#pragma unroll
  for (int i = 0; i < Count; ++i) clipped[i] = clip(Format::decode(gradients, i));
  store_rounded<Count * 16 / Format::kElements, Format>(data, clipped);
}

// All that a skipped step writes. Skips are rare, so it takes single elements.
template <class Format>
__device__ __forceinline__ void scale_gradient(const AdvancedRow& row, uint32_t index) {
  constexpr int kSize = 16 / Format::kElements;
  const UpdateChunk chunk = chunk_of<kSize>(row, index);
  if (!chunk.writes_back) return;
  const Scale<typename Format::Real> clip(row.factor);
#pragma unroll 1
  for (int at = threadIdx.x * kSize; at < chunk.elements * kSize; at += kThreads * kSize) {
    store_clipped<Format, 1>(chunk.gradient + at, load_first<kSize>(chunk.gradient + at), clip);
  }
}

// Steps tensors that all have one format, and rounds to nearest. Each thread takes `Count` elements
// at a time. It has loads from four tensors in flight, so the loop needs no unrolling.
template <class Format, int Count>
__device__ __forceinline__ void update_by(const UpdateChunk& chunk, DType weight_dtype,
                                          const AdamW<typename Format::Real>& rule) {
  constexpr int kElements = Format::kElements, kBytes = Count * 16 / kElements;
  const int bytes = chunk.elements * (16 / kElements);
#pragma unroll 1
  for (int at = threadIdx.x * kBytes; at < bytes; at += kThreads * kBytes) {
    const Pack packs[] = {load_first<kBytes>(chunk.parameter + at),
                          load_first<kBytes>(chunk.gradient + at),
                          load_first<kBytes>(chunk.state[kExpAvg] + at),
                          load_first<kBytes>(chunk.state[kExpAvgSq] + at)};
    if (chunk.writes_back) store_clipped<Format, Count>(chunk.gradient + at, packs[1], rule.clip);
    typename Format::Real parameter[kElements]{}, exp_avg[kElements]{}, exp_avg_sq[kElements]{};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      parameter[i] = Format::decode(packs[0], i);
      exp_avg[i] = Format::decode(packs[2], i);
      exp_avg_sq[i] = Format::decode(packs[3], i);
      rule.template step<Math>(parameter[i], Format::decode(packs[1], i), exp_avg[i],
                               exp_avg_sq[i]);
    }
    store_rounded<kBytes, Format>(chunk.parameter + at, parameter);
    store_rounded<kBytes, Format>(chunk.state[kExpAvg] + at, exp_avg);
    store_rounded<kBytes, Format>(chunk.state[kExpAvgSq] + at, exp_avg_sq);
    if constexpr (std::is_same_v<Format, F32>) {
      if (!chunk.weight) continue;
      if (weight_dtype == DType::bf16) {
        store_rounded<kBytes / 2, BF16>(chunk.weight + at / 2, parameter);
      } else {
        store_rounded<kBytes / 2, F16>(chunk.weight + at / 2, parameter);
      }
    }
  }
}

// Whether threads can take `count` elements at a time, with aligned accesses.
__device__ __forceinline__ bool is_whole(const UpdateChunk& chunk, int count) {
  bool aligned = is_aligned(chunk.parameter) && is_aligned(chunk.gradient);
#pragma unroll
  for (int state = 0; state < kStates; ++state) aligned &= is_aligned(chunk.state[state]);
  return aligned && is_aligned(chunk.weight) && chunk.elements % count == 0;
}

template <class Format>
__device__ __forceinline__ void update_chunk(const AdvancedRow& row, uint32_t index) {
  const UpdateChunk chunk = chunk_of<16 / Format::kElements>(row, index);
  const AdamW<typename Format::Real> rule(row);
  const DType weight_dtype = row.weight_dtype();
  if (is_whole(chunk, Format::kElements)) {
    update_by<Format, Format::kElements>(chunk, weight_dtype, rule);
  } else {
    update_by<Format, 1>(chunk, weight_dtype, rule);
  }
}

// A thread's way through one tensor of a chunk, `Count` elements of `Size` bytes at a time. It
// moves its own pointer, since a base and an address for each of six tensors would not fit the
// registers. An element is read and set as the top of a word.
template <int Size, int Count>
struct Cursor {
  static constexpr int kPerWord = 4 / Size;
  static constexpr uint32_t kTop = ~0u << (32 - 8 * Size);
  uintptr_t address;  // of no use where the precision has no such tensor
  Pack pack{};

  __device__ __forceinline__ explicit Cursor(const char* chunk)
      : address(reinterpret_cast<uintptr_t>(chunk) + threadIdx.x * Size * Count) {}
  __device__ __forceinline__ char* data() const { return reinterpret_cast<char*>(address); }
  __device__ __forceinline__ static int shift(int i) { return 32 - 8 * Size * (i % kPerWord + 1); }
  __device__ __forceinline__ uint32_t get(int i) const {
    return pack.words[i / kPerWord] << shift(i) & kTop;
  }
  __device__ __forceinline__ void set(int i, uint32_t top) {
    uint32_t& word = pack.words[i / kPerWord];
    word = (word & ~(kTop >> shift(i))) | (top & kTop) >> shift(i);
  }
  __device__ __forceinline__ void read() { pack = load_first<Size * Count>(data()); }
  __device__ __forceinline__ void write() const { store_first<Size * Count>(data(), pack); }
  __device__ __forceinline__ void advance() { address += kThreads * Size * Count; }
};

template <Precision kPrecision, int Count>
__device__ __forceinline__ void update_bf16_by(const UpdateChunk& chunk, const AdamW<float>& rule,
                                               uint32_t seed) {
  constexpr int kMoment = state_size(kExpAvg, kPrecision, 2);
  Cursor<2, Count> weights(chunk.parameter), gradients(chunk.gradient);
  Cursor<kMoment, Count> exp_avgs(chunk.state[kExpAvg]), exp_avg_sqs(chunk.state[kExpAvgSq]);
  Cursor<1, Count> highs(chunk.state[kRemainderHigh]), lows(chunk.state[kRemainderLow]);
  uint32_t key = key_of(seed, chunk.first + threadIdx.x * Count);
#pragma unroll 1
  for (int left = chunk.elements - int(threadIdx.x) * Count; left > 0; left -= kThreads * Count) {
    weights.read(), gradients.read(), exp_avgs.read(), exp_avg_sqs.read();
    if constexpr (has_remainder(kPrecision)) highs.read(), lows.read();
    if (chunk.writes_back) store_clipped<BF16, Count>(gradients.data(), gradients.pack, rule.clip);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const uint32_t remainder = int32_t(highs.get(i)) >> 16 | lows.get(i) >> 24;
      Element<uint32_t> x{weights.get(i), exp_avgs.get(i), exp_avg_sqs.get(i), remainder, 0};
      step_bf16<kPrecision, Math>(rule, key_of(key, i), gradients.get(i), x);
      round_bf16<kPrecision, Math>(x);
      weights.set(i, x.weight);
      exp_avgs.set(i, x.exp_avg);
      exp_avg_sqs.set(i, x.exp_avg_sq);
      highs.set(i, x.remainder << 16);
      lows.set(i, x.remainder << 24);
    }
    weights.write(), exp_avgs.write(), exp_avg_sqs.write();
    if constexpr (has_remainder(kPrecision)) highs.write(), lows.write();
    weights.advance(), gradients.advance(), exp_avgs.advance(), exp_avg_sqs.advance();
    highs.advance(), lows.advance();
    key = key_of(key, kThreads * Count);
  }
}

template <Precision kPrecision>
__device__ __forceinline__ void update_bf16(const AdvancedRow& row, uint32_t index) {
  // A thread takes 16 bytes of the widest tensors, so that a warp's accesses have no gaps.
  constexpr int kCount = 16 / state_size(kExpAvg, kPrecision, 2);
  const UpdateChunk chunk = chunk_of<2, kPrecision>(row, index);
  const AdamW<float> rule(row);
  if (is_whole(chunk, kCount)) {
    update_bf16_by<kPrecision, kCount>(chunk, rule, row.seed);
  } else {
    update_bf16_by<kPrecision, 1>(chunk, rule, row.seed);
  }
}

// A thread of fp32_weights holds 80 bytes where the others hold 64, and needs more registers. With
// three blocks in place of four, about as many bytes are in flight.
template <Precision kPrecision>
constexpr int kBlocksOf =
    kPrecision == Precision::fp32_weights ? (3 * kResidentBlocks + 3) / 4 : kResidentBlocks;

// A block takes one chunk. Unlike apply, this rarely has nothing to do, so its grid needs no bound.
template <class Format, Precision kPrecision = Precision::nearest>
__global__ void __launch_bounds__(kThreads, kBlocksOf<kPrecision>)
    update_kernel(const AdvancedRow* rows, int count, uint32_t end_chunk) {
  // Chunks go backwards, because what measure read last is still in the cache.
  const uint32_t index = end_chunk - 1 - blockIdx.x;
  const AdvancedRow& row = rows[find_row(rows, count, index)];
  if (row.skips) {
    scale_gradient<Format>(row, index);
  } else if constexpr (kPrecision == Precision::nearest) {
    update_chunk<Format>(row, index);
  } else {
    update_bf16<kPrecision>(row, index);
  }
}

auto kernel_for(const UpdateRow& row) {
  if (row.dtype() == DType::f32) return &update_kernel<F32>;
  if (row.dtype() == DType::f64) return &update_kernel<F64>;
  switch (row.precision()) {
    case Precision::stochastic:
      return &update_kernel<BF16, Precision::stochastic>;
    case Precision::fp32_weights:
      return &update_kernel<BF16, Precision::fp32_weights>;
    case Precision::fp32:
      return &update_kernel<BF16, Precision::fp32>;
    default:
      return &update_kernel<BF16>;
  }
}

template <int Capacity>
void launch_advance(const Batch<Capacity, UpdateRow>& batch, const Clip& clip, AdvancedRow* out,
                    cudaStream_t stream) {
  const uint32_t blocks = (batch.count + kThreads - 1) / kThreads;
  launch(advance_kernel<Capacity>, blocks, stream, batch, clip, out);
}

}  // namespace

void update(UpdateRows table, Clip clip, AdvancedRow* scratch, cudaStream_t stream) {
  for_each_batch(table, [&](const auto& batch) { launch_advance(batch, clip, scratch, stream); });
  for (int first = 0, end = 0; first < table.count; first = end) {
    const UpdateRow& row = table.rows[first];
    while (end < table.count && table.rows[end].kind() == row.kind()) ++end;
    const uint32_t end_chunk = table.rows[end - 1].end_chunk();
    const AdvancedRow* rows = scratch + first;
    if (end_chunk == row.first_chunk) continue;
    launch(kernel_for(row), end_chunk - row.first_chunk, stream, rows, end - first, end_chunk);
  }
}

}  // namespace gradnorm::cuda
