"""Which steps of a history were trouble. Each norm is judged against its own past, in logs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .history import History

FEWEST_STEPS = 6  # of a parameter's past, before it can be judged
USUAL_STEPS = 24  # the usual norm is the median of so many sound steps
_BLOCK = 16  # steps that are judged against one past, which keeps 10,000 parameters quick
_LONGEST_OVERFLOW = 4  # a GradScaler's, in steps


class Bar(NamedTuple):
    """What a norm has to pass. Small ones grow many times over in sound training."""

    factor: float  # over its usual size
    changes: float  # the same rise, in its ordinary changes from one step to the next
    size: float  # in usual total norms

    def is_passed(self, rise: Tensor, change: Tensor, size: Tensor) -> Tensor:
        height = (self.changes * change).clamp(min=math.log(self.factor))
        return (rise > height) & (size > math.log(self.size))


# Set on the runs of `python -m bench.faults --tuning`. The others are kept for measuring.
_SPIKE = Bar(factor=8, changes=6, size=4)
_SLOW_RISES = Bar(factor=20, changes=6, size=5), Bar(factor=150, changes=6, size=0.3)
# These are for a rise that the other parameters do not share.
_LONE_SPIKES = (
    Bar(factor=6, changes=25, size=0.01),
    Bar(factor=16, changes=6, size=0.01),
    Bar(factor=30, changes=3, size=0.01),
)
_FALL, _SHARE_FALLEN = math.log(100), 0.1
# A new model's norms grow many times over as it begins to learn, so a slow rise must be larger.
_EARLY_STEPS, _EARLY_GROWTH = 128, math.log(10)
_TAKE_OFF = math.log(4)  # of the total norm, over those steps
_FORGETTING = math.log(2) / 64  # the highest norm so far counts for half after 64 steps
_DIP, _BURST = math.log(16), math.log(20)  # below its own peak, and in usual total norms
_STEADY = math.log(1.25)


class Past(NamedTuple):
    """For each parameter and, last, the total. NaN where there is too little to go by."""

    usual: Tensor
    latest: Tensor
    change: Tensor  # from one step to the next
    own_change: Tensor  # the same, less what all parameters share
    own_drift: Tensor  # how far its steady growth, if any, may take it above `usual`


def logs_of(norms: Tensor) -> Tensor:
    """NaN for what has no size to compare: no gradient, zero, NaN or inf."""
    return norms.log().nan_to_num_(math.nan, math.nan, math.nan)


def median(values: Tensor, dim: int = 0) -> Tensor:
    return values.nanmedian(dim).values


def routine_overflows(history: History) -> Tensor:
    """The steps at which a loss scale was too high, and was lowered as it is meant to be."""
    overflowed, scales = (~history.total_norm.isfinite()).tolist(), history.loss_scale.tolist()
    in_forward = history.has_loss & ~history.loss.isfinite()  # which no scale causes
    routine, start = torch.zeros_like(history.skipped), 0
    for end in range(len(scales) + 1):
        if end < len(scales) and overflowed[end]:
            continue
        if start < end and scales[end - 1] > 1:
            after = min(end, len(scales) - 1)
            lowered = after == start or scales[after] < scales[start]
            # A new scaler takes as many steps as it needs to find its scale.
            routine[start:end] = lowered and (start == 0 or end - start <= _LONGEST_OVERFLOW)
        start = end + 1
    return routine & ~in_forward


def _past_of(logs: Tensor) -> Past:
    changes = logs.diff(dim=0) * math.sqrt(USUAL_STEPS / len(logs))  # a short past says less
    own = changes - median(changes, 1)[:, None]
    known = logs.isfinite().sum(0) >= FEWEST_STEPS
    return Past(
        median(logs).where(known, math.nan),
        latest=median(logs[-3:]),
        change=changes.abs().nanmean(0),
        own_change=own.abs().nanmean(0),
        own_drift=(own.nanmean(0) * USUAL_STEPS).clamp(0, math.log(2)),
    )


def _stands_out(logs: Tensor, past: Past, long_run: Tensor, peak: Tensor, is_early: bool) -> Tensor:
    """For each step. A slow rise drags the usual norm along, and shows against `long_run`.

    `peak` is the highest sound value of each norm so far.
    """
    excess, size = logs - past.usual, logs - past.usual[-1]
    rose = _SPIKE.is_passed(excess, past.change, size)
    if is_early:  # all norms may climb quickly, but not in one step
        rose &= logs > torch.cat([past.latest[None], logs[:-1]]) + math.log(3)
    lone = excess - median(excess, 1).clamp(min=0)[:, None] - past.own_drift
    for bar in _LONE_SPIKES:
        rose |= bar.is_passed(lone, past.own_change, size)
    rose &= logs > peak + math.log(2)  # hard batches come again
    long_run = long_run + _EARLY_GROWTH * is_early
    for bar in _SLOW_RISES:
        rose |= bar.is_passed(logs - long_run, past.change, logs - long_run[-1])
    if is_early:  # q and k dip far below the others, and come back in bursts
        dip, known = peak - past.usual.fmin(past.latest), excess.nan_to_num(0)
        has_dipped = (dip - median(dip) > _DIP / 2) & (dip - dip[-1] > _DIP).any()
        others = (known * ~has_dipped).amax(1)
        is_burst = (known * has_dipped).amax(1) > others + math.log(1.5)
        rose &= ~is_burst[:, None] | (size > _BURST)
    return rose.any(1)


def _have_vanished(logs: Tensor, past: Past) -> Tensor:
    """For each step but the first. A layer whose output explodes drowns out those after it.

    That lasts. In a single step, a batch of short samples does the same to attention's gradients.
    """
    excess = logs - past.usual
    fell = excess[:, -1:].clamp(max=0) - excess > (_SPIKE.changes * past.change).clamp(min=_FALL)
    are_many = fell.sum(1) > (_SHARE_FALLEN * excess.isfinite().sum(1)).clamp(min=2)
    return are_many[1:] & are_many[:-1]


def _has_settled(logs: Tensor, past: Past) -> bool:
    """Whether the norm that strayed furthest has stopped moving, as after a change of data."""
    earlier, later = map(median, logs.chunk(2))
    furthest = (later - past.usual).abs().nan_to_num(0).argmax()
    return bool((later - earlier)[furthest].abs() < _STEADY)


def troubled_steps(logs: Tensor, refused: Tensor, first_step: int) -> Tensor:
    """`logs` ends in the total's column. The steps that were `refused` are trouble in any case."""
    peak = torch.full_like(logs[0], -math.inf)
    troubled, start, is_early = refused.clone(), 0, True
    usuals: list[Tensor] = []
    sound: list[int] = []
    while start < len(logs):
        end = min(len(logs), start + max(1, min(_BLOCK, len(sound) // 4)))
        if len(sound) >= FEWEST_STEPS:
            past = _past_of(logs[sound[-USUAL_STEPS:]])
            last = slice(max(0, start - 2 * USUAL_STEPS), start)
            if troubled[last].all() and not refused[last].any() and _has_settled(logs[last], past):
                sound, usuals = list(range(last.start, last.stop)), []
                peak = logs[last].nan_to_num(-math.inf).amax(0)
                past = _past_of(logs[sound[-USUAL_STEPS:]])
            was_early, is_early = is_early, first_step + start < _EARLY_STEPS
            if was_early > is_early and usuals and past.usual[-1] - usuals[0][-1] > _TAKE_OFF:
                del usuals[:-3]  # the norms of a model that had yet to learn are no measure
            usuals.append(past.usual)
            long_run = median(torch.stack(usuals[:: 1 + len(usuals) // 16]))
            troubled[start:end] |= _stands_out(logs[start:end], past, long_run, peak, is_early)
            has_vanished = _have_vanished(logs[start - 1 : end], past)
            troubled[start:end] |= has_vanished
            troubled[start - 1 : end - 1] |= has_vanished
        if new := (start + (~troubled[start:end]).nonzero()[:, 0]).tolist():
            sound += new
            peak = (peak - _FORGETTING * len(new)).fmax(logs[new].nan_to_num(-math.inf).amax(0))
        start = end
    return troubled
