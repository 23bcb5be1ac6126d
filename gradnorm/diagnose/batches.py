"""Trouble from the data or from one rank, as the losses and the backward passes show it."""

import math
from collections import Counter

import torch
from torch import Tensor

from .finding import Cause, times
from .history import History
from .trouble import FEWEST_STEPS, USUAL_STEPS

_APART = 3  # times the next largest norm. Sound passes do this too, so it only explains an alarm.
_FAR_APART = 5  # times as far above the others as the largest pass usually is
_FEWEST_LOSSES = 16  # steps, before a loss can be judged
_OVER_RECORD, _OVER_USUAL = 1.6, 5  # times the largest and the median excess of recent steps


def _recent(values: Tensor, length: int) -> Tensor:
    """Return [T, length]: the values before each."""
    return torch.nn.functional.pad(values, (length, -1), value=math.nan).unfold(0, length, 1)


def _losses(history: History) -> Tensor:
    """Return [T, P]: each pass's loss, or else each step's."""
    return history.pass_losses if history.pass_losses.shape[1] else history.loss[:, None]


def loss_spikes(history: History) -> Tensor:
    """Return [T, P]: which losses are far above the usual, by more than any recent one was."""
    losses, window = _losses(history), 2 * USUAL_STEPS

    losses = losses.nan_to_num(math.nan, math.nan, math.nan)
    usual = _recent(losses.nanmedian(1).values, 5).nanmedian(1).values
    excess, worst = losses - usual[:, None], usual.nan_to_num(-math.inf).cummax(0).values
    sizes = excess.abs().nan_to_num(-1).amax(1)
    past = _recent(sizes.where(sizes >= 0, math.nan), window)
    bar = (_OVER_USUAL * past.nanmedian(1).values).maximum(usual.abs() / 5)
    spikes = (excess > bar[:, None]) & (past.isfinite().sum(1) >= _FEWEST_LOSSES)[:, None]
    for row in spikes.any(1).nonzero()[:, 0].tolist():
        # A hard sample is seldom worse than the model was at its worst, and junk mostly is.
        factor = torch.where(losses[row] > worst[row], _OVER_RECORD, 2 * _OVER_RECORD)
        spikes[row] &= excess[row] > factor * sizes[max(0, row - window) : row].max()
        if losses[row].isfinite().sum() > 1:  # all passes spread out when a model begins to learn
            spikes[row] &= excess[row] > _OVER_USUAL * excess[row].abs().nanmedian()
        if spikes[row].any():
            sizes[row] = -1  # so that it sets no record for the next one
    return spikes


