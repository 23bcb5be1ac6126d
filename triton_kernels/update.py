"""The stage update: AdamW's step. It walks the table of csrc/update.h.

The programs that share a row all need its step count, so a kernel of its own counts the step first.
"""

import triton
import triton.language as tl

from gradnorm import _C

from .table import BF16, F32, F64, SLOT_BITS, TILE_BYTES, decode, encode, pointer, read

CHUNK_ELEMENTS, ROW_WORDS = tl.constexpr(_C.CHUNK_ELEMENTS), tl.constexpr(_C.UPDATE_ROW_WORDS)
SLOT_MASK = tl.constexpr(_C.MAX_TENSORS - 1)
PARAMETER, GRADIENT, EXP_AVG, EXP_AVG_SQ, WEIGHT, STEP, ELEMENTS, CHUNK_AND_TAG = (
    tl.constexpr(word) for word in range(8)
)
# What advance_kernel leaves for each row, as in AdvancedRow.
FACTOR, DECAY, STEP_SIZE, CORRECTION, ADVANCED_WORDS = (tl.constexpr(word) for word in range(5))
# No fewer than a program has threads, also on AMD, so that only one thread reads each step count.
ADVANCED_ROWS = tl.constexpr(512)


@triton.jit(do_not_specialize=["count", "lr", "log_beta1", "log_beta2", "weight_decay"])
def advance_kernel(
    rows: tl.tensor,
    count: tl.int32,
    advanced: tl.tensor,
    factors: tl.tensor,
    skipped: tl.tensor,
    lr: tl.tensor,
    log_beta1: tl.int64,
    log_beta2: tl.int64,
    weight_decay: tl.int64,
) -> None:
    index = tl.program_id(0) * ADVANCED_ROWS + tl.arange(0, ADVANCED_ROWS)
    inside = index < count
    if skipped is not None:
        inside = inside & (tl.load(skipped) == 0)
    row, out = rows + ROW_WORDS * index, advanced + ADVANCED_WORDS * index
    counter = tl.load(row + STEP, inside, 0).to(tl.pointer_type(tl.float32))
    counted = tl.load(counter, inside, 0) + 1
    tl.store(counter, counted, inside)

    step, rate = counted.to(tl.float64), read(lr)
    factor = tl.full([ADVANCED_ROWS], 1, tl.float64)
    if factors is not None:
        slot = (tl.load(row + CHUNK_AND_TAG, inside, 0) >> 32) & SLOT_MASK
        factor = tl.load(factors + slot, inside, 1)
    tl.store(out + FACTOR, factor, inside)
    tl.store(out + DECAY, 1 - rate * read(weight_decay), inside)
    tl.store(out + STEP_SIZE, rate / (1 - tl.exp(step * read(log_beta1))), inside)
    tl.store(out + CORRECTION, 1 / tl.sqrt(1 - tl.exp(step * read(log_beta2))), inside)


