// The CPU kernels' main loops, each in a function of its own, for check_vectors.py to read.
#include "cpu/apply.h"
#include "cpu/measure.h"

using namespace gradnorm;
using namespace gradnorm::cpu;

#define LOOP extern "C" __attribute__((flatten))
#define LOOPS(Format)                                                                           \
  LOOP double squares_##Format(char* data, int64_t bytes, Pack& seen) {                         \
    return power_sum<Format, 2>(data, bytes, [&](Pack pack) { seen |= pack; });                 \
  }                                                                                             \
  LOOP double peak_##Format(char* data, int64_t bytes) { return peak_of<Format>(data, bytes); } \
  LOOP void scale_##Format(char* data, int64_t bytes, double factor) {                          \
    rewrite<Format>(data, bytes, Scale<Format::Real>(factor));                                  \
  }                                                                                             \
  LOOP void clamp_##Format(char* data, int64_t bytes, Format::Real limit) {                     \
    if (limit != limit) return; /* leaves a loop without branches */                            \
    rewrite<Format>(data, bytes, Clamp<Format::Real>(limit));                                   \
  }

LOOPS(F16)
LOOPS(BF16)
LOOPS(F32)
LOOPS(F64)
