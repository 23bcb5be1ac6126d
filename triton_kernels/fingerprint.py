"""Adds each chunk's share to its tensor's fingerprint, as csrc/arithmetic.h defines it."""

import triton
import triton.language as tl

from .table import (
    TILE_BYTES,
    UNROLL,
    chunk_of,
    fields_of,
    find_row,
    in_packs,
    is_whole,
)

TILE = tl.constexpr(UNROLL * TILE_BYTES // 8)
EDGE_TILE = tl.constexpr(256)


@triton.jit
def stir(x: tl.tensor, MULTIPLIER: tl.constexpr) -> tl.tensor:
    x ^= x.to(tl.uint32).to(tl.uint64) * tl.full([], MULTIPLIER, tl.uint64)
    return (x << 32) | (x >> 32)


@triton.jit
def mix(words: tl.tensor, positions: tl.tensor) -> tl.tensor:
    x = words + (positions + 1).to(tl.uint64) * tl.full([], 0x9E3779B97F4A7C15, tl.uint64)
    return stir(stir(stir(stir(x, 0x85EBCA6A), 0xC2B2AE36), 0x9E3779B2), 0xA7D4EB2E)


@triton.jit(do_not_specialize=["count", "chunks"])
def fingerprint_kernel(rows: tl.tensor, count: tl.int32, chunks: tl.int32, out: tl.tensor) -> None:
    for index in range(tl.program_id(0), chunks, tl.num_programs(0)):
        row = find_row(rows, count, index)
        first_chunk, slot, _dtype, _counts = fields_of(row)
        address, size, offset = chunk_of(row, index - first_chunk)
        if is_whole(address, size):
            lanes = tl.arange(0, TILE)
            aligned, end = in_packs(address.to(tl.pointer_type(tl.uint64)), lanes, size // 8)
            sums = tl.zeros([TILE], tl.uint64)
            for start in range(0, end, TILE):
                inside = start + lanes < end
                mixed = mix(tl.load(aligned + start, inside, 0), offset // 8 + start + lanes)
                sums += tl.where(inside, mixed, 0)
            share = tl.sum(sums)
        else:
            data = address.to(tl.pointer_type(tl.uint8))
            edge_sums = tl.zeros([EDGE_TILE], tl.uint64)
            for start in range(0, tl.cdiv(size, 8), EDGE_TILE):
                at = start + tl.arange(0, EDGE_TILE)
                words = tl.zeros([EDGE_TILE], tl.uint64)
                for byte in tl.static_range(8):
                    part = tl.load(data + 8 * at + byte, 8 * at + byte < size, 0)
                    words |= part.to(tl.uint64) << (8 * byte)
                edge_sums += tl.where(8 * at < size, mix(words, offset // 8 + at), 0)
            share = tl.sum(edge_sums)
        tl.atomic_add(out + slot, share.to(tl.int64, bitcast=True), sem="relaxed")
