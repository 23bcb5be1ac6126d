"""Stochastic rounding, and fp32 weights as a bf16 and a remainder, as in csrc/update_bf16.h.

torch has no unsigned arithmetic, so words are int32 here, and a right shift needs a mask.
"""

import torch
from torch import Tensor

_LARGEST_BF16 = torch.finfo(torch.bfloat16).max
_ROUNDS_TO_INFINITY = float.fromhex("0x1.ffp127")
_SPREAD, _MULTIPLIER = 0x9E3779B1, 0x93D765DD


def _bits(x: Tensor) -> Tensor:
    return x.float().view(torch.int32)


def _upper_half(word: Tensor) -> Tensor:
    return word >> 16 & 0xFFFF


def _truncated(bits: Tensor) -> Tensor:
    return (bits >> 16).to(torch.int16).view(torch.bfloat16)


def _times(x: Tensor, multiplier: int) -> Tensor:
    return x * ((multiplier + 2**31) % 2**32 - 2**31)


def _scramble(x: Tensor) -> Tensor:
    x = _times(x ^ _upper_half(x), 0x85EBCA6B)
    return x ^ (x >> 13 & 0x7FFFF)


def seed_of(count: Tensor, shard: int, elements: int) -> Tensor:
    of_step = _scramble((count.long() * _SPREAD + shard).int())
    return _scramble((of_step.long() * _SPREAD + elements).int())


def draws_for(seed: Tensor, layout: Tensor, weight: Tensor, gradient: Tensor) -> list[Tensor]:
    """Return 16 random bits for each element of the weight, of exp_avg and of exp_avg_sq.

    The strides and the offset of `layout` give the elements' places in their parameter.
    """
    keys = seed.long() + layout.storage_offset() * _SPREAD % 2**32
    for size, stride in zip(layout.shape, layout.stride()):
        keys = keys[..., None] + torch.arange(size, device=seed.device) * (stride * _SPREAD % 2**32)
    noise = _scramble(keys.int() + (_bits(weight) | _upper_half(_bits(gradient))))
    return [_upper_half(_times(noise, _MULTIPLIER**power)) for power in (1, 2, 3)]


def round_stochastically(x: Tensor, draw: Tensor, bound: float = _LARGEST_BF16) -> Tensor:
    """A magnitude from `bound` on is truncated."""
    return _truncated(_bits(x) + draw * (x.abs() < bound))


def add_remainder(weight: Tensor, high: Tensor, low: Tensor) -> Tensor:
    with_sign = ((high.int() << 8 | low) ^ 0x8000) - 0x8000
    takes = weight.isfinite() & (weight != 0)
    return (_bits(weight) + with_sign * takes).view(torch.float32)


def split_remainder(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the bf16 weight, and the high and the low byte of its remainder."""
    bits, fits = _bits(x), x.abs() < _ROUNDS_TO_INFINITY
    weight, remainder = torch.where(fits, bits + 0x8000, bits), torch.where(fits, bits, 0x7FFF)
    return _truncated(weight), (remainder >> 8 & 0xFF).byte(), (remainder & 0xFF).byte()
