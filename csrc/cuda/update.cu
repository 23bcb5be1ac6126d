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
  GRADNORM_INLINE static float direction(float mean, float square, float eps) {
    return mean / (sqrtf(square) + eps);
  }
  GRADNORM_INLINE static double direction(double mean, double square, double eps) {
    return mean / (sqrt(square) + eps);
  }
  GRADNORM_INLINE static bool is_below(uint32_t x, float bound) {
    return fabsf(to_float(x)) < bound;
  }
  GRADNORM_INLINE static bool takes_draw(uint32_t x) { return to_float(x) == to_float(x); }
  GRADNORM_INLINE static float to_float(uint32_t bits) { return same_bits<float>(bits); }
  GRADNORM_INLINE static uint32_t to_bits(float x) { return same_bits<uint32_t>(x); }
};

// The GPU's own estimates, which are good to about the last place.
__device__ __forceinline__ float estimate_inverse(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

__device__ __forceinline__ float estimate_inverse_root(float x) {
#ifdef __CUDA_ARCH__
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / sqrtf(x);
#endif
}

// Math without its tests for huge numbers, which are a third of a bf16 step's instructions. It has
// Math's results wherever the new weight is below kLargestBf16, since a huge moment makes that NaN.
struct UncheckedMath : Math {
  // These are the steps of CUDA's own square root and division, without their branches. The scale
  // lifts subnormal moments to where those steps are exact, and turns any from 2^80 on into NaN.
  __device__ __forceinline__ static float direction(float mean, float square, float eps) {
    constexpr float kScale = 0x1p48f, kRootOfScale = 0x1p24f, kInPlaceOfZero = 0x1p-126f;
    const float inverse_root = estimate_inverse_root(fmaf(square, kScale, kInPlaceOfZero));
    const float scaled_square = square * kScale, rough_root = scaled_square * inverse_root;
    const float root =
        fmaf(fmaf(-rough_root, rough_root, scaled_square), 0.5f * inverse_root, rough_root);

    const float divisor = fmaf(root, kRootOfScale, eps < 0x1p60f ? eps * kScale : NAN);
    const float rough_inverse = estimate_inverse(divisor);
    const float inverse = fmaf(rough_inverse, fmaf(-divisor, rough_inverse, 1), rough_inverse);
    const float scaled_mean = mean * kScale, rough = scaled_mean * inverse;
    return fmaf(-inverse, fmaf(divisor, rough, -scaled_mean), rough);
  }
  GRADNORM_INLINE static bool is_below(uint32_t, float) { return true; }
  GRADNORM_INLINE static bool takes_draw(uint32_t) { return true; }
};

// Makes the compiler keep a value that it would compute again later, to spare a register.
__device__ __forceinline__ void keep([[maybe_unused]] uint32_t& word) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(word));
#endif
}

// Without `keep`, each turn of a loop would round these from fp64 again.
template <class Real>
__device__ __forceinline__ AdamW<Real> rule_of(const AdvancedRow& row) {
  AdamW<Real> rule(row);
  if constexpr (sizeof(Real) == 4) {
    for (Real* number : {&rule.beta1, &rule.gain1, &rule.beta2, &rule.gain2}) {
      uint32_t bits = Math::to_bits(*number);
      keep(bits);
      *number = Math::to_float(bits);
    }
  }
  return rule;
}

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
  const auto rule = rule_of<typename Format::Real>(row);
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
  uintptr_t address;  // of no use where the precision has no such tensor
  Pack before{}, after{};

  __device__ __forceinline__ Cursor(const char* chunk, int first)
      : address(reinterpret_cast<uintptr_t>(chunk) + first * Size) {}
  __device__ __forceinline__ char* data() const { return reinterpret_cast<char*>(address); }
  __device__ __forceinline__ uint32_t get(int i) const {
    return before.words[i / kPerWord] << (32 - 8 * Size * (i % kPerWord + 1)) &
           ~0u << (32 - 8 * Size);
  }
  // Elements are set in order. Each enters at the top of its word, and moves the others down.
  __device__ __forceinline__ void set(int i, uint32_t top) {
    uint32_t& word = after.words[i / kPerWord];
    word = Count == 1     ? top >> (32 - 8 * Size)
           : i % kPerWord ? __byte_perm(word, top, Size == 2 ? 0x7632 : 0x7321)
                          : top;
  }
  __device__ __forceinline__ void read() { before = load_first<Size * Count>(data()); }
  __device__ __forceinline__ void write() const { store_first<Size * Count>(data(), after); }
  __device__ __forceinline__ void advance(int elements) { address += elements * Size; }
};

