// AdamW's step on bf16 elements, stored so that small updates are not lost. The CPU and CUDA
// kernels share it. triton_kernels/update_bf16.py and backends/torch_bf16.py give the same bits.
//
// Numbers are passed as the bits of an fp32, whose upper half is a bf16. Bits is uint32_t or a
// vector of them, and Math converts it with `to_float` and `to_bits`. Its `is_below` compares a
// magnitude, and `takes_draw` is false for a NaN that a draw would carry into the sign.
#pragma once

#include "update.h"

namespace gradnorm {

constexpr float kLargestBf16 = 0x1.fep127f;
constexpr float kRoundsToInfinity = 0x1.ffp127f;

// What an element's place in its tensor, and the step, add to its random bits. The keys of
// neighbours are kSpread apart.
GRADNORM_INLINE uint32_t key_of(uint32_t seed, uint32_t place) { return seed + place * kSpread; }

// Returns 32 random bits. The weight and the gradient set apart two tensors that have the same
// keys. They are as the step reads them, so the bits are the same on every backend.
template <class Bits>
GRADNORM_INLINE Bits noise_for(Bits key, Bits weight, Bits gradient) {
  return scramble(key + (weight | gradient >> 16));
}

// Three draws of 16 bits come from those 32: the upper halves of their products with these. They
// are powers of a random number generator's multiplier, and so spread evenly over all triples.
constexpr uint32_t kForWeight = 0x93d765dd, kForExpAvg = kForWeight * kForWeight,
                   kForExpAvgSq = kForExpAvg * kForWeight;

// With a draw added, the upper half of x is x rounded away from zero with the probability that its
// lower half gives. A finite weight stays finite. A NaN here is quiet, so its upper half is a NaN.
template <class Math, class Bits>
GRADNORM_INLINE Bits round_weight(Bits x, Bits draw) {
  return x + (Math::is_below(x, kLargestBf16) ? draw : Bits{});
}

// A moment beyond the largest bf16 may become infinite, as it may when it is rounded to nearest.
template <class Math, class Bits>
GRADNORM_INLINE Bits round_moment(Bits x, Bits draw) {
  return x + (Math::takes_draw(x) ? draw : Bits{});
}

// Returns the fp32 weight, given the remainder extended by its sign. The user may have overwritten
// the bf16 weight, and an old remainder would turn a zero or an infinity into NaN, so those take
// none. They are the two numbers that doubling leaves alone. A NaN stays one with any remainder.
template <class Math, class Bits>
GRADNORM_INLINE Bits add_remainder(Bits weight, Bits remainder) {
  const auto x = Math::to_float(weight);
  return weight + (x + x != x ? remainder : Bits{});
}

// Leaves the nearest bf16 in the upper half of `weight`, and returns the remainder in the lower
// half of the result. Ties go away from zero, since ties to even would need a 17th bit. A finite
// weight that would round to infinity becomes the largest that does not.
template <class Math, class Bits>
GRADNORM_INLINE Bits split_remainder(Bits& weight) {
  const auto fits = Math::is_below(weight, kRoundsToInfinity);
  const Bits remainder = fits ? weight : Bits{} + 0x7fff;
  weight += fits ? Bits{} + 0x8000 : Bits{};
  return remainder;
}

// An element's numbers on their way through a step.
template <class Bits>
struct Element {
  Bits weight, exp_avg, exp_avg_sq;
  Bits remainder;  // only where the precision has one
  Bits noise;      // which step_bf16 leaves for round_bf16
};

// Takes the step in fp32.
template <Precision kPrecision, class Math, class Bits>
GRADNORM_INLINE void step_bf16(const AdamW<float>& rule, Bits key, Bits gradient,
                               Element<Bits>& x) {
  x.noise = noise_for(key, x.weight, gradient);
  if constexpr (has_remainder(kPrecision)) x.weight = add_remainder<Math>(x.weight, x.remainder);
  auto parameter = Math::to_float(x.weight);
  auto mean = Math::to_float(x.exp_avg), square = Math::to_float(x.exp_avg_sq);
  rule.template step<Math>(parameter, Math::to_float(gradient), mean, square);
  x.weight = Math::to_bits(parameter);
  x.exp_avg = Math::to_bits(mean);
  x.exp_avg_sq = Math::to_bits(square);
}

// Rounds the results of step_bf16. The bits that the precision does not store then mean nothing.
template <Precision kPrecision, class Math, class Bits>
GRADNORM_INLINE void round_bf16(Element<Bits>& x) {
  if constexpr (has_remainder(kPrecision)) {
    x.remainder = split_remainder<Math>(x.weight);
  } else {
    x.weight = round_weight<Math>(x.weight, x.noise * kForWeight >> 16);
  }
  if constexpr (kPrecision != Precision::fp32) {
    x.exp_avg = round_moment<Math>(x.exp_avg, x.noise * kForExpAvg >> 16);
    x.exp_avg_sq = round_moment<Math>(x.exp_avg_sq, x.noise * kForExpAvgSq >> 16);
  }
}

}  // namespace gradnorm
