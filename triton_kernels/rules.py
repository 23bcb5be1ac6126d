"""The rules of the built-in policies, as csrc/rules.h has them. A program takes one group."""

import triton
import triton.language as tl

from .decide import nan
from .join import LANES, at, kernel_of_words, real
from .table import INF, only_if

FIXED, PER_TENSOR, CLIP_METER, ZCLIP, AUTOCLIP, ADAGC = (tl.constexpr(kind) for kind in range(6))
# The words of a RuleRow.
KIND, NORM, CAP, OUTPUTS, OUTPUT_COUNT, SETTINGS = (tl.constexpr(word) for word in range(6))
STATE, OWN, OUTER, ROW_WORDS = (tl.constexpr(word) for word in (9, 12, 16, 20))


@triton.jit
def exactly(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full([], VALUE, tl.float64)


@triton.jit
def smaller(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(x != x, x, tl.where(x < y, x, y))


@triton.jit
def between(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    near_end = end - (end - start) * (1 - weight)
    return tl.where(weight < 0.5, start + weight * (end - start), near_end)


@triton.jit
def coefficient_for(norm: tl.tensor, limit: tl.tensor) -> tl.tensor:
    ratio = tl.where(limit == INF, 1.0, smaller(limit / (norm + exactly(1e-6)), exactly(1.0)))
    return tl.where(limit >= 0, ratio, nan())


@triton.jit
def set_state(
    old: tl.tensor, new: tl.tensor, index: tl.tensor, value: tl.tensor, learns: tl.tensor
) -> None:
    tl.store(new + index, tl.where(learns, value, tl.load(old + index)))


@triton.jit
def push(
    old: tl.tensor, new: tl.tensor, length: tl.tensor, value: tl.tensor, learns: tl.tensor
) -> None:
    for start in range(0, length, LANES):
        index = start + tl.arange(0, LANES)
        moved = tl.where(index + 1 < length, tl.load(old + index + 1, index + 1 < length), value)
        kept = tl.load(old + index, index < length)
        tl.store(new + index, tl.where(learns, moved, kept), index < length)


@triton.jit
def skip_spikes(
    spikes: tl.tensor,
    norm: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    learns: tl.tensor,
    writes: tl.tensor,
) -> tl.tensor:
    first, length = tl.load(spikes), tl.load(spikes + 1)
    window, lanes = old + first, tl.arange(0, LANES)
    counts, sums = tl.zeros([LANES], tl.float64), tl.zeros([LANES], tl.float64)
    for start in range(0, length, LANES):
        x = tl.load(window + start + lanes, start + lanes < length, -1.0)
        counts += (x >= 0).to(tl.float64)
        sums += tl.where(x >= 0, x, 0.0)
    count = tl.sum(counts)
    mean, squares = tl.sum(sums) / count, tl.zeros([LANES], tl.float64)
    for start in range(0, length, LANES):
        x = tl.load(window + start + lanes, start + lanes < length, -1.0)
        squares += tl.where(x >= 0, (x - mean) * (x - mean), 0.0)
    bound = mean + real(tl.load(spikes + 3)) * tl.sqrt(tl.sum(squares) / count)
    entering = tl.where(bound > 0, smaller(norm, 2 * bound), norm)
    push(window, new + first, tl.where(writes, length, 0), entering, learns)
    is_warm = tl.load(window + length - tl.load(spikes + 2), length != 0, -1.0) >= 0
    return (norm > bound * exactly(1 + 1e-12)) & is_warm


@triton.jit
def split_at(bound: tl.tensor, window: tl.tensor, length: tl.tensor, latest: tl.tensor) -> tuple:
    """Return the count of finite values up to the bound, the largest of them, and the next."""
    counts = tl.zeros([LANES], tl.float64)
    below, above = tl.full([LANES], -INF, tl.float64), tl.full([LANES], INF, tl.float64)
    for start in range(0, length, LANES):
        index = start + tl.arange(0, LANES)
        x = tl.where(index == 0, latest, tl.load(window + index, index < length, INF))
        is_below = (x <= bound) & (x < INF)
        counts += is_below.to(tl.float64)
        below = tl.where(is_below & (x > below), x, below)
        above = tl.where((x > bound) & (x < above), x, above)
    return tl.sum(counts), tl.max(below), tl.min(above)


@triton.jit
def percentile_of(
    window: tl.tensor, length: tl.tensor, latest: tl.tensor, percentile: tl.tensor
) -> tl.tensor:
    total, high, _next = split_at(exactly(INF), window, length, latest)
    _count, _largest, low = split_at(exactly(-1.0), window, length, latest)
    place = (total - 1) * percentile / 100
    rank = tl.floor(place)
    while low < high:
        middle = low + (high - low) / 2
        count, below, above = split_at(tl.where(middle < high, middle, low), window, length, latest)
        high = tl.where(count > rank, below, high)
        low = tl.where(count > rank, low, above)
    reached, _largest, following = split_at(low, window, length, latest)
    is_exact = (place == rank) | (reached > rank + 1)
    found = tl.where(is_exact, low, between(low, following, place - rank))
    return tl.where(total == 0, nan(), found)


@kernel_of_words
def rules_kernel(
    rows: tl.int64,
    count: tl.int64,
    figures: tl.int64,
    name_norms: tl.int64,
    caps: tl.int64,
    state: tl.int64,
    next_state: tl.int64,
    limits: tl.int64,
    coefficients: tl.int64,
    skips: tl.int64,
) -> None:
    index = tl.program_id(0)
    row = at(rows, tl.int64) + ROW_WORDS * index
    old, new, norms = at(state, tl.float64), at(next_state, tl.float64), at(figures, tl.float64)
    kind, norm = tl.load(row + KIND), tl.load(norms + tl.load(row + NORM))
    cap = tl.load(at(caps, tl.float64) + tl.load(row + CAP))
    settings, places = (row + SETTINGS).to(tl.pointer_type(tl.float64)), row + STATE
    first, second, always = tl.load(places), tl.load(places + 1), index >= 0
    all_skip = skip_spikes(row + OUTER, tl.load(norms), old, new, always, index == 0)
    learns = (norm > 0) & (all_skip == 0)
    own_skips = skip_spikes(row + OWN, norm, old, new, learns, always)
    learns &= own_skips == 0
    tl.store(at(skips, tl.uint8) + index, (all_skip | own_skips).to(tl.uint8))

    limit, is_past_warmup = cap, index < 0
    if kind == CLIP_METER:
        thresh, before = tl.load(settings + 1), tl.load(old + first)
        before = tl.where(before > 0, before, norm)
        seen = smaller(norm, before * (1 + thresh))
        seen = tl.where(tl.load(settings + 2) != 0, -smaller(-seen, before * (thresh - 1)), seen)
        value = between(before, seen, 1 - tl.load(settings))
        set_state(old, new, first, value, learns)
        limit = tl.where(tl.load(settings + 3) != 0, value, value * (1 + thresh))
    if kind == ZCLIP:
        third, z_thresh = tl.load(places + 2), tl.load(settings + 1)
        steps, mean, variance = (
            tl.load(old + first) + 1,
            tl.load(old + second),
            tl.load(old + third),
        )
        warming, deviation = steps <= tl.load(settings + 2), tl.sqrt(variance)
        z = (norm - mean) / (deviation + exactly(1e-6))
        pulled = mean + z_thresh * z_thresh * deviation / z
        target = tl.where((z > z_thresh) & (warming == 0), pulled, norm)
        rate = tl.where(warming, 1 / steps, 1 - tl.load(settings))
        new_mean = between(mean, target, rate)
        square = (target - new_mean) * (target - tl.where(warming, mean, new_mean))
        set_state(old, new, first, steps, learns)
        set_state(old, new, second, new_mean, learns)
        set_state(old, new, third, between(variance, square, rate), learns)
        limit = tl.where(warming, cap, smaller(target, cap))
    if kind == AUTOCLIP:
        length = tl.load(settings + 1).to(tl.int64)
        limit = percentile_of(old + first, length, norm, tl.load(settings))
        push(old + first, new + first, length, norm, learns)
    if kind == ADAGC:
        taken = tl.load(old + first) + 1
        set_state(old, new, first, taken, learns)
        is_past_warmup = taken > tl.load(settings + 2)

    of_zclip = tl.where(norm <= limit, 1.0, limit / (norm + exactly(1e-6)))
    shared = tl.where(kind == ZCLIP, of_zclip, coefficient_for(norm, limit))
    outputs, output_count = at(tl.load(row + OUTPUTS), tl.int32), tl.load(row + OUTPUT_COUNT)
    for start in range(0, output_count, LANES):
        lanes = start + tl.arange(0, LANES)
        inside = lanes < output_count
        output, has_gamma = tl.load(outputs + lanes, inside, 0), only_if(kind == ADAGC, inside)
        has_own = has_gamma | only_if(kind == PER_TENSOR, inside)
        own = tl.load(at(name_norms, tl.float64) + output, has_own, 0.0)
        gamma = tl.load(old + second + lanes, has_gamma, 0.0)
        adaptive = only_if(is_past_warmup, gamma > 0)
        own_limit = tl.where(adaptive, tl.load(settings) * gamma, limit)
        found = tl.where(kind == PER_TENSOR, coefficient_for(own, own_limit), shared)
        found = tl.where(adaptive, smaller(own_limit / tl.abs(own), exactly(1.0)), found)
        clipped = found * own
        least = tl.where(gamma > 0, smaller(gamma, clipped), clipped)
        updated = tl.where(adaptive, between(gamma, clipped, 1 - tl.load(settings + 1)), least)
        updated = tl.where(only_if(learns, own > 0), updated, gamma)
        tl.store(new + second + lanes, updated, has_gamma)
        tl.store(at(limits, tl.float64) + output, own_limit, inside)
        tl.store(at(coefficients, tl.float64) + output, found, inside)
