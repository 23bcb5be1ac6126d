// Scales or clamps one chunk in place.
#pragma once

#include "pack.h"

namespace gradnorm::cpu {
namespace {

template <class Format, class Operation>
void rewrite(char* data, int64_t bytes, Operation operation) {
  const auto changed = [&](Pack pack) {
    Vector<typename Format::Real> parts[Format::kParts];
    for (int part = 0; part < Format::kParts; ++part) {
      parts[part] = operation(Format::decode(pack, part));
    }
    return Format::encode(parts);
  };
  const int64_t at = bytes / kPackBytes * kPackBytes;
  for_each_pack(data, at, [&](Pack pack, int64_t offset) {
    pack = changed(pack);
    memcpy(data + offset, &pack, kPackBytes);
  });
  if (at < bytes) {
    const Pack pack = changed(load_tail(data + at, bytes - at));
    memcpy(data + at, &pack, bytes - at);
  }
}

void chunk_apply(const Chunk& chunk, DType dtype, Action action, double operand) {
  with_format(dtype, [&](auto format) {
    using Format = decltype(format);
    using Real = typename Format::Real;
    if (action == Action::clamp) {
      rewrite<Format>(chunk.data, chunk.bytes, Clamp<Real>(operand));
    } else {
      rewrite<Format>(chunk.data, chunk.bytes, Scale<Real>(operand));
    }
  });
}

}  // namespace
}  // namespace gradnorm::cpu
