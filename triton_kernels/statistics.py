"""Stage 2 with statistics: measure's norms, and each tensor's largest magnitude and counts."""

import triton
import triton.language as tl

from .measure import L1, L2, PEAK, SLOW_TILE, magnitude, root, scaled_sum
from .table import (
    BF16,
    F16,
    F32,
    F64,
    INF,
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

# Tally in csrc/statistics.h.
MAX_ABS, ZEROS, NONFINITE, ELEMENTS, TALLY_WORDS = (tl.constexpr(at) for at in range(5))


@triton.jit
def fold_all(
    sums: tl.tensor, data: tl.tensor, count: tl.tensor, LOADS: tl.constexpr, ORDER: tl.constexpr
) -> tuple:
    """Each lane's sum of powers, largest magnitude and count of nonzero elements."""
    TILE: tl.constexpr = sums.shape[0]
    peaks, nonzeros = magnitude(sums), tl.zeros([TILE], tl.int32)
    for start in range(0, count, LOADS * TILE):
        for u in tl.static_range(LOADS):
            at = start + u * TILE
            x = decode(tl.load(data + at, at + tl.arange(0, TILE) < count, 0))
            if ORDER == L1:
                sums += tl.abs(x)
            elif ORDER == L2:
                sums = tl.fma(x, x, sums)
            bits = magnitude(x)
            peaks = tl.maximum(peaks, bits)
            nonzeros += (bits != 0).to(tl.int32)
    return sums, peaks, nonzeros


@triton.jit
def count_nonfinite(data: tl.tensor, count: tl.tensor) -> tl.tensor:
    counts = tl.zeros([SLOW_TILE], tl.int32)
    for start in range(0, count, SLOW_TILE):
        at = start + tl.arange(0, SLOW_TILE)
        counts += tl.where(tl.abs(decode(tl.load(data + at, at < count, 0))) < INF, 0, 1)
    return tl.sum(counts)


@triton.jit
def statistics_of(
    data: tl.tensor,
    count: tl.tensor,
    whole: tl.tensor,
    p: tl.tensor,
    tally: tl.tensor,
    ORDER: tl.constexpr,
) -> tl.tensor:
    """Adds the chunk to `tally`, and returns its norm."""
    SIZE: tl.constexpr = data.dtype.element_ty.primitive_bitwidth // 8
    TILE: tl.constexpr = TILE_BYTES // SIZE
    REAL: tl.constexpr = tl.float64 if SIZE == 8 else tl.float32
    lanes, sums = tl.arange(0, TILE), tl.zeros([TILE], REAL)
    if whole:
        aligned, end = in_packs(data, lanes, count)
        sums, peaks, nonzeros = fold_all(sums, aligned, end, UNROLL, ORDER)
    else:
        sums, peaks, nonzeros = fold_all(sums, data + lanes, count, 1, ORDER)
    peak = tl.max(peaks).to(REAL, bitcast=True).to(tl.float64)
    tl.atomic_max(tally + MAX_ABS, magnitude(peak), sem="relaxed")
    tl.atomic_add(tally + ZEROS, (count - tl.sum(nonzeros)).to(tl.int64), sem="relaxed")
    tl.atomic_add(tally + ELEMENTS, count.to(tl.int64), sem="relaxed")
    if magnitude(peak) >= 0x7FF0000000000000:  # inf; rare, so the chunk is read again
        tl.atomic_add(tally + NONFINITE, count_nonfinite(data, count).to(tl.int64), sem="relaxed")
    total = tl.sum(sums.to(tl.float64))
    if (total >= (2.0**-900 if SIZE == 8 else 2.0**-90)) & (total < INF):  # as in measure.norm_of
        norm = root(total, p, ORDER)
    else:
        norm = peak
        if ORDER != PEAK:
            if (norm > 0) & (norm < INF):
                norm *= root(scaled_sum(data, count, norm, p, ORDER), p, ORDER)
    return norm


@triton.jit(do_not_specialize=["count", "chunks", "p_bits"])
def statistics_kernel(
    rows: tl.tensor,
    count: tl.int32,
    chunks: tl.int32,
    p_bits: tl.int64,
    shares: tl.tensor,
    chunk_norms: tl.tensor,
    tallies: tl.tensor,
    ORDER: tl.constexpr,
) -> None:
    p = read(p_bits)
    for index in range(tl.program_id(0), chunks, tl.num_programs(0)):
        row = find_row(rows, count, index)
        first_chunk, slot, dtype, counts = fields_of(row)
        address, size, _offset = chunk_of(row, index - first_chunk)
        whole, tally = is_whole(address, size), tallies + TALLY_WORDS * slot
        if dtype == F32:
            norm = statistics_of(pointer(address, F32), size // 4, whole, p, tally, ORDER)
        elif dtype == BF16:
            norm = statistics_of(pointer(address, BF16), size // 2, whole, p, tally, ORDER)
        elif dtype == F16:
            norm = statistics_of(pointer(address, F16), size // 2, whole, p, tally, ORDER)
        else:
            norm = statistics_of(pointer(address, F64), size // 8, whole, p, tally, ORDER)
        tl.store(shares + index, tl.where(counts, norm, tl.where(norm < INF, 0.0, norm)))
        if chunk_norms is not None:
            tl.store(chunk_norms + index, norm)