// Steps `Count` elements at each of the places `at`, `at + stride` and so on, below `end`. Several
// at a time take UncheckedMath, so it stops at a place where that will not do, and returns it.
template <Precision kPrecision, int Count>
__device__ __forceinline__ int update_bf16_by(const AdvancedRow& row, uint32_t index, int at,
                                              int end, int stride) {
  using Arithmetic = std::conditional_t<Count == 1, Math, UncheckedMath>;
  constexpr int kMoment = state_size(kExpAvg, kPrecision, 2);
  const UpdateChunk chunk = chunk_of<2, kPrecision>(row, index);
  const auto rule = rule_of<float>(row);
  Cursor<2, Count> weights(chunk.parameter, at), gradients(chunk.gradient, at);
  Cursor<kMoment, Count> exp_avgs(chunk.state[kExpAvg], at),
      exp_avg_sqs(chunk.state[kExpAvgSq], at);
  Cursor<1, Count> highs(chunk.state[kRemainderHigh], at), lows(chunk.state[kRemainderLow], at);
  uint32_t key = key_of(row.seed, chunk.first + at);
#pragma unroll 1
  for (; at < end; at += stride) {
    weights.read(), gradients.read(), exp_avgs.read(), exp_avg_sqs.read();
    if constexpr (has_remainder(kPrecision)) highs.read(), lows.read();
    bool is_ordinary = true;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const uint32_t two_bytes =
          __byte_perm(lows.before.words[i / 4], highs.before.words[i / 4], 0x4000 + i % 4 * 0x1100);
      const uint32_t remainder = int32_t(two_bytes) >> 16;
      Element<uint32_t> x{weights.get(i), exp_avgs.get(i), exp_avg_sqs.get(i), remainder, 0};
      step_bf16<kPrecision, Arithmetic>(rule, key_of(key, i), gradients.get(i), x);
      keep(x.weight), keep(x.exp_avg), keep(x.exp_avg_sq), keep(x.noise);
      is_ordinary &= Math::is_below(x.weight, kLargestBf16);
      round_bf16<kPrecision, Arithmetic>(x);
      weights.set(i, x.weight);
      exp_avgs.set(i, x.exp_avg);
      exp_avg_sqs.set(i, x.exp_avg_sq);
      highs.set(i, x.remainder << 16);
      lows.set(i, x.remainder << 24);
    }
    if (Count > 1 && !is_ordinary) break;
    if (chunk.writes_back)
      store_clipped<BF16, Count>(gradients.data(), gradients.before, rule.clip);
    weights.write(), exp_avgs.write(), exp_avg_sqs.write();
    if constexpr (has_remainder(kPrecision)) highs.write(), lows.write();
    weights.advance(stride), gradients.advance(stride), exp_avgs.advance(stride);
    exp_avg_sqs.advance(stride), highs.advance(stride), lows.advance(stride);
    key = key_of(key, stride);
  }
  return at;
}

template <Precision kPrecision>
__device__ __forceinline__ void update_bf16(const AdvancedRow& row, uint32_t index) {
  // A thread takes 16 bytes of the widest tensors, so that a warp's accesses have no gaps.
  constexpr int kCount = 16 / state_size(kExpAvg, kPrecision, 2), kStride = kThreads * kCount;
  const UpdateChunk chunk = chunk_of<2, kPrecision>(row, index);
  const int end = chunk.elements;
  if (!is_whole(chunk, kCount)) {
    update_bf16_by<kPrecision, 1>(row, index, threadIdx.x, end, kThreads);
    return;
  }
  int at = update_bf16_by<kPrecision, kCount>(row, index, threadIdx.x * kCount, end, kStride);
#pragma unroll 1
  for (; at < end; at += kStride) update_bf16_by<kPrecision, 1>(row, index, at, at + kCount, 1);
}

// A thread of fp32_weights holds 80 bytes where the others hold 64, and needs more registers, as
// does one of fp64. With three blocks in place of four, about as many bytes are in flight.
template <class Format, Precision kPrecision>
constexpr int kBlocksOf = kPrecision == Precision::fp32_weights || std::is_same_v<Format, F64>
                              ? (3 * kResidentBlocks + 3) / 4
                              : kResidentBlocks;

// A block takes one chunk. Unlike apply, this rarely has nothing to do, so its grid needs no bound.
template <class Format, Precision kPrecision = Precision::nearest>
__global__ void __launch_bounds__(kThreads, (kBlocksOf<Format, kPrecision>))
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
