"""Saves or restores a model's buffers, as csrc/cuda/restore.cu does."""

import triton
import triton.language as tl

from .join import at, kernel_of_words
from .table import in_packs, is_whole

TILE, EDGE_TILE = tl.constexpr(2048), tl.constexpr(128)


@triton.jit
def keep_sound_values(span: tl.tensor, BITS: tl.constexpr) -> None:
    live, saved = at(tl.load(span), BITS), at(tl.load(span + 1), BITS)
    count, largest = tl.load(span + 2) // tl.load(span + 3), tl.load(span + 4)
    MAGNITUDE: tl.constexpr = (1 << (BITS.primitive_bitwidth - 1)) - 1
    for start in range(0, count, EDGE_TILE):
        index = start + tl.arange(0, EDGE_TILE)
        now, old = tl.load(live + index, index < count), tl.load(saved + index, index < count)
        value = tl.where((now.to(tl.int64) & MAGNITUDE) > largest, old, now)
        tl.store(live + index, value, index < count)
        tl.store(saved + index, value, index < count)


@kernel_of_words
def restore_kernel(spans: tl.int64, count: tl.int64, skipped: tl.int64) -> None:
    span = at(spans, tl.int64) + 5 * tl.program_id(0)
    live, saved, size = tl.load(span), tl.load(span + 1), tl.load(span + 2).to(tl.int32)
    restores = tl.load(at(skipped, tl.uint8), skipped != 0, 0) != 0
    source = at(tl.where(restores, saved, live), tl.uint8)
    target = at(tl.where(restores, live, saved), tl.uint8)
    width = tl.where((skipped != 0) & (restores == 0), tl.load(span + 3), 0)
    if width == 2:
        keep_sound_values(span, tl.int16)
    elif width == 4:
        keep_sound_values(span, tl.int32)
    elif width == 8:
        keep_sound_values(span, tl.int64)
    elif is_whole(live | saved, size):
        lanes = tl.arange(0, TILE)
        sources, end = in_packs(source, lanes, size)
        targets, _ = in_packs(target, lanes, size)
        for start in range(0, end, TILE):
            inside = start + lanes < end
            tl.store(targets + start, tl.load(sources + start, inside), inside)
    else:
        for start in range(0, size, EDGE_TILE):
            index = start + tl.arange(0, EDGE_TILE)
            tl.store(target + index, tl.load(source + index, index < size), index < size)
