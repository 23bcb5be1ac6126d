"""Stage 4, decide: all that surrounds a policy's rule, as csrc/decide.h has it."""

import triton
import triton.language as tl

from gradnorm import _C
from gradnorm.backends import structs

from .join import (
    HEADER_SIZE,
    LANES,
    at,
    decode_norms,
    kernel_of_words,
    no_gradient,
    power,
    ranks_agree,
    read_one,
    read_scalar,
    real,
    root,
)
from .table import INF, only_if

# The words of a DecideTables, in order.
P, UNITS, FIRST, STEP, NAMES, PER_NAME = (tl.constexpr(word) for word in range(6))
SLOTS, GROUPS, SLOT_OF_NAME, GROUP_STARTS, MEMBERS = (tl.constexpr(word) for word in range(6, 11))
ON_NONFINITE, COUNTERS, FACTORS, STATE, INITIAL = (tl.constexpr(word) for word in range(11, 16))
STATE_BYTES, RESTART_AFTER, HISTORY, LENGTH = (tl.constexpr(word) for word in range(16, 20))
PREPARE, CONCLUDE = tl.constexpr(structs.PREPARE), tl.constexpr(structs.CONCLUDE)
POISON, RAISE = (tl.constexpr(structs.ON_NONFINITE.index(mode)) for mode in ("poison", "raise"))
HEAVY, HISTORY_COLUMNS = tl.constexpr(_C.HEAVY_COEFFICIENT), tl.constexpr(_C.HISTORY_COLUMNS)
IDLE_STEPS = tl.constexpr(_C.IDLE_STEPS)


@triton.jit
def nan() -> tl.tensor:
    """Not a global, because Triton checks that each global still equals itself."""
    return tl.full([], float("nan"), tl.float64)


@triton.jit
def group_norm(norms: tl.tensor, members: tl.tensor, count: tl.tensor, p: tl.tensor) -> tl.tensor:
    lanes = tl.arange(0, LANES)
    peaks = tl.zeros([LANES], tl.int64)  # as integers, because a float maximum may drop a NaN
    for start in range(0, count, LANES):
        inside = start + lanes < count
        norm = tl.load(norms + tl.load(members + start + lanes, inside, 0), inside, 0.0)
        peaks = tl.maximum(peaks, norm.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF)
    peak = real(tl.max(peaks))
    result = peak
    if (p < INF) & (peak > 0) & (peak < INF):
        sums = tl.zeros([LANES], tl.float64)
        for first in range(0, count, LANES):
            held = first + lanes < count
            member = tl.load(norms + tl.load(members + first + lanes, held, 0), held, 0.0)
            sums += power(tl.abs(member) / peak, p)
        result = peak * root(tl.sum(sums), p)
    return result


@triton.jit
def prepare(
    tables: tl.tensor,
    figures: tl.tensor,
    scale: tl.tensor,
    buffer: tl.tensor,
    total: tl.tensor,
    own_norms: tl.tensor,
) -> None:
    p, units = real(tl.load(tables + P)), tl.load(tables + UNITS)
    first, step = real(tl.load(tables + FIRST)), real(tl.load(tables + STEP))
    names, groups = tl.load(tables + NAMES), tl.load(tables + GROUPS)
    header, lanes = at(buffer, tl.float64), tl.arange(0, LANES)
    if buffer != 0:
        whole = decode_norms(header + HEADER_SIZE, buffer != 0, p, units, first, step)
        whole = tl.where(ranks_agree(header), whole, nan())
    else:
        whole = tl.load(at(total, tl.float64))
    tl.debug_barrier()  # `total` may be the very memory that is written next
    tl.store(figures, whole / scale)
    if (buffer == 0) | (tl.load(tables + PER_NAME) != 0):
        norms, holders = figures + 1 + groups, header + HEADER_SIZE + units + names
        for start in range(0, names, LANES):
            name = start + lanes
            inside = name < names
            if buffer != 0:
                present = tl.load(holders + name, inside, 0.0) != 0
                norm = decode_norms(holders + names + name * units, inside, p, units, first, step)
            else:
                slot = tl.load(at(tl.load(tables + SLOT_OF_NAME), tl.int32) + name, inside, -1)
                present = slot >= 0
                norm = tl.load(at(own_norms, tl.float64) + slot, present, 0.0)
            norm /= tl.where(scale == scale, scale, 1.0)
            tl.store(norms + name, tl.where(present, norm, no_gradient()), inside)
        tl.debug_barrier()
        starts = at(tl.load(tables + GROUP_STARTS), tl.int32)
        members = at(tl.load(tables + MEMBERS), tl.int32)
        for group in range(0, groups):
            begin, end = tl.load(starts + group), tl.load(starts + group + 1)
            tl.store(figures + 1 + group, group_norm(norms, members + begin, end - begin, p))


