"""Trouble in how the weights move: not at all, or by too much."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from .finding import Cause
from .growth import FEWEST_ELEMENTS
from .history import History
from .stalls import places_of, spells_of

STILL_SHARE = 1 / 3  # of the elements. In sound runs it is a hundredth or so.
_MOVING_SHARE = 0.05  # a run that has fitted its data passes this long before the one above
_ZERO_RATE_STEPS, _LONGEST_EPOCH = 32, 192
_LARGE_UPDATE = 0.03  # of the weights' norm, in one step
_PLAIN_UPDATE = 1e-5  # the same, and far above fp32's rounding
_LARGE_EPS = 100  # times a gradient's typical element


def _zero_rates(history: History) -> list[Cause]:
    text = "From step {} the learning rate was 0, so the weights did not move."
    causes = []
    for _, start, end in spells_of((history.rate == 0)[:, None]):
        step = int(history.steps[start])
        # A warm-up that is stepped once an epoch looks like a scheduler that nobody steps.
        may_warm_up = history.base_rate > 0 and step <= 1 and end - start < _LONGEST_EPOCH
        if end - start >= _ZERO_RATE_STEPS:
            cause = Cause("not_updating", start, end - 1, text.format(step))
            causes.append(cause._replace(certain=not may_warm_up))
    return causes


def _is_steady(history: History, first: int, last: int) -> bool:
    """Whether weights should have moved in these rows: no warm-up, no end of a schedule."""
    rates, start = history.rate[first : last + 1], history.rate[first]
    # A warm-up that is stepped once an epoch holds its first rate for long.
    has_gone_on = not (history.skipped[first:last].all() or start < history.base_rate / 100)
    return has_gone_on and not (rates.max() > 1.02 * start or rates.min() < 0.5 * start)


def _is_stuck(history: History, shares: Tensor, first: int) -> bool:
    """Whether weights that are still from sample `first` on never moved, or stopped for no reason.

    Sound runs come to rest too, but only as their gradients or their rate fall.
    """
    rows, rates = history.weight_rows.tolist(), history.rate
    if not (shares[:first] < STILL_SHARE).any():
        return bool(shares[first - 1].isnan() or rates[rows[first]] > 1.02 * rates[0])
    row, during = rows[max(0, first - 2)], history.total_norm[rows[first - 1] : rows[first] + 1]
    was_moving = shares[first - 1] < _MOVING_SHARE and history.update_ratio[row] > _PLAIN_UPDATE
    has_fallen = during.nanmedian() < history.total_norm[row] / 10
    return bool(was_moving and not (has_fallen or rates[rows[first]] < rates[row] / 2))


def _still_causes(history: History) -> list[Cause]:
    rows, still = history.weight_rows.tolist(), history.still
    if len(rows) < 3:
        return []
    # A sample can miss all that is trained, such as one new token's row, but the norm cannot.
    has_moved = history.weight_norms.diff(dim=0, prepend=history.weight_norms[:1]).abs() > 0
    still = still.where(~(has_moved & (still == 1)), 0)
    sizes = history.sizes * still.isfinite()
    shares = (still.nan_to_num(0) * sizes).sum(1) / sizes.sum(1)
    is_left_out = (still == 1) & history.unheld
    steady = [False, *(_is_steady(history, *pair) for pair in pairwise(rows))]
    flags = (shares >= STILL_SHARE) & history.skipped.new_tensor(steady)
    flags &= history.rate[rows].isfinite() | (shares < 1)  # a loop that only clips may be no run
    flags |= is_left_out.any(1) & (still < 1).any(1)
    causes = []
    for _, first, end in spells_of(flags[:, None]):
        stuck = is_left_out[first:end].all(0)
        is_unheld = bool(stuck.any())
        if end - first < 2 or not (is_unheld or shares[first:end].min() >= STILL_SHARE):
            continue
        why, certain = "the optimizer does not hold them", True
        if not is_unheld:
            stuck = still[first:end].nanmean(0) >= STILL_SHARE
            why = "their updates are 0, or too small for their precision"
            if (history.rates[rows[first]] == 0).any():  # which is also a way to freeze them
                why, certain = "the learning rate of a parameter group is 0", False
        columns = sorted(stuck.nonzero()[:, 0].tolist(), key=lambda at: -history.sizes[at])
        start = rows[first - 1]
        text = (
            f"From step {int(history.steps[start])}, {len(columns)} parameters had gradients and "
            f"did not move, in {places_of(history.names, columns)}: {why}."
        )
        evidence = {at: f"{still[end - 1, at]:.0%} of its sample stayed the same" for at in columns}
        last = len(history.steps) - 1 if end == len(rows) else rows[end - 1]
        if is_unheld or _is_stuck(history, shares, first):
            causes.append(Cause("not_updating", start, last, text, evidence, certain=certain))
        elif not (shares[:first] < STILL_SHARE).any():
            causes.append(Cause("not_updating", start, last, text, evidence, began_earlier=True))
    return causes


def _large_eps(history: History) -> list[Cause]:
    """Weight decay moves the weights even where Adam's `eps` has swallowed the gradients."""
    if history.eps <= 1e-3 or len(history.steps) < _ZERO_RATE_STEPS:
        return []
    if (history.update_ratio > _LARGE_UPDATE / 10).any():  # a large rate makes up for it
        return []
    clipped = history.norms.where(history.norms > 0, math.nan) * history.coefficient[:, None]
    typical = clipped.nanmedian(0).values / history.sizes.sqrt()
    is_lost, sizes = typical * _LARGE_EPS < history.eps, history.sizes * typical.isfinite()
    if history.norm_type != 2 or not (sizes * is_lost).sum() > 0.75 * sizes.sum():
        return []
    columns = sorted(is_lost.nonzero()[:, 0].tolist(), key=lambda at: float(typical[at]))
    text = (
        f"From step {int(history.steps[0])} the weights barely moved, since Adam's eps of "
        f"{history.eps:g} is far above the gradients' elements."
    )
    evidence = {at: f"its gradient's elements are about {typical[at]:.1g}" for at in columns}
    cause = Cause("not_updating", 0, len(history.steps) - 1, text, evidence)
    # After a run's first sample, the gradients may have fallen because the model has learnt.
    is_later = bool(history.still[:1].isfinite().any())
    return [cause._replace(certain=not is_later, began_earlier=is_later)]


def not_updating(history: History) -> list[Cause]:
    return _zero_rates(history) or _large_eps(history) or _still_causes(history)


def _measured(values: Tensor) -> list[int]:
    return values.isfinite().nonzero()[:, 0].tolist()


def large_updates(history: History) -> list[Cause]:
    """A first step is left out, since Adam's is the full rate in every element."""
    rows = [row for row in _measured(history.update_ratio) if history.steps[row] > 1]
    if 0 < history.sizes.sum() < FEWEST_ELEMENTS:
        return []
    ratios, causes = history.update_ratio[rows], []
    for _, first, end in spells_of(torch.gt(ratios, _LARGE_UPDATE)[:, None]):
        if end - first >= 2:
            text = (
                f"From step {int(history.steps[rows[first]])} one step changed the weights by up "
                f"to {ratios[first:end].max():.1%} of their norm, where most runs stay under 2%."
            )
            last = len(history.steps) - 1 if end == len(rows) else rows[end - 1]
            causes.append(Cause("update", rows[first], last, text))
    return causes
