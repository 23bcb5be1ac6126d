// Saves a model's buffers, or after a skipped step gives them their saved values back.
#pragma once

#include "table.h"

namespace gradnorm {

// Up to kChunkBytes of one buffer.
struct SavedSpan {
  char* live;
  char* saved;
  int64_t bytes;
  // At the end of a sound step, an element whose bits without the sign are above `largest` goes
  // back to its saved value too. `width` is its bytes, or 0 for a buffer without that rule.
  int64_t width, largest;
};

template <class Bits>
GRADNORM_INLINE void keep_if_sound(const SavedSpan& span, int64_t index) {
  Bits& live = reinterpret_cast<Bits*>(span.live)[index];
  Bits& saved = reinterpret_cast<Bits*>(span.saved)[index];
  const uint64_t magnitude = live & ((uint64_t{1} << (8 * sizeof(Bits) - 1)) - 1);
  const Bits value = magnitude > uint64_t(span.largest) ? saved : live;
  live = saved = value;
}

// Takes every `stride`-th element from `first` on.
GRADNORM_INLINE void keep_sound_values(const SavedSpan& span, int first, int stride) {
  for (int64_t at = first; at * span.width < span.bytes; at += stride) {
    if (span.width == 2) keep_if_sound<uint16_t>(span, at);
    if (span.width == 4) keep_if_sound<uint32_t>(span, at);
    if (span.width == 8) keep_if_sound<uint64_t>(span, at);
  }
}

struct RestoreArguments {
  const SavedSpan* spans;
  int64_t count;
  const bool* skipped;  // null to save
};

}  // namespace gradnorm