@triton.jit
def find_update_row(rows: tl.tensor, count: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """The position of the last row that starts at or before the chunk, which is not empty."""
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(rows + ROW_WORDS * middle + CHUNK_AND_TAG).to(tl.int32) <= chunk
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    return low


@triton.jit
def lanes_at(
    address: tl.tensor, lanes: tl.tensor, FORMAT: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    data = pointer(address, FORMAT) + lanes
    if ALIGNMENT > 0:
        data = tl.multiple_of(data, ALIGNMENT)
    return data


@triton.jit
def update_lanes(
    row: tl.tensor,
    advanced: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    settings: tl.tuple,
    FORMAT: tl.constexpr,
    SIZE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """As AdamW in csrc/update.h, on `count` elements of SIZE bytes from the row's `first`."""
    REAL: tl.constexpr = tl.float64 if FORMAT == F64 else tl.float32
    PACK: tl.constexpr = 16 if WHOLE else 0
    lanes = tl.arange(0, TILE_BYTES // (SIZE if WHOLE else 8))
    if WHOLE:  # the same number, in a form that shows the compiler that no pack is cut short
        count = count // (16 // SIZE) * (16 // SIZE)
    parameters = lanes_at(tl.load(row + PARAMETER) + first * SIZE, lanes, FORMAT, PACK)
    gradients = lanes_at(tl.load(row + GRADIENT) + first * SIZE, lanes, FORMAT, PACK)
    exp_avgs = lanes_at(tl.load(row + EXP_AVG) + first * SIZE, lanes, FORMAT, PACK)
    exp_avg_sqs = lanes_at(tl.load(row + EXP_AVG_SQ) + first * SIZE, lanes, FORMAT, PACK)
    weight = tl.load(row + WEIGHT)
    # As bits, whatever their dtype. Half a pack, so that a thread writes the elements it has read.
    weights = lanes_at(weight + first * 2, lanes, BF16, PACK // 2)
    weight_dtype = (tl.load(row + CHUNK_AND_TAG) >> (32 + SLOT_BITS + 2)) & 3

    beta1, gain1 = settings[0].to(REAL), settings[1].to(REAL)
    beta2, gain2 = settings[2].to(REAL), (1 - settings[2]).to(REAL)
    eps, decay = settings[3].to(REAL), tl.load(advanced + DECAY).to(REAL)
    step_size = tl.load(advanced + STEP_SIZE).to(REAL)
    correction = tl.load(advanced + CORRECTION).to(REAL)
    factor = tl.load(advanced + FACTOR)
    # A factor below fp32's normal range is applied in two steps, the first of them exact.
    tiny = (factor < 2.0**-100) & (FORMAT != F64)
    first_factor = tl.where(tiny, 2.0**-100, 1.0).to(REAL)
    second_factor = tl.where(tiny, factor * 2.0**100, factor).to(REAL)

    for start in range(0, count, lanes.shape[0]):
        inside = start + lanes < count
        raw = tl.load(parameters + start, inside, 0)
        gradient = decode(tl.load(gradients + start, inside, 0))
        exp_avg = decode(tl.load(exp_avgs + start, inside, 0))
        exp_avg_sq = decode(tl.load(exp_avg_sqs + start, inside, 0))
        gradient = gradient * first_factor * second_factor
        exp_avg = beta1 * exp_avg + gain1 * gradient
        exp_avg_sq = beta2 * exp_avg_sq + gain2 * gradient * gradient
        if FORMAT == F64:
            direction = exp_avg / (tl.sqrt(exp_avg_sq) * correction + eps)
        else:  # in fp32, tl.sqrt and / are approximations
            direction = tl.div_rn(exp_avg, tl.sqrt_rn(exp_avg_sq) * correction + eps)
        parameter = decay * decode(raw) - step_size * direction
        tl.store(parameters + start, encode(parameter, raw.dtype), inside)
        tl.store(exp_avgs + start, encode(exp_avg, raw.dtype), inside)
        tl.store(exp_avg_sqs + start, encode(exp_avg_sq, raw.dtype), inside)
        if FORMAT == F32:
            if weight != 0:
                if weight_dtype == BF16:
                    bits = encode(parameter, tl.uint16)
                else:
                    bits = encode(parameter, tl.float16).to(tl.uint16, bitcast=True)
                tl.store(weights + start, bits, inside)


@triton.jit
def update_chunk(
    row: tl.tensor, advanced: tl.tensor, first: tl.tensor, settings: tl.tuple, FORMAT: tl.constexpr
) -> None:
    SIZE: tl.constexpr = 8 if FORMAT == F64 else 4 if FORMAT == F32 else 2
    count = tl.minimum(tl.load(row + ELEMENTS) - first, CHUNK_ELEMENTS).to(tl.int32)
    addresses = tl.load(row + PARAMETER) | tl.load(row + GRADIENT) | tl.load(row + WEIGHT)
    addresses |= tl.load(row + EXP_AVG) | tl.load(row + EXP_AVG_SQ)
    if (addresses % 16 == 0) & (count * SIZE % 16 == 0):  # made of whole, aligned 16-byte packs
        update_lanes(row, advanced, first, count, settings, FORMAT, SIZE, True)
    else:
        update_lanes(row, advanced, first, count, settings, FORMAT, SIZE, False)


@triton.jit(do_not_specialize=["count", "chunks", "beta1", "gain1", "beta2", "eps"])
def update_kernel(
    rows: tl.tensor,
    count: tl.int32,
    chunks: tl.int32,
    advanced: tl.tensor,
    skipped: tl.tensor,
    beta1: tl.int64,
    gain1: tl.int64,
    beta2: tl.int64,
    eps: tl.int64,
) -> None:
    """`gain1` is the gradient's share of exp_avg: 1 - beta1, with the other sign to maximize."""
    settings = read(beta1), read(gain1), read(beta2), read(eps)
    end = chunks
    if skipped is not None:
        end = tl.where(tl.load(skipped) == 0, chunks, 0)
    for i in range(tl.program_id(0), end, tl.num_programs(0)):
        index = chunks - 1 - i  # backwards, because what measure read last is still in the cache
        position = find_update_row(rows, count, index)
        row, own = rows + ROW_WORDS * position, advanced + ADVANCED_WORDS * position
        word = tl.load(row + CHUNK_AND_TAG)
        first = (index - word.to(tl.int32)).to(tl.int64) * CHUNK_ELEMENTS
        dtype = (word >> (32 + SLOT_BITS)) & 3
        if dtype == F32:
            update_chunk(row, own, first, settings, F32)
        elif dtype == BF16:
            update_chunk(row, own, first, settings, BF16)
        else:
            update_chunk(row, own, first, settings, F64)
