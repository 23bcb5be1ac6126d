"""Trouble in how the weights move: not at all, or by too much."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from .finding import Cause
from .history import History
from .stalls import places_of, spells_of

STILL_SHARE = 1 / 3  # of the elements. In sound runs it is a hundredth or so.
_MOVING_SHARE = 0.05  # a run that has fitted its data passes this long before the one above
_ZERO_RATE_STEPS = 32
_LARGE_UPDATE = 0.03  # of the weights' norm, in one step
_LARGE_EPS = 100  # times a gradient's typical element


def _zero_rates(history: History) -> list[Cause]:
    text = "From step {} the learning rate was 0, so the weights did not move."
    return [
        Cause("not_updating", start, end - 1, text.format(int(history.steps[start])), certain=True)
        for _, start, end in spells_of((history.rate == 0)[:, None])
        if end - start >= _ZERO_RATE_STEPS
    ]


def _is_steady(history: History, first: int, last: int) -> bool:
    """Whether weights should have moved in these rows: no warm-up, no end of a schedule."""
    rates, start = history.rate[first : last + 1], history.rate[first]
    has_gone_on = not history.skipped[first:last].all()
    return has_gone_on and not (rates.max() > 1.02 * start or rates.min() < 0.5 * start)


def _still_causes(history: History) -> list[Cause]:
    rows, still = history.weight_rows.tolist(), history.still
    if len(rows) < 3:
        return []
    sizes = history.sizes * still.isfinite()
    shares = (still.nan_to_num(0) * sizes).sum(1) / sizes.sum(1)
    is_left_out = (still == 1) & history.unheld
    steady = [False, *(_is_steady(history, *pair) for pair in pairwise(rows))]
    flags = (shares >= STILL_SHARE) & history.skipped.new_tensor(steady)
    flags &= history.rate[rows].isfinite() | (shares < 1)  # a loop that only clips may be no run
    flags |= is_left_out.any(1) & (still < 1).any(1)
    causes = []
    for _, first, end in spells_of(flags[:, None]):
        left_out = is_left_out[first:end].all(0)
        before, during = (history.total_norm[a:b].nanmedian() for a, b in _intervals(rows, first))
        is_gradual = _MOVING_SHARE < shares[first - 1] < STILL_SHARE or during < before / 10
        if end - first < 2 or (is_gradual and not left_out.any()):
            continue
        stuck = left_out if left_out.any() else still[first:end].nanmean(0) >= STILL_SHARE
        columns = sorted(stuck.nonzero()[:, 0].tolist(), key=lambda at: -history.sizes[at])
        why = "the optimizer does not hold them"
        if not left_out.any():
            if shares[first:end].min() < STILL_SHARE:
                continue
            why = "their updates are 0, or too small for their precision"
        start = rows[first - 1]
        text = (
            f"From step {int(history.steps[start])}, {len(columns)} parameters had gradients and "
            f"did not move, in {places_of(history.names, columns)}: {why}."
        )
        evidence = {at: f"{still[end - 1, at]:.0%} of its sample stayed the same" for at in columns}
        last = len(history.steps) - 1 if end == len(rows) else rows[end - 1]
        causes.append(Cause("not_updating", start, last, text, evidence, certain=True))
    return causes


def _intervals(rows: list[int], at: int) -> list[tuple[int, int]]:
    """Return the rows before the interval that ends at sample `at`, and those in it."""
    return [(rows[max(0, at - 2)], rows[at - 1] + 1), (rows[at - 1], rows[at] + 1)]


def _large_eps(history: History) -> list[Cause]:
    """Weight decay moves the weights even where Adam's `eps` has swallowed the gradients."""
    if history.eps <= 1e-3 or len(history.steps) < _ZERO_RATE_STEPS:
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
    return [Cause("not_updating", 0, len(history.steps) - 1, text, evidence, certain=True)]


def not_updating(history: History) -> list[Cause]:
    return _zero_rates(history) or _large_eps(history) or _still_causes(history)


def _measured(values: Tensor) -> list[int]:
    return values.isfinite().nonzero()[:, 0].tolist()


def large_updates(history: History) -> list[Cause]:
    """A first step is left out, since Adam's is the full rate in every element."""
    rows = [row for row in _measured(history.update_ratio) if history.steps[row] > 1]
    ratios, causes = history.update_ratio[rows], []
    for _, first, end in spells_of(torch.gt(ratios, _LARGE_UPDATE)[:, None]):
        if end - first >= 2:
            text = (
                f"From step {int(history.steps[rows[first]])} one step changed the weights by up "
                f"to {ratios[first:end].max():.1%} of their norm, where sound runs stay under 2%."
            )
            last = len(history.steps) - 1 if end == len(rows) else rows[end - 1]
            causes.append(Cause("update", rows[first], last, text))
    return causes
