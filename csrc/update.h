// AdamW's table and rule, which the CPU and CUDA kernels share.
#pragma once

#include "arithmetic.h"
#include "update_state.h"

namespace gradnorm {

// A chunk is counted in elements, since a row's tensors differ in width.
constexpr int64_t kChunkElements = kChunkBytes / 8;

// One parameter's tensors, which are dense and have the same strides.
struct UpdateTensors {
  char* parameter;
  char* gradient;
  char* state[kStates];  // null where the precision has none
  char* weight;          // the half-precision copy of an fp32 master, or null
  int64_t elements;
  uint32_t first_chunk;
  uint32_t tag;  // slot, dtype, the weight's dtype and precision

  GRADNORM_INLINE static uint32_t make_tag(uint32_t slot, DType dtype, DType weight_dtype,
                                           Precision precision) {
    return slot | uint32_t(dtype) << kSlotBits | uint32_t(weight_dtype) << (kSlotBits + 2) |
           uint32_t(precision) << (kSlotBits + 4);
  }
  // The position of the gradient's factor.
  GRADNORM_INLINE uint32_t slot() const { return tag & (kMaxTensors - 1); }
  GRADNORM_INLINE DType dtype() const { return DType(tag >> kSlotBits & 3); }
  GRADNORM_INLINE DType weight_dtype() const { return DType(tag >> (kSlotBits + 2) & 3); }
  GRADNORM_INLINE Precision precision() const { return Precision(tag >> (kSlotBits + 4) & 3); }
  // Rows of one kind take one launch on a GPU.
  GRADNORM_INLINE uint32_t kind() const { return uint32_t(dtype()) << 2 | uint32_t(precision()); }
  GRADNORM_INLINE uint32_t end_chunk() const {
    return first_chunk + (elements + kChunkElements - 1) / kChunkElements;
  }
};

// The numbers of one parameter's step. Each row has its own, so a table can hold any groups.
struct Settings {
  union {
    double lr;
    const void* lr_address;  // on the row's device
  };
  double beta1, beta2, eps, weight_decay;
  uint32_t shard;     // which part of a DTensor the row is; 0 for a whole tensor
  uint16_t lr_bytes;  // 4 or 8 for an fp32 or fp64 at lr_address, and 0 for lr itself
  uint16_t maximize;

  GRADNORM_INLINE double read_lr() const {
    return lr_bytes ? Scalar{lr_address, lr_bytes == 8, 0}.read() : lr;
  }
};

// An empty parameter has a row too, for its step count. A table's rows are sorted by kind.
// triton_kernels/update.py reads the same layout as sixteen int64.
struct UpdateRow : UpdateTensors {
  float* step;
  Settings settings;
};
static_assert(sizeof(UpdateRow) == 128);
using UpdateRows = RowsOf<UpdateRow>;

// What a Clipper or a loss scaler asks of all rows. The pointers are on the rows' device.
struct Clip {
  const double* factors;  // what to multiply the gradients by, indexed by slot; null for 1
  const bool* skipped;    // null for false
  bool writes_back;       // whether to store the multiplied gradients, also on a skipped step

