// Takes AdamW's step on one chunk.
#pragma once

#include <utility>

#include "../update_bf16.h"
#include "apply.h"

namespace gradnorm::cpu {
namespace {

struct Math {
  // The fusion is spelled out, since a compiler could fuse another product in each loop, and an
  // element's result would then depend on its position.
  template <class V, class Real>
  GRADNORM_INLINE static V multiply_add(V x, Real factor, V term) {
    [[maybe_unused]] const V y = factor - V{};
#if defined(__AVX512F__)
    if constexpr (sizeof(Real) == 4)
      return _mm512_fmadd_ps(x, y, term);
    else
      return _mm512_fmadd_pd(x, y, term);
#elif defined(__AVX2__)
    if constexpr (sizeof(Real) == 4)
      return _mm256_fmadd_ps(x, y, term);
    else
      return _mm256_fmadd_pd(x, y, term);
#elif defined(__aarch64__)
    if constexpr (sizeof(Real) == 4)
      return vfmaq_f32(term, x, y);
    else
      return vfmaq_f64(term, x, y);
#else
    return x * factor + term;
#endif
  }
  template <class V, class Real>
  GRADNORM_INLINE static V direction(V mean, V x, Real eps) {
    for (unsigned i = 0; i < sizeof x / sizeof x[0]; ++i) {  // compilers make it one instruction
      x[i] = sizeof x[0] == 4 ? __builtin_sqrtf(x[i]) : __builtin_sqrt(x[i]);
    }
    return mean / (x + eps);
  }
  GRADNORM_INLINE static auto is_below(Pack x, float bound) {
    return Floats(x & 0x7fffffff) < bound;
  }
  // A CPU's NaN is an operand's or the default one, so in a moment its lower half is zero.
  GRADNORM_INLINE static bool takes_draw(Pack) { return true; }
  GRADNORM_INLINE static Floats to_float(Pack bits) { return Floats(bits); }
  GRADNORM_INLINE static Pack to_bits(Floats x) { return Pack(x); }
};

using HalfPack = Vector<uint16_t, kPackBytes / 2>;

// Rounds to half precision and keeps the elements' order, which a format's encode does not.
GRADNORM_INLINE HalfPack narrow(Floats x, DType dtype) {
  if (dtype == DType::bf16) return __builtin_convertvector(BF16::round(x) >> 16, HalfPack);
#if defined(__AVX512F__)
  return HalfPack(_mm512_cvtps_ph(x, 0));
#elif defined(__AVX2__)
  return HalfPack(_mm256_cvtps_ph(x, 0));
#else
  return __builtin_convertvector(F16::round(x), HalfPack);
#endif
}

// The hardware prefetcher stops at every 4 KB page. Unlike in measure, asking ahead measured faster
// here than more streams, of which there are already four or five.
// This must be inlined, and cannot be a lambda, or GCC drops the call as one that does nothing.
GRADNORM_INLINE void prefetch_bytes(const char* data, int bytes) {
  // AVX-512 asks further ahead, and only into the second-level cache.
  constexpr int kLocality = kPackBytes == 64 ? 1 : 3, kAhead = kPackBytes == 64 ? 1024 : 512;
  for (int at = 0; at < bytes; at += 64) __builtin_prefetch(data + at + kAhead, 0, kLocality);
}

// Asks for what comes some way after one cache line of the parameter, which starts at `element`.
template <int kSize, Precision kPrecision = Precision::nearest>
GRADNORM_INLINE void prefetch(const UpdateChunk& chunk, int element) {
  prefetch_bytes(chunk.parameter + element * kSize, 64);
  prefetch_bytes(chunk.gradient + element * kSize, 64);
#pragma GCC unroll 4
  for (int state = 0; state < kStates; ++state) {
    const int size = state_size(state, kPrecision, kSize);
    if (size) prefetch_bytes(chunk.state[state] + element * size, 64 / kSize * size);
  }
  if (chunk.weight) prefetch_bytes(chunk.weight + element * 2, 32);
}

// A pack of gradients as apply would leave it.
template <class Format>
GRADNORM_INLINE Pack clipped(Pack gradients, const AdamW<typename Format::Real>& rule) {
  Vector<typename Format::Real> parts[Format::kParts];
#pragma GCC unroll 2
  for (int part = 0; part < Format::kParts; ++part) {
    parts[part] = rule.clip(Format::decode(gradients, part));
  }
  return Format::encode(parts);
}

// Steps the pack at byte `at` of tensors that all have one format, and rounds to nearest.
template <class Format, bool kWhole>
GRADNORM_INLINE void update_pack(const UpdateChunk& chunk, int at, DType weight_dtype,
                                 const AdamW<typename Format::Real>& rule) {
  const int bytes = kWhole ? kPackBytes : chunk.elements * sizeof(typename Format::Bits) - at;
  const auto read = [&](const char* data) {
    return kWhole ? load(data + at) : load_tail(data + at, bytes);
  };
  const auto write = [&](char* data, Pack pack) { memcpy(data + at, &pack, bytes); };
  const Pack packs[] = {read(chunk.parameter), read(chunk.gradient), read(chunk.state[kExpAvg]),
                        read(chunk.state[kExpAvgSq])};
  constexpr int kParts = Format::kParts;
  Vector<typename Format::Real> parameter[kParts], exp_avg[kParts], exp_avg_sq[kParts];
#pragma GCC unroll 2
  for (int part = 0; part < kParts; ++part) {
    parameter[part] = Format::decode(packs[0], part);
    exp_avg[part] = Format::decode(packs[2], part);
    exp_avg_sq[part] = Format::decode(packs[3], part);
    rule.template step<Math>(parameter[part], Format::decode(packs[1], part), exp_avg[part],
                             exp_avg_sq[part]);
  }
  if (chunk.writes_back) write(chunk.gradient, clipped<Format>(packs[1], rule));
  write(chunk.parameter, Format::encode(parameter));
  write(chunk.state[kExpAvg], Format::encode(exp_avg));
  write(chunk.state[kExpAvgSq], Format::encode(exp_avg_sq));
  if constexpr (sizeof(typename Format::Bits) == 4) {
    if (!chunk.weight) return;
    const HalfPack weight = narrow(parameter[0], weight_dtype);
    memcpy(chunk.weight + at / 2, &weight, bytes / 2);
  }
}

template <class Format>
void update_as(const AdvancedRow& row, uint32_t index) {
  constexpr int kSize = sizeof(typename Format::Bits);
  const UpdateChunk chunk = chunk_of<kSize>(row, index);
  const AdamW<typename Format::Real> rule(row);
  const DType weight_dtype = row.weight_dtype();
  const int bytes = chunk.elements * kSize;
  int at = 0;
  for (; at + kPackBytes <= bytes; at += kPackBytes) {
    if (at % 64 == 0) prefetch<kSize>(chunk, at / kSize);
    update_pack<Format, true>(chunk, at, weight_dtype, rule);
  }
  if (at < bytes) update_pack<Format, false>(chunk, at, weight_dtype, rule);
}

constexpr int kLanes = kPackBytes / 4;

// The even and the odd elements of 2 * kLanes in a row, each in a lane of its own.
struct Pairs {
  Pack even, odd;
};

// Lane I of the result is element `index(I)` of a and b in a row. Compilers make this a shuffle.
template <class Index, int... I>
GRADNORM_INLINE Pack pick(Pack a, Pack b, Index index, std::integer_sequence<int, I...>) {
  return Pack{(index(I) < kLanes ? a : b)[index(I) % kLanes]...};
}
constexpr std::make_integer_sequence<int, kLanes> kEachLane;

template <int... I>
GRADNORM_INLINE Pack even_places(std::integer_sequence<int, I...>) {
  return Pack{2 * I...};
}

// Reads `count` elements of bf16 or fp32 as the bits of fp32, and pads them with zeros.
template <int kSize>
GRADNORM_INLINE Pairs load_pairs(const char* data, int count) {
  const auto read = [&](int at) {
    const int left = count * kSize - at;
    return left >= kPackBytes ? load(data + at) : left > 0 ? load_tail(data + at, left) : Pack{};
  };
  const Pack first = read(0);
  if (kSize == 2) return {first << 16, first & 0xffff0000};
  const Pack second = read(kPackBytes);
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC's shuffles would take twice as long
  const Floats low = _mm256_permute2f128_ps(Floats(first), Floats(second), 0x20);
  const Floats high = _mm256_permute2f128_ps(Floats(first), Floats(second), 0x31);
  return {Pack(_mm256_shuffle_ps(low, high, 0x88)), Pack(_mm256_shuffle_ps(low, high, 0xdd))};
#endif
  return {pick(
              first, second, [](int i) { return 2 * i; }, kEachLane),
          pick(first, second, [](int i) { return 2 * i + 1; }, kEachLane)};
}

// Each lane of the result has the lower half of `low` and the upper half of `high`.
GRADNORM_INLINE Pack halves_of(Pack low, Pack high) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Pack(_mm256_blend_epi16(__m256i(low), __m256i(high), 0xaa));
#else
  return (low & 0xffff) | (high & 0xffff0000);
#endif
}

template <int kSize>
GRADNORM_INLINE void store_pairs(char* data, int count, Pairs x) {
  const auto write = [&](int at, Pack pack) {
    const int left = count * kSize - at;
    if (left > 0) memcpy(data + at, &pack, left < kPackBytes ? left : kPackBytes);
  };
  if (kSize == 2) return write(0, halves_of(x.even >> 16, x.odd));
  const auto lower = [](int i) { return i / 2 + i % 2 * kLanes; };
  const auto upper = [](int i) { return i / 2 + i % 2 * kLanes + kLanes / 2; };
  write(0, pick(x.even, x.odd, lower, kEachLane));
  write(kPackBytes, pick(x.even, x.odd, upper, kEachLane));
}

using Bytes = Vector<uint8_t, kPackBytes / 2>;
using Shorts = Vector<uint16_t>;

GRADNORM_INLINE Shorts load_bytes(const char* data, int count) {
  Bytes bytes{};
  memcpy(&bytes, data, count);
#if defined(__AVX512F__)  // GCC would convert each half on its own
  return Shorts(_mm512_cvtepu8_epi16(__m256i(bytes)));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtepu8_epi16(__m128i(bytes)));
#else
  return __builtin_convertvector(bytes, Shorts);
#endif
}

