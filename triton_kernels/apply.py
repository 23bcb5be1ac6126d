"""Stage 5, apply: scales or clamps in place."""

import triton
import triton.language as tl

from gradnorm.backends.base import Action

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
    encode,
    fields_of,
    find_row,
    in_packs,
    is_whole,
    pointer,
    read,
)

SCALE, SCALE_EACH, CLIP, CLAMP = (tl.constexpr(int(action)) for action in Action)


@triton.jit
def operand_of(value: tl.tensor, limit: tl.tensor, ACTION: tl.constexpr) -> tl.tensor:
    """As Write::operand in csrc/arithmetic.h."""
    if ACTION == SCALE:
        operand = read(value)
    else:
        most = read(limit)
        operand = most
        if ACTION == CLIP:
            ratio = most / (read(value) + tl.full([], 1e-6, tl.float64))
            operand = tl.where((ratio > 1) | (most == INF), 1.0, ratio)
        operand = tl.where(most >= 0, operand, float("nan"))
    return operand


@triton.jit
def changed(raw: tl.tensor, operand: tl.tensor, ACTION: tl.constexpr) -> tl.tensor:
    x = decode(raw)
    if ACTION == CLAMP:
        most = operand.to(x.dtype)
        x = tl.where(x > most, most, tl.where(x < -most, -most, x))  # keeps a NaN element
        if most != most:
            x += most
    elif x.dtype == tl.float64:
        x *= operand
    else:  # a factor below fp32's normal range is applied in two steps, the first of them exact
        tiny = operand < 2.0**-100
        second = tl.where(tiny, operand * 2.0**100, operand).to(tl.float32)
        x = x * tl.where(tiny, 2.0**-100, 1.0) * second
    return encode(x, raw.dtype)


@triton.jit
def rewrite_all(
    data: tl.tensor, lanes: tl.tensor, count: tl.tensor, operand: tl.tensor, ACTION: tl.constexpr
) -> None:
    for start in range(0, count, lanes.shape[0]):
        inside = start + lanes < count
        tl.store(data + start, changed(tl.load(data + start, inside, 0), operand, ACTION), inside)


@triton.jit
def rewrite(
    data: tl.tensor, size: tl.tensor, whole: tl.tensor, operand: tl.tensor, ACTION: tl.constexpr
) -> None:
    SIZE: tl.constexpr = data.dtype.element_ty.primitive_bitwidth // 8
    if whole:
        lanes = tl.arange(0, UNROLL * TILE_BYTES // SIZE)
        aligned, count = in_packs(data, lanes, size // SIZE)
        rewrite_all(aligned, lanes, count, operand, ACTION)
    else:
        # With a factor for each tensor, the wider tile spills registers on sm_80.
        edge_lanes = tl.arange(0, TILE_BYTES // (4 if ACTION == SCALE_EACH else 2))
        rewrite_all(data + edge_lanes, edge_lanes, size // SIZE, operand, ACTION)


@triton.jit(do_not_specialize=["count", "chunks", "value", "limit"])
def apply_kernel(
    rows: tl.tensor,
    count: tl.int32,
    chunks: tl.int32,
    value: tl.tensor,
    limit: tl.tensor,
    ACTION: tl.constexpr,
) -> None:
    IDENTITY: tl.constexpr = INF if ACTION == CLAMP else 1.0
    end = chunks
    if ACTION != SCALE_EACH:
        shared = operand_of(value, limit, ACTION)
        end = tl.where(shared == IDENTITY, 0, chunks)
    for i in range(tl.program_id(0), end, tl.num_programs(0)):
        index = chunks - 1 - i  # backwards, because what measure read last is still in the cache
        row = find_row(rows, count, index)
        first_chunk, slot, dtype, _counts = fields_of(row)
        address, size, _offset = chunk_of(row, index - first_chunk)
        whole = is_whole(address, size)
        operand = read(value + slot) if ACTION == SCALE_EACH else shared
        if operand == IDENTITY:
            pass
        elif dtype == F32:
            rewrite(pointer(address, F32), size, whole, operand, ACTION)
        elif dtype == BF16:
            rewrite(pointer(address, BF16), size, whole, operand, ACTION)
        elif dtype == F16:
            rewrite(pointer(address, F16), size, whole, operand, ACTION)
        else:
            rewrite(pointer(address, F64), size, whole, operand, ACTION)