@triton.jit
def coefficients_of(
    thresholds: tl.tensor,
    figures: tl.tensor,
    limits: tl.tensor,
    given: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    norms = tl.load(figures + tl.load(thresholds + 1) + index, inside, 0.0)
    ratios = limits / (norms + tl.full([], 1e-6, tl.float64))
    ratios = tl.where(limits >= 0, tl.where((ratios > 1) | (limits == INF), 1.0, ratios), nan())
    own = tl.load(at(given, tl.float64) + index, only_if(given != 0, inside), -1.0)
    own = tl.where(own == INF, tl.where(norms == 0, 1.0, nan()), own)  # as in csrc/decide.h
    adaptive = tl.load(at(tl.load(thresholds + 3), tl.int32) + index, inside, 0) != 0
    found = tl.where(own < 0, ratios, own)
    return tl.where(tl.load(figures) == 0, tl.where(adaptive, 1.0, found), found)


@triton.jit
def store_in_report(
    report: tl.tensor, is_fp64: tl.tensor, index: tl.tensor, values: tl.tensor, inside: tl.tensor
) -> None:
    tl.store(at(report, tl.float64) + index, values, only_if(is_fp64 != 0, inside))
    tl.store(at(report, tl.float32) + index, values.to(tl.float32), only_if(is_fp64 == 0, inside))


@triton.jit
def store_history(
    tables: tl.tensor,
    figures: tl.tensor,
    limit: tl.tensor,
    coefficient: tl.tensor,
    scale: tl.tensor,
    skipped: tl.tensor,
) -> None:
    length, names, lanes = tl.load(tables + LENGTH), tl.load(tables + NAMES), tl.arange(0, LANES)
    if length != 0:
        steps = tl.load(at(tl.load(tables + COUNTERS), tl.int64) + 2)
        row = at(tl.load(tables + HISTORY), tl.float32) + steps % length * (names + HISTORY_COLUMNS)
        norms = figures + 1 + tl.load(tables + GROUPS)
        for start in range(0, names, LANES):
            inside = start + lanes < names
            tl.store(
                row + start + lanes, tl.load(norms + start + lanes, inside).to(tl.float32), inside
            )
        tl.store(row + names, tl.load(figures).to(tl.float32))
        tl.store(row + names + 1, limit.to(tl.float32))
        tl.store(row + names + 2, coefficient.to(tl.float32))
        tl.store(row + names + 3, scale.to(tl.float32))
        tl.store(row + names + 4, skipped.to(tl.float32))


@triton.jit
def advance(
    tables: tl.tensor,
    next_state: tl.tensor,
    total: tl.tensor,
    finite: tl.tensor,
    skipped: tl.tensor,
    heavy: tl.tensor,
    idle: tl.tensor,
) -> None:
    """Moves the counters and the policy's state on by one step."""
    counters, lanes = at(tl.load(tables + COUNTERS), tl.int64), tl.arange(0, LANES)
    skips, in_a_row = tl.load(counters), tl.load(counters + 1)
    steps, heavy_in_a_row = tl.load(counters + 2), tl.load(counters + 3)
    lighter = tl.where(idle & ((steps + 1) % IDLE_STEPS != 0), heavy_in_a_row, heavy_in_a_row - 1)
    counted = tl.where(heavy, heavy_in_a_row + 1, tl.maximum(lighter, 0))
    heavy_in_a_row = tl.where(skipped | (total == 0), heavy_in_a_row, counted)
    restart_after = tl.load(tables + RESTART_AFTER)
    restart = (restart_after != 0) & (heavy_in_a_row >= restart_after)
    counts = finite | (tl.load(tables + ON_NONFINITE) != RAISE)
    tl.debug_barrier()  # all have read the counters, and a limit that may be part of the state
    tl.store(counters, skips + skipped.to(tl.int64), counts)
    tl.store(counters + 1, tl.where(skipped, in_a_row + 1, 0), counts)
    tl.store(counters + 2, steps + 1)
    tl.store(counters + 3, tl.where(restart, 0, heavy_in_a_row))
    if (next_state != 0) & finite & (total != 0):
        source = at(tl.where(restart, tl.load(tables + INITIAL), next_state), tl.uint8)
        state, size = at(tl.load(tables + STATE), tl.uint8), tl.load(tables + STATE_BYTES)
        for start in range(0, size, LANES):
            inside = start + lanes < size
            tl.store(state + start + lanes, tl.load(source + start + lanes, inside), inside)


@kernel_of_words
def decide_kernel(
    tables_address: tl.int64,
    phases: tl.int64,
    figures_address: tl.int64,
    loss_scale: tl.int64,
    loss_scale_fp64: tl.int64,
    loss_scale_bits: tl.int64,
    buffer: tl.int64,
    own_total: tl.int64,
    own_norms: tl.int64,
    thresholds_address: tl.int64,
    limit: tl.int64,
    limit_fp64: tl.int64,
    limit_bits: tl.int64,
    limit_stride: tl.int64,
    given: tl.int64,
    skips: tl.int64,
    skip_count: tl.int64,
    next_state: tl.int64,
    caps: tl.int64,
    cap_count: tl.int64,
    unscale: tl.int64,
    report: tl.int64,
    report_fp64: tl.int64,
    flags: tl.int64,
) -> None:
    tables, figures = at(tables_address, tl.int64), at(figures_address, tl.float64)
    scale = read_one(loss_scale, loss_scale_fp64, loss_scale_bits)
    scale = tl.where((scale > 0) & (scale < INF), scale, nan())
    if (phases & PREPARE) != 0:
        prepare(tables, figures, scale, buffer, own_total, own_norms)
    tl.debug_barrier()
    if (phases & CONCLUDE) != 0:
        thresholds, lanes = at(thresholds_address, tl.int64), tl.arange(0, LANES)
        count, total = tl.load(thresholds), tl.load(figures)
        finite = tl.where(report_fp64 != 0, total, total.to(tl.float32).to(tl.float64)) < INF

        invalid, heavy = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.int32)
        idle = tl.zeros([LANES], tl.int32)
        least_limit = tl.full([LANES], INF, tl.float64)
        least_coefficient = tl.full([LANES], INF, tl.float64)
        for start in range(0, count, LANES):
            index = start + lanes
            inside = index < count
            limits = read_scalar(limit, limit_fp64, limit_bits, index * limit_stride, inside)
            found = coefficients_of(thresholds, figures, limits, given, index, inside)
            adaptive = tl.load(at(tl.load(thresholds + 3), tl.int32) + index, inside, 0) != 0
            norms = tl.load(figures + tl.load(thresholds + 1) + index, inside, 0.0)
            is_users = only_if((phases & PREPARE) != 0, inside)
            for cap in range(0, cap_count):
                is_users |= limits == tl.load(at(caps, tl.float64) + cap)
            invalid += (inside & ((found != found) | (is_users & (limits == 0)))).to(tl.int32)
            heavy += (adaptive & (norms > 0) & (found < HEAVY) & (is_users == 0)).to(tl.int32)
            idle += (adaptive & (norms == 0)).to(tl.int32)
            least_limit = tl.where(inside & (limits < least_limit), limits, least_limit)
            least_coefficient = tl.where(
                inside & (found < least_coefficient), found, least_coefficient
            )
        asked = skip_count < 0
        for each in range(0, skip_count):
            asked |= tl.load(at(skips, tl.uint8) + each) != 0
        is_valid = tl.sum(invalid) == 0
        skipped = (finite == 0) | (is_valid == 0) | asked
        poisons = (finite == 0) & (tl.load(tables + ON_NONFINITE) == POISON)
        clips = (total < INF) & is_valid & (poisons == 0)
        unclipped = tl.where(poisons, nan(), 1.0)

        for start in range(0, count, LANES):
            index = start + lanes
            inside = index < count
            limits = read_scalar(limit, limit_fp64, limit_bits, index * limit_stride, inside)
            found = coefficients_of(thresholds, figures, limits, given, index, inside)
            store_in_report(report, report_fp64, 1 + index, limits, inside)
            found = tl.where(clips, found, unclipped)
            store_in_report(report, report_fp64, 1 + count + index, found, inside)
        index_of_slot = tl.load(thresholds + 2)
        slots = tl.where(index_of_slot != 0, tl.load(tables + SLOTS), 1)
        for start in range(0, slots, LANES):
            slot = start + lanes
            inside = slot < slots
            mine = tl.load(
                at(index_of_slot, tl.int32) + slot, only_if(index_of_slot != 0, inside), 0
            )
            limits = read_scalar(limit, limit_fp64, limit_bits, mine * limit_stride, inside)
            found = coefficients_of(thresholds, figures, limits, given, mine, inside)
            found = tl.where(clips, found, unclipped)
            unscales = only_if(unscale != 0, tl.where(finite, inside, found < 1))
            found = tl.where(unscales, found / scale, found)
            tl.store(at(tl.load(tables + FACTORS), tl.float64) + slot, found, inside)

        applied = tl.where(clips, tl.min(least_coefficient), unclipped)
        store_history(tables, figures, tl.min(least_limit), applied, scale, skipped)
        advance(tables, next_state, total, finite, skipped, tl.sum(heavy) != 0, tl.sum(idle) != 0)
        store_in_report(report, report_fp64, count * 0, total, count > 0)
        overflowed = finite == 0
        if buffer != 0:  # a rank's fault must leave the loss scale alone
            overflowed &= ranks_agree(at(buffer, tl.float64))
        tl.store(at(flags, tl.uint8), overflowed.to(tl.uint8))
        tl.store(at(flags, tl.uint8) + 1, skipped.to(tl.uint8))
