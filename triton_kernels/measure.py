"""Stage 2, measure: the norm of every chunk in one read, then the norm of those norms."""

import math

import triton
import triton.language as tl

from .table import (
    BF16,
    CHUNK_BYTES,
    F16,
    F32,
    F64,
    INF,
    ROW_WORDS,
    TILE_BYTES,
    UNROLL,
    chunk_of,
    decode,
    fields_of,
    find_row,
    in_packs,
    is_whole,
    pointer,
    read,
)

GENERAL, L1, L2, PEAK = (tl.constexpr(code) for code in range(4))
SLOW_TILE = tl.constexpr(256)


def order_of(p: float) -> int:
    return {1: L1, 2: L2, math.inf: PEAK}.get(p, GENERAL).value


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """As integers NaN is above inf, which is above the rest. A float maximum drops NaN."""
    if x.dtype == tl.float64:
        bits = x.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF
    else:
        bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return bits


@triton.jit
def fold(
    folded: tl.tensor, data: tl.tensor, count: tl.tensor, LOADS: tl.constexpr, ORDER: tl.constexpr
) -> tl.tensor:
    TILE: tl.constexpr = folded.shape[0]
    for start in range(0, count, LOADS * TILE):
        for u in tl.static_range(LOADS):
            at = start + u * TILE
            x = decode(tl.load(data + at, at + tl.arange(0, TILE) < count, 0))
            if ORDER == L1:
                folded += tl.abs(x)
            elif ORDER == L2:
                folded = tl.fma(x, x, folded)
            else:
                folded = tl.maximum(folded, magnitude(x))
    return folded


@triton.jit
def scan(data: tl.tensor, count: tl.tensor, whole: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """The plain sum of powers or, for PEAK, the largest magnitude."""
    SIZE: tl.constexpr = data.dtype.element_ty.primitive_bitwidth // 8
    TILE: tl.constexpr = TILE_BYTES // SIZE
    REAL: tl.constexpr = tl.float64 if SIZE == 8 else tl.float32
    lanes = tl.arange(0, TILE)
    # An fp32 sum takes CHUNK_BYTES / TILE_BYTES = 16 terms. Both paths give a lane the same ones,
    # so the result does not depend on the address.
    folded = tl.zeros([TILE], REAL)
    if ORDER == PEAK:
        folded = magnitude(folded)
    if whole:
        aligned, end = in_packs(data, lanes, count)
        folded = fold(folded, aligned, end, UNROLL, ORDER)
    else:  # loads single elements, and unrolling those would take the fast path's registers
        folded = fold(folded, data + lanes, count, 4 if SIZE == 8 else 1, ORDER)
    if ORDER == PEAK:
        result = tl.max(folded).to(REAL, bitcast=True).to(tl.float64)
    else:
        result = tl.sum(folded.to(tl.float64))
    return result


@triton.jit
def root(total: tl.tensor, p: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    if ORDER == L2:
        total = tl.sqrt(total)
    elif ORDER == GENERAL:
        total = tl.exp2(tl.log2(total) / p)
    return total


@triton.jit
def scaled_sum(
    data: tl.tensor, count: tl.tensor, peak: tl.tensor, p: tl.tensor, ORDER: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros([SLOW_TILE], tl.float64)
    for start in range(0, count, SLOW_TILE):
        at = start + tl.arange(0, SLOW_TILE)
        ratio = tl.abs(decode(tl.load(data + at, at < count, 0)).to(tl.float64)) / peak
        if ORDER == L2:
            ratio *= ratio
        elif ORDER == GENERAL:
            ratio = tl.exp2(tl.log2(ratio) * p)
        sums += ratio
    return tl.sum(sums)


@triton.jit
def norm_of(
    data: tl.tensor, count: tl.tensor, whole: tl.tensor, p: tl.tensor, ORDER: tl.constexpr
) -> tl.tensor:
    IS_FP64: tl.constexpr = data.dtype.element_ty == tl.float64
    total = tl.zeros([], tl.float64)
    if ORDER == L1 or ORDER == L2:
        total = scan(data, count, whole, ORDER)
    if (total >= (2.0**-900 if IS_FP64 else 2.0**-90)) & (total < INF):
        norm = root(total, p, ORDER)
    else:
        norm = scan(data, count, whole, PEAK)
        if ORDER != PEAK:
            if (norm > 0) & (norm < INF):
                norm *= root(scaled_sum(data, count, norm, p, ORDER), p, ORDER)
    return norm


@triton.jit(do_not_specialize=["count", "chunks", "p_bits"])
def measure_kernel(
    rows: tl.tensor,
    count: tl.int32,
    chunks: tl.int32,
    p_bits: tl.int64,
    shares: tl.tensor,
    chunk_norms: tl.tensor,
    ORDER: tl.constexpr,
) -> None:
    p = read(p_bits)
    for index in range(tl.program_id(0), chunks, tl.num_programs(0)):
        row = find_row(rows, count, index)
        first_chunk, _slot, dtype, counts = fields_of(row)
        address, size, _offset = chunk_of(row, index - first_chunk)
        whole = is_whole(address, size)
        if dtype == F32:
            norm = norm_of(pointer(address, F32), size // 4, whole, p, ORDER)
        elif dtype == BF16:
            norm = norm_of(pointer(address, BF16), size // 2, whole, p, ORDER)
        elif dtype == F16:
            norm = norm_of(pointer(address, F16), size // 2, whole, p, ORDER)
        else:
            norm = norm_of(pointer(address, F64), size // 8, whole, p, ORDER)
        # An uncounted chunk adds nothing to the total, but its NaN or inf still shows there.
        tl.store(shares + index, tl.where(counts, norm, tl.where(norm < INF, 0.0, norm)))
        if chunk_norms is not None:
            tl.store(chunk_norms + index, norm)


@triton.jit(do_not_specialize=["chunks", "p_bits"])
def finish_kernel(
    rows: tl.tensor,
    chunks: tl.int32,
    p_bits: tl.int64,
    shares: tl.tensor,
    chunk_norms: tl.tensor,
    total: tl.tensor,
    rounded: tl.tensor,
    per_tensor: tl.tensor,
    ORDER: tl.constexpr,
) -> None:
    """Program 0 finishes the total, and program i + 1 the tensor in row i."""
    p = read(p_bits)
    if tl.program_id(0) == 0:
        norm = norm_of(shares, chunks, False, p, ORDER)
        tl.store(total, norm)
        if rounded is not None:
            tl.store(rounded, norm.to(tl.float32))
    elif per_tensor is not None:
        row = rows + ROW_WORDS * (tl.program_id(0) - 1)
        first_chunk, slot, _dtype, _counts = fields_of(row)
        count = tl.cdiv(tl.load(row + 1), CHUNK_BYTES).to(tl.int32)
        tl.store(per_tensor + slot, norm_of(chunk_norms + first_chunk, count, False, p, ORDER))
