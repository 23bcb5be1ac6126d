// What the statistics kernels find besides the norms.
#pragma once

#include "arithmetic.h"

namespace gradnorm {

// One for each slot, zero at the start. All are integers, so chunks may arrive in any order.
// gradnorm/stages/statistics.py and triton_kernels/statistics.py have the same layout.
struct Tally {
  unsigned long long peak;  // the bits of the largest magnitude as a double, which order alike
  unsigned long long zeros;
  unsigned long long nonfinite;
  unsigned long long elements;
};

struct ChunkStatistics {
  double norm;
  double peak;
  uint32_t nonzeros;  // in place of zeros, because a chunk's last pack is padded with those
  uint32_t nonfinite;
};

}  // namespace gradnorm
