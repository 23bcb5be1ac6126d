"""Trouble from the learning rate: a huge or harmful jump, or a rate that was too high at once."""

import math

import torch
from torch import Tensor

from .finding import Cause, times
from .history import History
from .trouble import FEWEST_STEPS, USUAL_STEPS

_JUMP = 3  # times the highest rate in the history
_LEAP = 15  # the same, and too much for any schedule: a warm-up at a tenth ends with less
_DAMAGE_STEPS = 6
_WEIGHTS_GROWTH = 3  # times, of the median parameter, between the first two measurements


def loss_bar(history: History, row: int) -> float:
    """Return the loss above which a step is worse than those before this row, or NaN."""
    before = history.loss[max(0, row - USUAL_STEPS // 2) : row]
    usual = before.nanmedian()
    return float(usual + 3 * (before - usual).abs().nanmedian())


def _jump_cause(history: History, row: int, what: str, *, is_leap: bool) -> Cause | None:
    after = slice(row + 1, row + 1 + _DAMAGE_STEPS)
    totals = history.total_norm.nan_to_num(math.inf)
    usual, bar = totals[max(0, row - USUAL_STEPS) : row].median(), loss_bar(history, row)
    if totals[after].median() > 2 * usual:
        damage = f"the total norm rose from {usual:.3g} to {totals[after].max():.3g}"
    elif history.loss[after].mean() > bar:
        damage = f"the loss rose from {history.loss[row]:.3g} to {history.loss[after].max():.3g}"
    elif is_leap and len(totals[after]) == _DAMAGE_STEPS:
        return Cause("rate", row, row + _DAMAGE_STEPS, f"At step {int(history.steps[row])} {what}.")
    else:
        return None
    # It lasts until a few steps in a row are as good as those before.
    last = row + 1
    is_bad = ((totals[last:] > 2 * usual) | (history.loss[last:] > bar)).tolist()
    for at, bad in enumerate(is_bad, row + 1):
        if at - last > _DAMAGE_STEPS:
            break
        last = at if bad else last
    return Cause("rate", row, last, f"At step {int(history.steps[row])} {what}, and then {damage}.")


def rates_of(history: History) -> Tensor:
    return history.rates if history.rates.shape[1] > 1 else history.rate[:, None]


def jumps(history: History, earlier: Tensor | None) -> list[Cause]:
    """`earlier` has the highest rates before the history, to which a schedule may restart."""
    rates = rates_of(history)
    if len(rates) <= FEWEST_STEPS + 1:
        return []
    highest = rates.nan_to_num(0).cummax(0).values[FEWEST_STEPS - 1 : -2]
    if earlier is not None and earlier.shape == highest.shape[1:]:
        highest = highest.maximum(earlier)
    factors = (rates[FEWEST_STEPS:-1] / highest).nan_to_num(0, 0)
    causes = []
    for at in (factors > _JUMP).any(1).nonzero()[:, 0].tolist():
        row, group = at + FEWEST_STEPS, int(factors[at].argmax())
        whose = f" of parameter group {group}" if rates.shape[1] > 1 else ""
        sizes = f"from {rates[row - 1, group]:.3g} to {rates[row, group]:.3g}"
        what = f"the learning rate{whose} jumped {sizes}"
        is_warm_up = rates[row - 1, group] < history.base_rate / _LEAP  # one that goes by epochs
        is_warm_up &= rates[row, group] <= 1.01 * history.base_rate
        is_leap = bool(factors[at].max() > _LEAP and not is_warm_up)
        causes.append(_jump_cause(history, row, what, is_leap=is_leap))
    return [cause for cause in causes if cause]


def after_resume(past: History, history: History) -> History:
    """Return the totals and the rates of both as one history."""
    both = {
        name: torch.cat([getattr(past, name), getattr(history, name)])
        for name in "steps total_norm max_norm coefficient loss_scale skipped loss rate".split()
    }
    if past.rates.shape[1] == history.rates.shape[1]:
        both["rates"] = torch.cat([past.rates, history.rates])
    norms = history.norms.new_empty(len(both["steps"]), 0)
    return History(names=[], norms=norms, norm_type=history.norm_type, **both)  # type: ignore[arg-type]


def _too_high_at_once(history: History) -> list[Cause]:
    """The first steps have no past to be judged by, but for the very first."""
    if len(history.steps) < 3 or history.steps[0] > 1 or history.rate[0].isnan():
        return []
    early = slice(1, FEWEST_STEPS)
    rise = float(history.total_norm[early].nanmedian() / history.total_norm[0])
    growth, last = math.nan, min(len(history.steps), FEWEST_STEPS) - 1
    if len(history.weight_rows) > 1:
        growth = float(torch.nanmedian(history.weight_norms[1] / history.weight_norms[0]))
    if growth > _WEIGHTS_GROWTH:
        last = int(history.weight_rows[1])
        damage = f"most weights had grown {times(growth)}-fold by step {int(history.steps[last])}"
    elif rise > 8 and history.loss[early].nanmedian() > 2 * history.loss[0] > 0:
        damage = f"the total norm rose {times(rise)}-fold at once, and the loss with it"
    else:
        return []
    rate = float(history.rate[: last + 1].nan_to_num(0).max())
    return [
        Cause(
            "rate",
            0,
            last,
            f"The learning rate, {rate:.3g}, was too high from the start: {damage}.",
        )
    ]


def rate_causes(history: History, earlier: Tensor | None) -> list[Cause]:
    return _too_high_at_once(history) + jumps(history, earlier)
