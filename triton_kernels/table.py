"""Walks the table of csrc/table.h, and turns raw elements into numbers and back."""

import triton
import triton.language as tl

from gradnorm import _C

OPTIONS = {"num_warps": 8, "num_stages": 1, "enable_fp_fusion": True}
OPTIONS["sanitize_overflow"] = False  # the hashes wrap around, which TRITON_DEBUG would refuse
CHUNK_BYTES = tl.constexpr(_C.CHUNK_BYTES)
ROW_WORDS, SLOT_BITS = tl.constexpr(_C.ROW_WORDS), tl.constexpr(_C.SLOT_BITS)
SLOT_MASK = tl.constexpr(_C.MAX_TENSORS - 1)
TILE_BYTES = tl.constexpr(OPTIONS["num_warps"] * 32 * 16)  # one 16-byte load for each thread
UNROLL = tl.constexpr(4)
F16, BF16, F32, F64 = (tl.constexpr(code) for code in range(4))
INF = tl.constexpr(float("inf"))


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`mask & condition` for a scalar condition, where Triton 3.9's interpreter gives no mask."""
    return tl.where(condition, mask, False)


@triton.jit
def find_row(rows: tl.tensor, count: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(rows + ROW_WORDS * middle + 2).to(tl.int32) <= chunk
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    return rows + ROW_WORDS * low


@triton.jit
def fields_of(row: tl.tensor) -> tuple:
    """Return a row's first chunk, slot, dtype and counted flag."""
    word = tl.load(row + 2)
    tag = (word >> 32).to(tl.int32)
    slot, counted = tag & SLOT_MASK, ((tag >> (SLOT_BITS + 2)) & 1) != 0
    return word.to(tl.int32), slot, (tag >> SLOT_BITS) & 3, counted


@triton.jit
def chunk_of(row: tl.tensor, index_in_row: tl.tensor) -> tuple:
    """Return a chunk's address, its length in bytes and its offset in the tensor."""
    offset = index_in_row.to(tl.int64) * CHUNK_BYTES
    size = tl.minimum(tl.load(row + 1) - offset, CHUNK_BYTES).to(tl.int32)
    return tl.load(row) + offset, size, offset


@triton.jit
def is_whole(address: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return whether the chunk is made of whole, aligned 16-byte packs."""
    return (size % 16 == 0) & (address % 16 == 0)


@triton.jit
def in_packs(data: tl.tensor, lanes: tl.tensor, count: tl.tensor) -> tuple:
    """Return a whole chunk's pointers and count, so that the compiler sees its alignment."""
    PACK: tl.constexpr = 128 // data.dtype.element_ty.primitive_bitwidth
    return tl.multiple_of(data + lanes, 16), count // PACK * PACK


@triton.jit
def pointer(address: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == F16:
        data = address.to(tl.pointer_type(tl.float16))
    elif FORMAT == BF16:
        data = address.to(tl.pointer_type(tl.uint16))
    elif FORMAT == F32:
        data = address.to(tl.pointer_type(tl.float32))
    else:
        data = address.to(tl.pointer_type(tl.float64))
    return data


@triton.jit
def decode(raw: tl.tensor) -> tl.tensor:
    if raw.dtype == tl.uint16:
        x = (raw.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif raw.dtype == tl.float16:
        x = raw.to(tl.float32)
    else:
        x = raw
    return x


@triton.jit
def encode(x: tl.tensor, RAW: tl.constexpr) -> tl.tensor:
    if RAW == tl.uint16:  # bf16 travels as its bits, and is rounded to nearest even here
        bits = x.to(tl.uint32, bitcast=True)
        raw = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF).to(tl.uint16)
    else:
        raw = x.to(RAW)
    return raw


@triton.jit
def read(number: tl.tensor) -> tl.tensor:
    """Return a float64 that is given by address, or by value as its bits."""
    if number.dtype.is_ptr():
        value = tl.load(number).to(tl.float64)
    else:
        value = number.to(tl.int64).to(tl.float64, bitcast=True)
    return value
