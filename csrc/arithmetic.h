// The arguments and the scalar arithmetic that the CPU and CUDA kernels share.
#pragma once

#include <math.h>

#include "table.h"

namespace gradnorm {

// Where measure writes. All pointers are on the tensors' device.
struct Norms {
  double* total;        // null to stop at the shares, which only CUDA takes
  double* shares;       // each chunk's share of the total
  double* chunk_norms;  // each chunk's norm, counted or not; only with per_tensor
  Row* rows;            // room for a copy of the table; only with per_tensor
  double* per_tensor;   // indexed by slot, or null
  float* rounded;       // the total once more in fp32, or null

  // The doubles of scratch memory that `use_scratch` divides up.
  static int64_t scratch_size(Rows table, bool per_tensor) {
    return per_tensor ? 2 * table.chunks() + table.count * sizeof(Row) / 8 : table.chunks();
  }
  void use_scratch(double* scratch, Rows table) {
    shares = scratch;
    if (!per_tensor) return;
    chunk_norms = scratch + table.chunks();
    rows = reinterpret_cast<Row*>(chunk_norms + table.chunks());
  }
};

// A number given by value, or read on the device so that the host never waits for it.
struct Scalar {
  const void* data;
  bool is_fp64;
  double value;

  GRADNORM_INLINE double read(uint32_t index = 0) const {
    if (!data) return value;
    return is_fp64 ? static_cast<const double*>(data)[index]
                   : static_cast<const float*>(data)[index];
  }
};

enum class Action : int {
  scale,       // multiply by `value`
  scale_each,  // multiply by `value[slot]`
  clip,        // multiply by the coefficient that takes the norm `value` down to `limit`
  clamp,       // clamp to ±`limit`
};

struct Write {
  Action action;
  Scalar value;
  Scalar limit;

  // A limit on the device cannot be refused without a sync, so a bad one gives NaN.
  GRADNORM_INLINE double operand(uint32_t slot) const {
    if (action == Action::scale) return value.read();
    if (action == Action::scale_each) return value.read(slot);
    const double most = limit.read();
    if (!(most >= 0)) return NAN;
    if (action == Action::clamp) return most;
    if (most == INFINITY) return 1;
    const double ratio = most / (value.read() + 1e-6);
    return ratio > 1 ? 1 : ratio;
  }
  GRADNORM_INLINE bool changes_nothing(double operand) const {
    return operand == (action == Action::clamp ? INFINITY : 1);
  }
};

// The operations of apply. V is Real or a vector of Real.
template <class Real>
struct Scale {
  // A factor below fp32's normal range is applied in two steps, the first of them exact.
  Real first, second;

  GRADNORM_INLINE explicit Scale(double factor) {
    const bool tiny = sizeof(Real) == 4 && factor < 0x1p-100;
    first = Real(tiny ? 0x1p-100 : 1);
    second = Real(tiny ? factor * 0x1p100 : factor);
  }
  template <class V>
  GRADNORM_INLINE V operator()(V x) const {
    return x * first * second;
  }
};

template <class Real>
struct Clamp {
  Real limit;

  GRADNORM_INLINE explicit Clamp(double most) : limit(Real(most)) {}
  // Comparisons, unlike min and max, keep a NaN element. A NaN limit gives NaN everywhere.
  template <class V>
  GRADNORM_INLINE V operator()(V x) const {
    const V most = V{} + limit;
    const V clamped = x > most ? most : x < -most ? -most : x;
    return limit == limit ? clamped : most;
  }
};

GRADNORM_INLINE bool is_finite(double x) { return fabs(x) < INFINITY; }

// Whether a plain sum of powers, added up as Real, lost nothing to overflow or underflow.
template <class Real>
GRADNORM_INLINE bool in_range(double sum) {
  return sum >= (sizeof(Real) == 4 ? 0x1p-90 : 0x1p-900) && sum < INFINITY;
}

// One element's term in a sum that is scaled by the largest magnitude.
template <class Real>
GRADNORM_INLINE double scaled_power(Real x, double peak, double p) {
  if (p == 1 || p == 2) {
    const double ratio = fabs(double(x)) / peak;
    return p == 1 ? ratio : ratio * ratio;
  }
  // Below p = 1 the root magnifies errors, and ratios that vanish in fp32 still matter.
  if (sizeof(Real) == 4 && p > 1) return powf(fabsf(float(x)) / float(peak), float(p));
  return pow(fabs(double(x)) / peak, p);
}

GRADNORM_INLINE double root(double sum, double p) {
  return p == 1 ? sum : p == 2 ? sqrt(sum) : pow(sum, 1 / p);
}

// An uncounted chunk adds nothing to the total, but its NaN or inf still shows there.
GRADNORM_INLINE void store_chunk_norm(const Norms& out, const Row& row, uint32_t chunk,
                                      double norm) {
  out.shares[chunk] = row.counted() || !is_finite(norm) ? norm : 0;
  if (out.per_tensor) out.chunk_norms[chunk] = norm;
}

GRADNORM_INLINE void store_total(const Norms& out, double norm) {
  *out.total = norm;
  if (out.rounded) *out.rounded = float(norm);
}

// A fingerprint is the sum, modulo 2^64, of mix(word + kStep * (position + 1)) over a tensor's
// 8-byte words, the last one padded with zeros. mix is a bijection, so a change to one word always
// shows. It multiplies 32 bits by 32, because AVX2 and GPUs have no wider product.
constexpr uint64_t kStep = 0x9e3779b97f4a7c15;

// An even multiplier makes this a bijection.
struct Stir {
  template <class V>
  GRADNORM_INLINE V operator()(V x, uint32_t multiplier) const {
    x ^= (x & 0xffffffff) * uint64_t{multiplier};
    return x << 32 | x >> 32;
  }
};

template <class V, class Round = Stir>
GRADNORM_INLINE V mix(V x, Round stir = {}) {
  return stir(stir(stir(stir(x, 0x85ebca6a), 0xc2b2ae36), 0x9e3779b2), 0xa7d4eb2e);
}

}  // namespace gradnorm