// Writes the high and the low byte of `count` numbers.
GRADNORM_INLINE void store_bytes(char* highs, char* lows, int count, Shorts x) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // one pack instruction serves both
  const __m256i mixed = _mm256_packus_epi16(__m256i(x & 0xff), __m256i(x >> 8));
  const __m256i sorted = _mm256_permute4x64_epi64(mixed, 0xd8);
  const __m128i low = _mm256_castsi256_si128(sorted), high = _mm256_extracti128_si256(sorted, 1);
#else
  const Bytes low = __builtin_convertvector(x, Bytes),
              high = __builtin_convertvector(x >> 8, Bytes);
#endif
  memcpy(highs, &high, count);
  memcpy(lows, &low, count);
}

struct Stepped {
  Element<Pack> even, odd;
};

// Reads and steps `count` bf16 elements from element `at` on. They are at most a pack.
template <Precision kPrecision>
GRADNORM_INLINE Stepped step_pack(const UpdateChunk& chunk, int at, int count,
                                  const AdamW<float>& rule, uint32_t seed) {
  constexpr int kMoment = state_size(kExpAvg, kPrecision, 2);
  const Pairs weight = load_pairs<2>(chunk.parameter + 2 * at, count);
  const Pairs gradient = load_pairs<2>(chunk.gradient + 2 * at, count);
  const Pairs exp_avg = load_pairs<kMoment>(chunk.state[kExpAvg] + kMoment * at, count);
  const Pairs exp_avg_sq = load_pairs<kMoment>(chunk.state[kExpAvgSq] + kMoment * at, count);
  Pairs remainder{};
  if constexpr (has_remainder(kPrecision)) {
    const Pack both = Pack(load_bytes(chunk.state[kRemainderHigh] + at, count) << 8 |
                           load_bytes(chunk.state[kRemainderLow] + at, count));
    remainder = {Pack(Vector<int32_t>(both << 16) >> 16), Pack(Vector<int32_t>(both) >> 16)};
  }
  Stepped x{{weight.even, exp_avg.even, exp_avg_sq.even, remainder.even, {}},
            {weight.odd, exp_avg.odd, exp_avg_sq.odd, remainder.odd, {}}};
  const Pack keys = key_of(seed, chunk.first + at) + even_places(kEachLane) * kSpread;
  step_bf16<kPrecision, Math>(rule, keys, gradient.even, x.even);
  step_bf16<kPrecision, Math>(rule, keys + kSpread, gradient.odd, x.odd);
  if (chunk.writes_back) {
    const Pack pack = clipped<BF16>(gradient.even >> 16 | gradient.odd, rule);
    memcpy(chunk.gradient + 2 * at, &pack, 2 * count);
  }
  return x;
}

