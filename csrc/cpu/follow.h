// Gives one chunk of a master the values that were written to its half-precision weight.
#pragma once

#include "update.h"

namespace gradnorm::cpu {
namespace {

// The inverse of `narrow`.
template <DType kDType>
GRADNORM_INLINE Floats widen(HalfPack x) {
  if (kDType == DType::bf16) return BF16::decode(__builtin_convertvector(x, Pack), 0);
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(x));
#else
  return F16::decode(__builtin_convertvector(x, Pack), 0);
#endif
}

template <DType kDType>
void follow_as(const Chunk& weights, char* masters) {
  // Calls visit(master, weight, offset, bytes) for each pack of the masters.
  const auto for_each_pair = [&](auto visit) {
    const int bytes = 2 * weights.bytes, whole = bytes / kPackBytes * kPackBytes;
    HalfPack weight;
    for_each_pack(masters, whole, [&](Pack master, int64_t at) {
      memcpy(&weight, weights.data + at / 2, sizeof weight);
      visit(Floats(master), weight, at, kPackBytes);
    });
    if (whole == bytes) return;
    HalfPack last{};
    memcpy(&last, weights.data + whole / 2, (bytes - whole) / 2);
    visit(Floats(load_tail(masters + whole, bytes - whole)), last, whole, bytes - whole);
  };
  // Most chunks were not written, and are only read. The second pass finds its chunk in the cache.
  HalfPack differs{};
  for_each_pair([&](Floats master, HalfPack weight, int64_t, int) {
    differs |= narrow(master, kDType) ^ weight;
  });
  const HalfPack none{};
  if (!memcmp(&differs, &none, sizeof none)) return;
  for_each_pair([&](Floats master, HalfPack weight, int64_t at, int bytes) {
    const Floats written = widen<kDType>(weight);
    const Floats followed = widen<kDType>(narrow(master, kDType)) == written ? master : written;
    memcpy(masters + at, &followed, bytes);
  });
}

void chunk_follow(const Chunk& weights, DType dtype, char* masters) {
  if (dtype == DType::bf16) return follow_as<DType::bf16>(weights, masters);
  follow_as<DType::f16>(weights, masters);
}

}  // namespace
}  // namespace gradnorm::cpu
