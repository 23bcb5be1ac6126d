"""Stochastic rounding, and fp32 weights as a bf16 and a remainder, as in csrc/update_bf16.h."""

import triton
import triton.language as tl

# These are the bits of fp32 magnitudes.
LARGEST_BF16, ROUNDS_TO_INFINITY = tl.constexpr(0x7F7F0000), tl.constexpr(0x7F7F8000)
INFINITY, MAGNITUDE = tl.constexpr(0x7F800000), tl.constexpr(0x7FFFFFFF)
SPREAD, MULTIPLIER = tl.constexpr(0x9E3779B1), tl.constexpr(0x93D765DD)


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    return x ^ (x >> 13)


@triton.jit
def draws_for(key: tl.tensor, weight: tl.tensor, gradient: tl.tensor) -> tuple:
    """Return 16 random bits for each element of the raw weight, of exp_avg and of exp_avg_sq."""
    noise = scramble(key + ((weight.to(tl.uint32) << 16) | gradient.to(tl.uint32)))
    for_weight = noise * MULTIPLIER
    for_exp_avg = for_weight * MULTIPLIER
    return for_weight >> 16, for_exp_avg >> 16, (for_exp_avg * MULTIPLIER) >> 16


@triton.jit
def round_stochastically(x: tl.tensor, draw: tl.tensor, BOUND: tl.constexpr) -> tl.tensor:
    """A magnitude from BOUND on is truncated."""
    bits = x.to(tl.uint32, bitcast=True)
    return (tl.where((bits & MAGNITUDE) < BOUND, bits + draw, bits) >> 16).to(tl.uint16)


@triton.jit
def add_remainder(weight: tl.tensor, high: tl.tensor, low: tl.tensor) -> tl.tensor:
    bits = weight.to(tl.uint32) << 16
    with_sign = (((high.to(tl.uint32) << 8) | low.to(tl.uint32)) ^ 0x8000) - 0x8000
    takes = ((bits & MAGNITUDE) > 0) & ((bits & MAGNITUDE) < INFINITY)
    return tl.where(takes, bits + with_sign, bits).to(tl.float32, bitcast=True)


@triton.jit
def split_remainder(x: tl.tensor) -> tuple:
    """Return the raw bf16 weight, and the high and the low byte of its remainder."""
    bits = x.to(tl.uint32, bitcast=True)
    fits = (bits & MAGNITUDE) < ROUNDS_TO_INFINITY
    weight, remainder = tl.where(fits, bits + 0x8000, bits), tl.where(fits, bits, 0x7FFF)
    return (weight >> 16).to(tl.uint16), (remainder >> 8).to(tl.uint8), remainder.to(tl.uint8)