def _standing_out(history: History, row: int, by_loss: Tensor) -> tuple[Tensor, str]:
    """Return which passes of a step stand out, and how."""
    norms, losses = history.pass_norms[row], history.pass_losses[row]
    is_pass = history.pass_ranks[row] >= 0
    if (broken := is_pass & ~norms.isfinite()).any():
        return broken, "had NaN or inf in its gradients"
    if history.has_loss[row] and (broken := is_pass & ~losses.isfinite()).any():
        return broken, f"had a loss of {float(losses[broken][0])}"
    if by_loss.any():
        others = losses[is_pass & ~by_loss].median()
        return by_loss, f"had a loss of {losses[by_loss].max():.3g}, against {others:.3g}"
    ordered = norms[is_pass].sort(descending=True).values
    gaps = (ordered[:-1] / ordered[1:])[: len(ordered) // 2].nan_to_num(0, 0)
    if gaps.max() < _APART:
        return torch.zeros_like(is_pass), ""
    count = int(gaps.argmax()) + 1
    ratio = times(float(ordered[0] / ordered[count]))
    return norms >= ordered[count - 1], f"had {ratio} times the norm of the other passes"


def odd_passes(history: History, spikes: Tensor) -> Tensor:
    """Return [T]: the steps in which one pass had a norm far above the others', and it showed."""
    norms = history.pass_norms.nan_to_num(math.nan, math.nan).where(
        history.pass_ranks >= 0, math.nan
    )
    if norms.shape[1] < 2:
        return torch.zeros_like(history.skipped)
    largest, at = norms.nan_to_num(0).max(1, keepdim=True)
    apart = largest[:, 0] / norms.scatter(1, at, math.nan).nanmedian(1).values
    usual = _recent(history.total_norm, USUAL_STEPS).nanmedian(1).values
    is_known = _recent(history.total_norm, USUAL_STEPS).isfinite().sum(1) >= FEWEST_STEPS
    rise, usual_apart = history.total_norm / usual, _recent(apart, USUAL_STEPS).nanmedian(1).values
    by_norm = (apart > _FAR_APART * usual_apart) & (rise > _APART)
    with_loss = spikes.gather(1, at)[:, 0] & (apart > 1)
    # In a model that has fitted most of its data, any wrong sample towers over the rest.
    is_even = _recent(apart, 2 * USUAL_STEPS).nanquantile(0.8, 1) < _APART
    is_odd, losses = (is_known & is_even & (by_norm | with_loss)).tolist(), history.pass_losses
    # Data that stays corrupt soon looks usual, so it is held to the step in which it began.
    gaps = (losses.nan_to_num(-math.inf).amax(1) - losses.nanmedian(1).values).tolist()
    ratios, first = apart.tolist(), 0
    for row in range(1, len(is_odd)):
        first = row - 1 if row < 2 or not is_odd[row - 2] else first
        if is_odd[row - 1] and with_loss[first]:
            is_odd[row] |= gaps[row] > gaps[first] / 2
        elif is_odd[row - 1]:
            is_odd[row] |= ratios[row] > max(_APART, ratios[first] / 2)
    return history.skipped.new_tensor(is_odd)


def has_passes(history: History, row: int) -> bool:
    """Whether the step had several passes to compare."""
    return int((history.pass_ranks[row] >= 0).sum()) > 1


def place_of(history: History, row: int, spikes: Tensor) -> tuple[int | None, int | None, str]:
    """Return the rank and the micro-batch that stand out, and a sentence that is "" if none do."""
    if not has_passes(history, row):
        return None, None, ""
    chosen, how = _standing_out(history, row, spikes[row])
    ranks, indices = history.pass_ranks[row], history.pass_indices[row]
    count, passes = int(chosen.sum()), int((ranks >= 0).sum())
    if count in (0, passes):
        return None, None, ""
    rank = int(ranks[chosen][0]) if len(ranks[chosen].unique()) == 1 else None
    is_alone = len(ranks[ranks >= 0].unique()) == 1
    if count == 1:
        where = "" if is_alone else f" on rank {rank}"
        return rank, int(indices[chosen]), f"Micro-batch {int(indices[chosen])}{where} {how}."
    if rank is None or is_alone:
        return None, None, f"Each of {count} passes out of {passes} {how}."
    return rank, None, f"Each of {count} passes on rank {rank} {how}."


def _chance(hits: int, trials: int, ranks: int) -> float:
    """Return a bound on the chance that any one rank would stand out so often by luck."""
    if hits * ranks <= trials:
        return 1.0
    misses = trials - hits
    log = hits * math.log(hits * ranks / trials)
    log += misses * math.log(misses * ranks / trials / (ranks - 1)) if misses else 0
    return ranks * math.exp(-log)


def rank_causes(history: History, alarms: dict[int, int]) -> list[Cause]:
    """Say if one rank keeps standing out. `alarms` has the rank to blame, by troubled row."""
    ranks = len(history.pass_ranks[history.pass_ranks >= 0].unique())
    if ranks < 2:
        return []
    norms = history.pass_norms.nan_to_num(math.inf).where(history.pass_ranks >= 0, 0)
    largest, at = norms.max(1, keepdim=True)
    leader = history.pass_ranks.gather(1, at)
    rest = norms.where(history.pass_ranks != leader, 0).amax(1, keepdim=True)
    rows = ((largest > _APART * rest) & (rest > 0)).nonzero()[:, 0]
    quiet = dict(zip(rows.tolist(), leader[rows, 0].tolist()))
    for rank_of, limit in ((alarms, 0.05), (quiet, 1e-6)):
        for rank, hits in Counter(rank_of.values()).most_common(1):
            if _chance(hits, len(rank_of), ranks) < limit:
                own = [row for row, each in rank_of.items() if each == rank]
                text = (
                    f"Rank {rank} keeps standing out: in {hits} of the {len(rank_of)} steps in "
                    f"which any rank did, from step {int(history.steps[own[0]])}. That points to "
                    "its hardware or its shard of the data."
                )
                certain = bool(history.skipped[own].all())
                return [Cause("rank", own[0], own[-1], text, rank=rank, certain=certain)]
    return []
