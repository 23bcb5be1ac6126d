"""Gives masters the values that were written to their half-precision weights."""

import triton
import triton.language as tl

from .table import (
    BF16,
    F16,
    F32,
    TILE_BYTES,
    chunk_of,
    decode,
    encode,
    fields_of,
    find_row,
    in_packs,
    is_whole,
    pointer,
)

TILE = tl.constexpr(TILE_BYTES // 2)
EDGE_TILE = tl.constexpr(256)


@triton.jit
def follow_tile(weights: tl.tensor, masters: tl.tensor, inside: tl.tensor) -> None:
    raw, master = tl.load(weights, inside, 0), tl.load(masters, inside, 0)
    written = decode(raw)
    differs = decode(encode(master, raw.dtype)) != written
    if tl.max(differs.to(tl.int32)) != 0:  # a mask of single elements would split the stores
        tl.store(masters, tl.where(differs, written, master), inside)


@triton.jit
def follow_chunk(
    address: tl.tensor, size: tl.tensor, master: tl.tensor, FORMAT: tl.constexpr
) -> None:
    weights, masters = pointer(address, FORMAT), pointer(master, F32)
    if is_whole(address | master, size):
        lanes = tl.arange(0, TILE)
        aligned_weights, end = in_packs(weights, lanes, size // 2)
        aligned_masters, _ = in_packs(masters, lanes, end)
        for start in range(0, end, TILE):
            follow_tile(aligned_weights + start, aligned_masters + start, start + lanes < end)
    else:
        for start in range(0, size // 2, EDGE_TILE):
            at = start + tl.arange(0, EDGE_TILE)
            follow_tile(weights + at, masters + at, at < size // 2)


@triton.jit(do_not_specialize=["count", "chunks"])
def follow_kernel(rows: tl.tensor, count: tl.int32, chunks: tl.int32, masters: tl.tensor) -> None:
    for index in range(tl.program_id(0), chunks, tl.num_programs(0)):
        row = find_row(rows, count, index)
        first_chunk, slot, dtype, _counts = fields_of(row)
        address, size, offset = chunk_of(row, index - first_chunk)
        master = tl.load(masters + slot) + 2 * offset
        if dtype == BF16:
            follow_chunk(address, size, master, BF16)
        else:
            follow_chunk(address, size, master, F16)
