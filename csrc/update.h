// AdamW's table and rule, which the CPU and CUDA kernels share.
#pragma once

#include "arithmetic.h"

namespace gradnorm {

// Counted in elements, since a row's tensors differ in width.
constexpr int64_t kChunkElements = kChunkBytes / 8;

// One parameter. Its tensors are dense and have the same strides. An empty one has a row too, for
// its step count. triton_kernels/update.py reads the same layout as eight int64.
struct UpdateRow {
  char* parameter;
  const char* gradient;
  char* exp_avg;
  char* exp_avg_sq;
  char* weight;  // the half-precision copy of an fp32 master, or null
  float* step;
  int64_t elements;
  uint32_t first_chunk;
  uint32_t tag;  // slot, dtype and the weight's dtype

  GRADNORM_INLINE static uint32_t make_tag(uint32_t slot, DType dtype, DType weight_dtype) {
    return slot | uint32_t(dtype) << kSlotBits | uint32_t(weight_dtype) << (kSlotBits + 2);
  }
  // The position of the gradient's factor.
  GRADNORM_INLINE uint32_t slot() const { return tag & (kMaxTensors - 1); }
  GRADNORM_INLINE DType dtype() const { return DType(tag >> kSlotBits & 3); }
  GRADNORM_INLINE DType weight_dtype() const { return DType(tag >> (kSlotBits + 2) & 3); }
  GRADNORM_INLINE uint32_t end_chunk() const {
    return first_chunk + (elements + kChunkElements - 1) / kChunkElements;
  }
};
static_assert(sizeof(UpdateRow) == 64);
using UpdateRows = RowsOf<UpdateRow>;

// What a parameter group's rows have in common. The pointers are on the rows' device.
struct Settings {
  Scalar lr;
  double beta1, beta2, eps, weight_decay;
  bool maximize;
  const double* factors;  // what to multiply the gradients by, indexed by slot; null for 1
  const bool* skipped;    // null for false

  GRADNORM_INLINE bool skips() const { return skipped && *skipped; }
};

// A row with the numbers that follow from its step count.
struct AdvancedRow : UpdateRow {
  double factor;
  double decay;       // 1 - lr * weight_decay
  double step_size;   // lr / (1 - beta1^step)
  double correction;  // 1 / sqrt(1 - beta2^step)
};

// Counts the step. It runs once for each row, and before any of the row's chunks.
GRADNORM_INLINE AdvancedRow advance(const UpdateRow& row, const Settings& settings) {
  const double step = *row.step += 1, lr = settings.lr.read();
  return {row, settings.factors ? settings.factors[row.slot()] : 1, 1 - lr * settings.weight_decay,
          lr / (1 - pow(settings.beta1, step)), 1 / sqrt(1 - pow(settings.beta2, step))};
}

// The unit of work: up to kChunkElements of one row.
struct UpdateChunk {
  char* parameter;
  const char* gradient;
  char* exp_avg;
  char* exp_avg_sq;
  char* weight;
  int bytes;  // of each tensor but the weight, which has half as many
};

GRADNORM_INLINE UpdateChunk chunk_of(const UpdateRow& row, uint32_t chunk) {
  const int64_t first = (chunk - row.first_chunk) * kChunkElements, left = row.elements - first;
  const int64_t size = item_size(row.dtype()), at = first * size;
  return {row.parameter + at,
          row.gradient + at,
          row.exp_avg + at,
          row.exp_avg_sq + at,
          row.weight ? row.weight + at / 2 : nullptr,
          int((left < kChunkElements ? left : kChunkElements) * size)};
}

template <class Real>
struct AdamW {
  Scale<Real> clip;
  Real beta1, gain1, beta2, gain2, eps, decay, step_size, correction;

  GRADNORM_INLINE AdamW(const AdvancedRow& row, const Settings& settings)
      : clip(row.factor),
        beta1(Real(settings.beta1)),
        gain1(Real(settings.maximize ? settings.beta1 - 1 : 1 - settings.beta1)),
        beta2(Real(settings.beta2)),
        gain2(Real(1 - settings.beta2)),
        eps(Real(settings.eps)),
        decay(Real(row.decay)),
        step_size(Real(row.step_size)),
        correction(Real(row.correction)) {}

  // V is Real or a vector of Real. Math has the `multiply_add` and `square_root` for it.
  template <class Math, class V>
  GRADNORM_INLINE void step(V& parameter, V gradient, V& exp_avg, V& exp_avg_sq) const {
    gradient = clip(gradient);
    exp_avg = Math::multiply_add(exp_avg, beta1, gain1 * gradient);
    exp_avg_sq = Math::multiply_add(exp_avg_sq, beta2, gain2 * gradient * gradient);
    const V divisor = Math::multiply_add(Math::square_root(exp_avg_sq), correction, V{} + eps);
    parameter = Math::multiply_add(parameter, decay, -step_size * (exp_avg / divisor));
  }
};

}  // namespace gradnorm