  GRADNORM_INLINE bool skips() const { return skipped && *skipped; }
};

// Multiples of this odd number, 2^32 over the golden ratio, lie far apart.
constexpr uint32_t kSpread = 0x9e3779b1;

// Half of a hash, which a product with an odd number completes. It is a bijection, so a uniform
// word gives a uniform result.
template <class Bits>
GRADNORM_INLINE Bits scramble(Bits x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  return x ^ x >> 13;
}

// A row with the numbers that follow from its step count. The second moment's bias correction,
// sqrt(1 - beta2^step), is part of eps and step_size, which saves each element a product.
struct AdvancedRow : UpdateTensors {
  double factor, beta1, beta2;
  double eps;        // eps * correction
  double decay;      // 1 - lr * weight_decay
  double step_size;  // lr * correction / (1 - beta1^step)
  uint32_t seed;     // of stochastic rounding
  bool maximize, skips, writes_back;
};
static_assert(sizeof(AdvancedRow) == 128);

// The count is fp32, as torch's is, where adding 1 to 2^24 changes nothing. The random bits need a
// new count at each step, so from there it goes round the even numbers up to 2^25.
GRADNORM_INLINE float next_count(float count) {
  return count < 0x1p24f ? count + 1 : count < 0x1p25f ? count + 2 : 0x1p24f;
}

// Counts the step. It runs once for each row, and before any of the row's chunks.
GRADNORM_INLINE AdvancedRow advance(const UpdateRow& row, const Clip& clip) {
  const Settings& settings = row.settings;
  const bool skips = clip.skips();
  const float count = next_count(*row.step);
  if (!skips) *row.step = count;
  const double factor = clip.factors ? clip.factors[row.slot()] : 1, lr = settings.read_lr();
  const double correction = sqrt(1 - pow(settings.beta2, double(count)));
  // The seed holds nothing that differs between replicas or tied copies, such as a name or a slot.
  const uint32_t of_step = scramble(uint32_t(int64_t(count)) * kSpread + settings.shard);
  return {row,
          factor == factor ? factor : double(NAN),  // with no payload for a moment to inherit
          settings.beta1,
          settings.beta2,
          settings.eps * correction,
          1 - lr * settings.weight_decay,
          lr * correction / (1 - pow(settings.beta1, double(count))),
          scramble(of_step * kSpread + uint32_t(row.elements)),
          settings.maximize != 0,
          skips,
          clip.writes_back && factor != 1};
}

// The unit of work: up to kChunkElements of one row.
struct UpdateChunk {
  char* parameter;
  char* gradient;
  char* state[kStates];
  char* weight;
  int elements;
  uint32_t first;  // the place of its first element in the row, modulo 2^32
  bool writes_back;
};

// kSize is the bytes of one element of the parameter.
template <int kSize, Precision kPrecision = Precision::nearest>
GRADNORM_INLINE UpdateChunk chunk_of(const AdvancedRow& row, uint32_t index) {
  const int64_t first = (index - row.first_chunk) * kChunkElements, left = row.elements - first;
  UpdateChunk chunk{row.parameter + first * kSize,
                    row.gradient + first * kSize,
                    {},
                    kSize == 4 && row.weight ? row.weight + first * 2 : nullptr,
                    int(left < kChunkElements ? left : kChunkElements),
                    uint32_t(first),
                    row.writes_back};
  for (int state = 0; state < kStates; ++state) {
    const int size = state_size(state, kPrecision, kSize);
    if (size) chunk.state[state] = row.state[state] + first * size;
  }
  return chunk;
}

// The rule itself, which is the same however its numbers are stored.
template <class Real>
struct AdamW {
  Scale<Real> clip;
  Real beta1, gain1, beta2, gain2, eps, decay, step_size;

  GRADNORM_INLINE explicit AdamW(const AdvancedRow& row)
      : clip(row.factor),
        beta1(Real(row.beta1)),
        gain1(Real(row.maximize ? row.beta1 - 1 : 1 - row.beta1)),
        beta2(Real(row.beta2)),
        gain2(Real(1 - row.beta2)),
        eps(Real(row.eps)),
        decay(Real(row.decay)),
        step_size(Real(row.step_size)) {}

  // V is Real or a vector of Real. Math has the `multiply_add` for it, and `direction`, which is
  // exp_avg / (sqrt(exp_avg_sq) + eps) with each operation rounded as IEEE 754 says.
  template <class Math, class V>
  GRADNORM_INLINE void step(V& parameter, V gradient, V& exp_avg, V& exp_avg_sq) const {
    gradient = clip(gradient);
    exp_avg = Math::multiply_add(exp_avg, beta1, gain1 * gradient);
    exp_avg_sq = Math::multiply_add(exp_avg_sq, beta2, gain2 * gradient * gradient);
    const V direction = Math::direction(exp_avg, exp_avg_sq, eps);
    parameter = Math::multiply_add(parameter, decay, -step_size * direction);
  }
};

}  // namespace gradnorm
