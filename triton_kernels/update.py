"""The stage update: AdamW's step. It walks the table of csrc/update.h.

The programs that share a row all need its step count, so a kernel of its own counts the step first.
"""

import triton
import triton.language as tl

from gradnorm import _C

from .table import BF16, F32, F64, SLOT_BITS, TILE_BYTES, decode, encode, only_if
from .update_bf16 import (
    INFINITY,
    LARGEST_BF16,
    SPREAD,
    add_remainder,
    draws_for,
    round_stochastically,
    scramble,
    split_remainder,
)

CHUNK_ELEMENTS, ROW_WORDS = tl.constexpr(_C.CHUNK_ELEMENTS), tl.constexpr(_C.UPDATE_ROW_WORDS)
SLOT_MASK, THREADS = tl.constexpr(_C.MAX_TENSORS - 1), tl.constexpr(TILE_BYTES.value // 16)
# These are the words of an UpdateRow.
PARAMETER, GRADIENT, EXP_AVG, EXP_AVG_SQ, HIGH, LOW = (tl.constexpr(word) for word in range(6))
WEIGHT, ELEMENTS, CHUNK_AND_TAG, STEP, LR = (tl.constexpr(word) for word in range(6, 11))
BETA1, BETA2, EPS, WEIGHT_DECAY, SHARD_AND_FLAGS = (tl.constexpr(word) for word in range(11, 16))
NEAREST, STOCHASTIC, FP32_WEIGHTS, FP32 = (tl.constexpr(code) for code in range(4))
# advance_kernel leaves these words for each row, as in AdvancedRow.
FACTOR, DECAY, STEP_SIZE, CORRECTED_EPS = (tl.constexpr(word) for word in range(4))
SEED, SKIPS, WRITES_BACK, ADVANCED_WORDS = (tl.constexpr(word) for word in range(4, 8))
# A program takes no fewer rows than it has threads, also on AMD, so that only one thread reads each
# step count.
ADVANCED_ROWS = tl.constexpr(512)


@triton.jit
def number_at(word: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(word, inside, 0).to(tl.float64, bitcast=True)


@triton.jit
def one_minus_power(beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    return tl.where(beta > 0, 1 - tl.exp(step * tl.log(tl.where(beta > 0, beta, 0.5))), 1)


@triton.jit
def read_lr(row: tl.tensor, lr_bytes: tl.tensor, inside: tl.tensor) -> tl.tensor:
    word = tl.load(row + LR, inside, 0)
    single = tl.load(word.to(tl.pointer_type(tl.float32)), lr_bytes == 4, 0).to(tl.float64)
    double = tl.load(word.to(tl.pointer_type(tl.float64)), lr_bytes == 8, 0)
    return tl.where(lr_bytes == 0, word.to(tl.float64, bitcast=True), single + double)


@triton.jit(do_not_specialize=["count", "writes_back"])
def advance_kernel(
    rows: tl.tensor,
    count: tl.int32,
    advanced: tl.tensor,
    factors: tl.tensor,
    skipped: tl.tensor,
    writes_back: tl.int32,
) -> None:
    """As `advance` in csrc/update.h."""
    index = tl.program_id(0) * ADVANCED_ROWS + tl.arange(0, ADVANCED_ROWS)
    inside = index < count
    steps = inside
    if skipped is not None:
        steps = only_if(tl.load(skipped) == 0, inside)
    row, out = rows + ROW_WORDS * index, advanced + ADVANCED_WORDS * index
    counter = tl.load(row + STEP, inside, 0).to(tl.pointer_type(tl.float32))
    old = tl.load(counter, inside, 0)
    counted = tl.where(old < 2.0**24, old + 1, tl.where(old < 2.0**25, old + 2, 2.0**24))
    tl.store(counter, counted, steps)

    factor = tl.full([ADVANCED_ROWS], 1, tl.float64)
    if factors is not None:
        slot = (tl.load(row + CHUNK_AND_TAG, inside, 0) >> 32) & SLOT_MASK
        factor = tl.load(factors + slot, inside, 1)
    tl.store(out + FACTOR, factor, inside)
    tl.store(out + SKIPS, tl.where(steps, 0.0, 1.0), inside)
    tl.store(out + WRITES_BACK, tl.where(factor == 1, 0, writes_back).to(tl.float64), inside)

    last = tl.load(row + SHARD_AND_FLAGS, inside, 0)
    step, rate = counted.to(tl.float64), read_lr(row, (last >> 32) & 0xFFFF, inside)
    correction = tl.sqrt(one_minus_power(number_at(row + BETA2, inside), step))
    step_size = rate * correction / one_minus_power(number_at(row + BETA1, inside), step)
    tl.store(out + DECAY, 1 - rate * number_at(row + WEIGHT_DECAY, inside), inside)
    tl.store(out + STEP_SIZE, step_size, inside)
    tl.store(out + CORRECTED_EPS, number_at(row + EPS, inside) * correction, inside)
    of_step = scramble(counted.to(tl.int64).to(tl.uint32) * SPREAD + last.to(tl.uint32))
    seed = scramble(of_step * SPREAD + tl.load(row + ELEMENTS, inside, 0).to(tl.uint32))
    tl.store(out + SEED, seed.to(tl.float64), inside)


@triton.jit
def find_update_row(rows: tl.tensor, count: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """Return the position of the last row that starts at or before the chunk. It is not empty."""
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(rows + ROW_WORDS * middle + CHUNK_AND_TAG).to(tl.int32) <= chunk
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    return low


@triton.jit
def pointers(word: tl.tensor, tile: tl.tuple, RAW: tl.constexpr) -> tl.tensor:
    """Return a tile's pointers into the tensor at a row's `word`.

    A tile is its first element, its lanes, and which of them lie inside the tensor. Each access
    reads the address again, since seven addresses would take a quarter of a thread's registers.
    """
    COUNT: tl.constexpr = tile[1].shape[0] // THREADS
    data = (tl.load(word).to(tl.pointer_type(RAW)) + tile[0]) + tile[1]
    if COUNT > 1:
        data = tl.multiple_of(data, COUNT * RAW.primitive_bitwidth // 8)
    return data


@triton.jit
def load(word: tl.tensor, tile: tl.tuple, RAW: tl.constexpr) -> tl.tensor:
    return tl.load(pointers(word, tile, RAW), tile[2], 0)


@triton.jit
def store(word: tl.tensor, tile: tl.tuple, raw: tl.tensor) -> None:
    tl.store(pointers(word, tile, raw.dtype), raw, tile[2])


@triton.jit
def factors_of(advanced: tl.tensor, REAL: tl.constexpr) -> tuple:
    """A factor below fp32's normal range is applied in two steps, the first of them exact."""
    factor = tl.load(advanced + FACTOR)
    tiny = (factor < 2.0**-100) & (REAL != tl.float64)
    return tl.where(tiny, 2.0**-100, 1.0).to(REAL), tl.where(tiny, factor * 2.0**100, factor).to(
        REAL
    )


@triton.jit
def scale_gradient(
    row: tl.tensor, advanced: tl.tensor, first: tl.tensor, count: tl.tensor, RAW: tl.constexpr
) -> None:
    """All that a skipped step writes. Skips are rare, so it takes single elements."""
    lanes = tl.arange(0, THREADS)
    first_factor, second_factor = factors_of(
        advanced, tl.float64 if RAW == tl.float64 else tl.float32
    )
    for start in range(0, count, THREADS):
        tile = first + start, lanes, start + lanes < count
        gradient = decode(load(row + GRADIENT, tile, RAW)) * first_factor * second_factor
        store(row + GRADIENT, tile, encode(gradient, RAW))


@triton.jit
def update_lanes(
    row: tl.tensor,
    advanced: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    RAW: tl.constexpr,
    PRECISION: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Step `count` elements from the row's `first`, as AdamW and step_bf16 in csrc do."""
    REAL: tl.constexpr = tl.float64 if RAW == tl.float64 else tl.float32
    MOMENT: tl.constexpr = tl.float32 if PRECISION == FP32 else RAW
    lanes = tl.arange(0, THREADS * COUNT)
    count = count // COUNT * COUNT  # the same number, which the compiler now knows to divide
    has_weight = tl.load(row + WEIGHT) != 0
    weight_dtype = (tl.load(row + CHUNK_AND_TAG) >> (32 + SLOT_BITS + 2)) & 3

    wide_beta1 = tl.load(row + BETA1).to(tl.float64, bitcast=True)
    wide_beta2 = tl.load(row + BETA2).to(tl.float64, bitcast=True)
    maximize = (tl.load(row + SHARD_AND_FLAGS) >> 48) != 0
    beta1, gain1 = wide_beta1.to(REAL), tl.where(maximize, wide_beta1 - 1, 1 - wide_beta1).to(REAL)
    beta2, gain2 = wide_beta2.to(REAL), (1 - wide_beta2).to(REAL)
    eps, decay = tl.load(advanced + CORRECTED_EPS).to(REAL), tl.load(advanced + DECAY).to(REAL)
    step_size = tl.load(advanced + STEP_SIZE).to(REAL)
    first_factor, second_factor = factors_of(advanced, REAL)
    writes_back = tl.load(advanced + WRITES_BACK) != 0
    seed = tl.load(advanced + SEED).to(tl.int64).to(tl.uint32)

    for start in range(0, count, lanes.shape[0]):
        tile = first + start, lanes, start + lanes < count
        old_weight = load(row + PARAMETER, tile, RAW)
        old_gradient = load(row + GRADIENT, tile, RAW)
        old_mean = load(row + EXP_AVG, tile, MOMENT)
        old_square = load(row + EXP_AVG_SQ, tile, MOMENT)
        if PRECISION >= FP32_WEIGHTS:
            high, low = load(row + HIGH, tile, tl.uint8), load(row + LOW, tile, tl.uint8)
            parameter = add_remainder(old_weight, high, low)
        else:
            parameter = decode(old_weight)

        # The fused operations are spelled out, so that they round as the other kernels do.
        gradient = decode(old_gradient) * first_factor * second_factor
        if writes_back:
            store(row + GRADIENT, tile, encode(gradient, RAW))
        mean = tl.fma(decode(old_mean), beta1, gain1 * gradient)
        square = tl.fma(decode(old_square), beta2, gain2 * gradient * gradient)
        if PRECISION == STOCHASTIC or PRECISION == FP32_WEIGHTS:
            key = seed + (tile[0].to(tl.uint32) + lanes.to(tl.uint32)) * SPREAD
            for_weight, for_mean, for_square = draws_for(key, old_weight, old_gradient)
            store(row + EXP_AVG, tile, round_stochastically(mean, for_mean, INFINITY))
            store(row + EXP_AVG_SQ, tile, round_stochastically(square, for_square, INFINITY))
        else:
            store(row + EXP_AVG, tile, encode(mean, MOMENT))
            store(row + EXP_AVG_SQ, tile, encode(square, MOMENT))

        # The moments are stored first, which frees their registers for the division.
        if REAL == tl.float64:
            direction = mean / (tl.sqrt(square) + eps)
        else:  # in fp32, tl.sqrt and / are approximations
            direction = tl.div_rn(mean, tl.sqrt_rn(square) + eps)
        parameter = tl.fma(parameter, decay, -step_size * direction)
        if PRECISION >= FP32_WEIGHTS:
            new_weight, high, low = split_remainder(parameter)
            store(row + HIGH, tile, high)
            store(row + LOW, tile, low)
        elif PRECISION == STOCHASTIC:
            new_weight = round_stochastically(parameter, for_weight, LARGEST_BF16)
        else:
            new_weight = encode(parameter, RAW)
        store(row + PARAMETER, tile, new_weight)
        if RAW == tl.float32:
            if has_weight:
                if weight_dtype == BF16:
                    bits = encode(parameter, tl.uint16)
                else:
                    bits = encode(parameter, tl.float16).to(tl.uint16, bitcast=True)
                store(row + WEIGHT, tile, bits)


@triton.jit(do_not_specialize=["count", "end_chunk"])
def update_kernel(
    rows: tl.tensor,
    count: tl.int32,
    end_chunk: tl.int32,
    advanced: tl.tensor,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each program steps one of the chunks before `end_chunk`, whose rows are of one kind."""
    # bf16 travels as uint16, as in `decode`.
    RAW: tl.constexpr = tl.float32 if DTYPE == F32 else tl.float64 if DTYPE == F64 else tl.uint16
    # A thread takes 16 bytes of the widest tensors, so that a warp's accesses have no gaps.
    COUNT: tl.constexpr = 4 if PRECISION == FP32 else 128 // RAW.primitive_bitwidth
    # Chunks go backwards, because what measure read last is still in the cache.
    index = end_chunk - 1 - tl.program_id(0)
    position = find_update_row(rows, count, index)
    row, own = rows + ROW_WORDS * position, advanced + ADVANCED_WORDS * position
    first = (index - tl.load(row + CHUNK_AND_TAG).to(tl.int32)).to(tl.int64) * CHUNK_ELEMENTS
    elements = tl.minimum(tl.load(row + ELEMENTS) - first, CHUNK_ELEMENTS).to(tl.int32)
    addresses = tl.load(row + PARAMETER)
    for word in tl.static_range(GRADIENT, ELEMENTS):
        addresses |= tl.load(row + word)
    if tl.load(own + SKIPS) != 0:
        if tl.load(own + WRITES_BACK) != 0:
            scale_gradient(row, own, first, elements, RAW)
    elif (addresses % 16 == 0) & (elements % COUNT == 0):
        update_lanes(row, own, first, elements, RAW, PRECISION, COUNT)
    else:
        update_lanes(row, own, first, elements, RAW, PRECISION, 1)
