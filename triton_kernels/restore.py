"""Saves or restores a model's buffers, as csrc/cuda/restore.cu does."""

import triton.language as tl

from .join import at, kernel_of_words
from .table import in_packs, is_whole

TILE, EDGE_TILE = tl.constexpr(2048), tl.constexpr(128)


@kernel_of_words
def restore_kernel(spans: tl.int64, count: tl.int64, skipped: tl.int64) -> None:
    span = at(spans, tl.int64) + 3 * tl.program_id(0)
    live, saved, size = tl.load(span), tl.load(span + 1), tl.load(span + 2).to(tl.int32)
    restores = tl.load(at(skipped, tl.uint8), skipped != 0, 0) != 0
    source = at(tl.where(restores, saved, live), tl.uint8)
    target = at(tl.where(restores, live, saved), tl.uint8)
    if is_whole(live | saved, size):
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
