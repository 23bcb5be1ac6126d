// One chunk's share of its tensor's fingerprint.
#pragma once

#include "pack.h"

namespace gradnorm::cpu {
namespace {

uint64_t chunk_fingerprint(const Chunk& chunk) {
  constexpr int kWords = kPackBytes / 8;
  Vector<uint64_t> keys{}, sums{}, last{};
  for (int lane = 0; lane < kWords; ++lane) keys[lane] = kStep * (chunk.offset / 8 + lane + 1);
  for_each_pack(chunk.data, chunk.bytes, [&](Pack pack) {
    last = mix(Vector<uint64_t>(pack) + keys);
    sums += last;
    keys += kStep * kWords;
  });
  // Take back the words of the last pack that are all padding.
  const int real_words = (chunk.bytes - 1) % kPackBytes / 8 + 1;
  uint64_t sum = 0;
  for (int lane = 0; lane < kWords; ++lane)
    sum += sums[lane] - (lane < real_words ? 0 : last[lane]);
  return sum;
}

}  // namespace
}  // namespace gradnorm::cpu
