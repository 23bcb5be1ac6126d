// Join and decide work on a few numbers for each parameter, so one block of threads runs them on a
// GPU and one thread on the CPU. Their code is written once, for a `Threads` like the one below.
#pragma once

#include "arithmetic.h"

#ifdef __CUDACC__
#define GRADNORM_DEVICE __device__ __forceinline__
#else
#define GRADNORM_DEVICE inline
#endif

namespace gradnorm {

struct OneThread {
  static constexpr int kCount = 1;
  int index() const { return 0; }
  // Every thread calls these, and gets the same result.
  double sum(double value) const { return value; }
  double max(double value) const { return value; }
  void sync() const {}
};

}  // namespace gradnorm