template <Precision kPrecision>
GRADNORM_INLINE void write_pack(const UpdateChunk& chunk, int at, int count, Stepped x) {
  constexpr int kMoment = state_size(kExpAvg, kPrecision, 2);
  auto& [even, odd] = x;
  round_bf16<kPrecision, Math>(even);
  round_bf16<kPrecision, Math>(odd);
  store_pairs<2>(chunk.parameter + 2 * at, count, {even.weight, odd.weight});
  store_pairs<kMoment>(chunk.state[kExpAvg] + kMoment * at, count, {even.exp_avg, odd.exp_avg});
  store_pairs<kMoment>(chunk.state[kExpAvgSq] + kMoment * at, count,
                       {even.exp_avg_sq, odd.exp_avg_sq});
  if constexpr (has_remainder(kPrecision)) {
    const Shorts both = Shorts(halves_of(even.remainder, odd.remainder << 16));
    store_bytes(chunk.state[kRemainderHigh] + at, chunk.state[kRemainderLow] + at, count, both);
  }
}

template <Precision kPrecision>
void update_bf16(const AdvancedRow& row, uint32_t index) {
  constexpr int kPack = 2 * kLanes;
  const UpdateChunk chunk = chunk_of<2, kPrecision>(row, index);
  const AdamW<float> rule(row);
  const uint32_t seed = row.seed;
  const int tail = chunk.elements % kPack, end = chunk.elements - tail;
  if (end) {
    // A pack is written one turn late, so that its rounding need not wait for its division.
    Stepped previous = step_pack<kPrecision>(chunk, 0, kPack, rule, seed);
#pragma GCC unroll 2
    for (int at = kPack; at < end; at += kPack) {
      if (at % 32 == 0) prefetch<2, kPrecision>(chunk, at);
      const Stepped next = step_pack<kPrecision>(chunk, at, kPack, rule, seed);
      write_pack<kPrecision>(chunk, at - kPack, kPack, previous);
      previous = next;
    }
    write_pack<kPrecision>(chunk, end - kPack, kPack, previous);
  }
  if (!tail) return;
  write_pack<kPrecision>(chunk, end, tail, step_pack<kPrecision>(chunk, end, tail, rule, seed));
}

// All that a skipped step writes.
template <class Format>
void scale_gradient(const AdvancedRow& row, uint32_t index) {
  constexpr int kSize = sizeof(typename Format::Bits);
  const UpdateChunk chunk = chunk_of<kSize>(row, index);
  if (!chunk.writes_back) return;
  rewrite<Format>(chunk.gradient, chunk.elements * kSize, Scale<typename Format::Real>(row.factor));
}

void chunk_update(const AdvancedRow& row, uint32_t index) {
  if (row.skips) {
    return with_format(row.dtype(),
                       [&](auto format) { scale_gradient<decltype(format)>(row, index); });
  }
  if (row.dtype() == DType::f32) return update_as<F32>(row, index);
  if (row.dtype() == DType::f64) return update_as<F64>(row, index);
  switch (row.precision()) {
    case Precision::nearest:
      return update_as<BF16>(row, index);
    case Precision::stochastic:
      return update_bf16<Precision::stochastic>(row, index);
    case Precision::fp32_weights:
      return update_bf16<Precision::fp32_weights>(row, index);
    case Precision::fp32:
      return update_bf16<Precision::fp32>(row, index);
  }
}

}  // namespace
}  // namespace gradnorm::cpu
