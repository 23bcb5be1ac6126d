"""Stage 3, join: packs and unpacks the buffer of the all-reduce, as csrc/join.h does.

Every argument is an int64: a count, a flag, an address or the bits of a float64.
"""

import torch
import triton
import triton.language as tl

from gradnorm import _C

from .fingerprint import mix
from .table import INF, OPTIONS, only_if

LANES = tl.constexpr(256)
FAILED, HAS_FP64, HAS_ANY, SUM_RANKS, MAX_RANKS, ABSENT = (tl.constexpr(at) for at in range(6))
SIGNATURE, HEADER_SIZE = tl.constexpr(7), tl.constexpr(_C.HEADER_SIZE)
MIRROR = tl.constexpr(2.0**50)
# Left to itself, ptxas saves registers for blocks that are never there, and spills.
JOIN_OPTIONS = OPTIONS | {"num_warps": 4} | ({} if torch.version.hip else {"maxnreg": 168})


def kernel_of_words(function: triton.JITFunction) -> triton.JITFunction:
    """Compiled once, whatever the values and the alignment of its arguments."""
    code = function.__code__
    return triton.jit(function, do_not_specialize=list(code.co_varnames[: code.co_argcount]))


@triton.jit
def at(address: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(TYPE))


@triton.jit
def real(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def read_scalar(
    address: tl.tensor, is_fp64: tl.tensor, bits: tl.tensor, index: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Scalar::read of csrc/arithmetic.h."""
    given = only_if(address != 0, inside)
    double = tl.load(at(address, tl.float64) + index, only_if(is_fp64 != 0, given), 0.0)
    single = tl.load(at(address, tl.float32) + index, only_if(is_fp64 == 0, given), 0.0)
    return tl.where(given, tl.where(is_fp64 != 0, double, single.to(tl.float64)), real(bits))


@triton.jit
def read_one(address: tl.tensor, is_fp64: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return read_scalar(address, is_fp64, bits, tl.zeros([], tl.int32), tl.full([], 1, tl.int1))


@triton.jit
def no_gradient() -> tl.tensor:
    """-0.0, built from its bits, since Triton turns the constant into 0.0."""
    return real(tl.full([], 1, tl.int64) << 63)


@triton.jit
def power(x: tl.tensor, p: tl.tensor) -> tl.tensor:
    return tl.where(p == 1, x, tl.where(p == 2, x * x, tl.exp2(tl.log2(x) * p)))


@triton.jit
def root(x: tl.tensor, p: tl.tensor) -> tl.tensor:
    return tl.where(p == 1, x, tl.where(p == 2, tl.sqrt(x), tl.exp2(tl.log2(x) / p)))


@triton.jit
def shifted(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    half = tl.exp2(exponent / 2)
    return x * half * half


@triton.jit
def encode_norm(
    norm: tl.tensor, unit: tl.tensor, p: tl.tensor, first: tl.tensor, step: tl.tensor
) -> tl.tensor:
    # On the bits, because a GPU's abs need not clear a NaN's sign.
    size = real(norm.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF)
    return tl.where(step == 0, size, power(shifted(size, -(first + unit * step)), p))


@triton.jit
def decode_norms(
    sums: tl.tensor,
    inside: tl.tensor,
    p: tl.tensor,
    units: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
) -> tl.tensor:
    norms = tl.load(sums, inside, 0.0)
    if step != 0:
        norms = shifted(root(norms, p), first)
        for unit in range(1, units):
            larger = shifted(root(tl.load(sums + unit, inside, 0.0), p), first + unit * step)
            norms = tl.where(norms == INF, larger, norms)
    return norms


@triton.jit
def ranks_agree(header: tl.tensor) -> tl.tensor:
    ranks = tl.load(header + SUM_RANKS)
    adds = ranks != 0
    agree = (tl.load(header + FAILED) == 0) & ((ranks == 0) | (tl.load(header + MAX_RANKS) == 0))
    for half in tl.static_range(2):
        part, check = (
            tl.load(header + SIGNATURE + 2 * half),
            tl.load(header + SIGNATURE + 2 * half + 1),
        )
        mean = part / tl.where(adds, ranks, 1.0)
        no_variance = (mean == tl.floor(mean)) & (check == ranks * mean * mean)
        agree &= tl.where(adds, no_variance, part + check == MIRROR)
    absent = tl.load(header + ABSENT) + tl.load(header + ABSENT + 1)
    return agree & tl.where(adds, absent == 0, absent == MIRROR)


@triton.jit
def mixed(word: tl.tensor, number: tl.tensor) -> tl.tensor:
    """The position -1 makes the fingerprint's mix add nothing."""
    return mix(word + number.to(tl.uint64, bitcast=True), tl.full([], -1, tl.int64))


@kernel_of_words
def pack_kernel(
    p_bits: tl.int64,
    units: tl.int64,
    first_bits: tl.int64,
    step_bits: tl.int64,
    names: tl.int64,
    per_name: tl.int64,
    buffer: tl.int64,
    size: tl.int64,
    total: tl.int64,
    norms: tl.int64,
    sources: tl.int64,
    rank_code_bits: tl.int64,
    failed: tl.int64,
    has_fp64: tl.int64,
    has_any: tl.int64,
    absent_bits: tl.int64,
    signature: tl.int64,
    limit: tl.int64,
    limit_fp64: tl.int64,
    limit_bits: tl.int64,
    scale: tl.int64,
    scale_fp64: tl.int64,
    scale_bits: tl.int64,
) -> None:
    p, first, step, rank_code = (
        real(p_bits),
        real(first_bits),
        real(step_bits),
        real(rank_code_bits),
    )
    header, lanes = at(buffer, tl.float64), tl.arange(0, LANES)
    tl.store(header + FAILED, tl.where(failed != 0, rank_code, 0.0))
    tl.store(header + HAS_FP64, has_fp64.to(tl.float64))
    tl.store(header + HAS_ANY, has_any.to(tl.float64))
    tl.store(header + SUM_RANKS, (step != 0).to(tl.float64))
    tl.store(header + MAX_RANKS, (step == 0).to(tl.float64))
    tl.store(header + ABSENT, real(absent_bits))
    tl.store(header + ABSENT + 1, tl.where(step == 0, MIRROR - real(absent_bits), 0.0))
    hashed = mixed(signature.to(tl.int64).to(tl.uint64), read_one(limit, limit_fp64, limit_bits))
    hashed = mixed(hashed, read_one(scale, scale_fp64, scale_bits))
    for half in tl.static_range(2):
        part = ((hashed >> (16 * half)) & 0xFFFF).to(tl.float64)
        tl.store(header + SIGNATURE + 2 * half, part)
        tl.store(header + SIGNATURE + 2 * half + 1, tl.where(step == 0, MIRROR - part, part * part))

    used = tl.where(total != 0, units + names * tl.where(per_name != 0, 2 + units, 1), 0)
    for start in range(used + HEADER_SIZE, size, LANES):
        tl.store(header + start + lanes, 0.0, start + lanes < size)
    if total != 0:
        whole = tl.load(at(total, tl.float64))
        for start in range(0, units, LANES):
            encoded = encode_norm(whole, start + lanes, p, first, step)
            tl.store(header + HEADER_SIZE + start + lanes, encoded, start + lanes < units)
        faults = header + HEADER_SIZE + units
        for start in range(0, names, LANES):
            name = start + lanes
            inside = name < names
            source = tl.load(at(sources, tl.int32) + name, inside, -1)
            norm = tl.load(at(norms, tl.float64) + (source >> 1), source >= 0, 0.0)
            tl.store(faults + name, tl.where(norm < INF, 0.0, rank_code), inside)
            if per_name != 0:
                bits = norm.to(tl.int64, bitcast=True)
                present = (source >= 0) & (bits != no_gradient().to(tl.int64, bitcast=True))
                tl.store(faults + names + name, present.to(tl.float64), inside)
                share = tl.where(((source & 1) == 0) & (norm < INF), 0.0, norm)
                for unit in range(0, units):
                    sums = faults + 2 * names + name * units + unit
                    tl.store(sums, encode_norm(share, unit, p, first, step), inside)


@kernel_of_words
def unpack_kernel(
    p_bits: tl.int64,
    units: tl.int64,
    first_bits: tl.int64,
    step_bits: tl.int64,
    names: tl.int64,
    per_name: tl.int64,
    buffer: tl.int64,
    total: tl.int64,
    rounded: tl.int64,
) -> None:
    header = at(buffer, tl.float64)
    p, first, step = real(p_bits), real(first_bits), real(step_bits)
    norm = decode_norms(header + HEADER_SIZE, total != 0, p, units, first, step)
    norm = tl.where(ranks_agree(header), norm, INF)  # which zeroes the gradients, as in csrc/join.h
    tl.store(at(total, tl.float64), norm)
    tl.store(at(rounded, tl.float32), norm.to(tl.float32))
