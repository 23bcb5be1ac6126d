// Takes AdamW's step on one chunk.
#pragma once

#include "../update.h"
#include "pack.h"

namespace gradnorm::cpu {
namespace {

struct Math {
  template <class V, class Real>
  GRADNORM_INLINE static V multiply_add(V x, Real factor, V term) {
    return x * factor + term;
  }
  // Compilers turn this loop into one instruction.
  template <class V>
  GRADNORM_INLINE static V square_root(V x) {
    for (unsigned i = 0; i < sizeof x / sizeof x[0]; ++i) {
      x[i] = sizeof x[0] == 4 ? __builtin_sqrtf(x[i]) : __builtin_sqrt(x[i]);
    }
    return x;
  }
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
GRADNORM_INLINE void prefetch(const UpdateChunk& chunk, int at) {
  // With AVX-512, further ahead and only into the second-level cache.
  constexpr int kLocality = kPackBytes == 64 ? 1 : 3;
  at += kPackBytes == 64 ? 1024 : 512;
  __builtin_prefetch(chunk.parameter + at, 0, kLocality);
  __builtin_prefetch(chunk.gradient + at, 0, kLocality);
  __builtin_prefetch(chunk.exp_avg + at, 0, kLocality);
  __builtin_prefetch(chunk.exp_avg_sq + at, 0, kLocality);
  if (chunk.weight) __builtin_prefetch(chunk.weight + at / 2, 0, kLocality);
}

template <class Format, bool kWhole>
GRADNORM_INLINE void update_pack(const UpdateChunk& chunk, int at, DType weight_dtype,
                                 const AdamW<typename Format::Real>& rule) {
  const int bytes = kWhole ? kPackBytes : chunk.bytes - at;
  const auto read = [&](const char* data) {
    return kWhole ? load(data + at) : load_tail(data + at, bytes);
  };
  const auto write = [&](char* data, Pack pack) { memcpy(data + at, &pack, bytes); };
  const Pack packs[] = {read(chunk.parameter), read(chunk.gradient), read(chunk.exp_avg),
                        read(chunk.exp_avg_sq)};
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
  write(chunk.parameter, Format::encode(parameter));
  write(chunk.exp_avg, Format::encode(exp_avg));
  write(chunk.exp_avg_sq, Format::encode(exp_avg_sq));
  if constexpr (sizeof(typename Format::Bits) == 4) {
    if (!chunk.weight) return;
    const HalfPack weight = narrow(parameter[0], weight_dtype);
    memcpy(chunk.weight + at / 2, &weight, bytes / 2);
  }
}

template <class Format>
void update_as(const AdvancedRow& row, uint32_t index, const Settings& settings) {
  const UpdateChunk chunk = chunk_of(row, index);
  const AdamW<typename Format::Real> rule(row, settings);
  const DType weight_dtype = row.weight_dtype();
  int at = 0;
  for (; at + kPackBytes <= chunk.bytes; at += kPackBytes) {
    if (at % 64 == 0) prefetch(chunk, at);
    update_pack<Format, true>(chunk, at, weight_dtype, rule);
  }
  if (at < chunk.bytes) update_pack<Format, false>(chunk, at, weight_dtype, rule);
}

void chunk_update(const AdvancedRow& row, uint32_t index, const Settings& settings) {
  if (row.dtype() == DType::f32) return update_as<F32>(row, index, settings);
  if (row.dtype() == DType::bf16) return update_as<BF16>(row, index, settings);
  update_as<F64>(row, index, settings);
}

}  // namespace
}  // namespace gradnorm::cpu
