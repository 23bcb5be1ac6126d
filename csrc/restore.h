// Saves a model's buffers, or after a skipped step gives them their saved values back.
#pragma once

#include <cstdint>

namespace gradnorm {

// Up to kChunkBytes of one buffer.
struct SavedSpan {
  char* live;
  char* saved;
  int64_t bytes;
};

struct RestoreArguments {
  const SavedSpan* spans;
  int64_t count;
  const bool* skipped;  // null to save
};

}  // namespace gradnorm
