"""Trouble that is quiet: gradients that are missing, all zeros, or never zeroed."""

import torch
from torch import Tensor

from .finding import Cause
from .history import History
from .layers import layer_of

LEFTOVER_STEPS = 3  # in a row, since a GAN leaves gradients behind in every other step
_ACTIVE = 12  # steps in a row with a gradient, so that a rare expert does not count as stopping
_STOPPED, _RECOVERED = 8, 32  # steps without one; more if it came back by itself
_ALL_STOPPED = 3  # the same, if no parameter has one and the loss is NaN
_TINY = 1e-2  # a total norm, with its loss scale, at which fp16 loses whole gradients
_COLLAPSE = 300  # times, from one step to the next
_STOPPED_LEARNING = " The run has stopped learning."
STALLED_SHARE = 1 / 3  # of the parameters, for a run to have stopped learning


def spells_of(flags: Tensor) -> list[tuple[int, int, int]]:
    """Return the column, the first row and the end of each unbroken run of True."""
    edges = torch.nn.functional.pad(flags.T.to(torch.int8), (1, 1)).diff()
    starts, ends = (edges > 0).nonzero().tolist(), (edges < 0).nonzero()[:, 1].tolist()
    return [(column, start, end) for (column, start), end in zip(starts, ends)]


def _stops(history: History) -> dict[int, dict[int, int]]:
    """Return, by the row at which they stopped, the columns and the row at which each came back."""
    is_zero, length = history.norms == 0, len(history.steps)
    # Zeros from the first step on are common in a few parameters, such as unused ones.
    is_real_zero = is_zero[0] & ~history.norms[0].signbit()
    counts_first = is_real_zero.sum() >= STALLED_SHARE * (is_real_zero | ~is_zero[0]).sum()
    stops: dict[int, dict[int, int]] = {}
    came_back: dict[int, tuple[int, int]] = {}  # by column: when, and its longest gap so far
    for column, start, end in spells_of(is_zero):
        back, longest = came_back.get(column, (-_ACTIVE, 0))
        came_back[column] = end, max(longest, end - start if start else 0)
        is_long = end - start >= max(_STOPPED if end == length else _RECOVERED, 2 * longest)
        if start == 0:
            is_long &= end == length and bool(counts_first and is_real_zero[column])
        if is_long and start - back >= _ACTIVE:
            stops.setdefault(start, {})[column] = end
    return stops


def places_of(names: list[str], columns: list[int]) -> str:
    layers = list(map(repr, dict.fromkeys(layer_of(names[at]) for at in columns)))
    return ", ".join(layers[:4]) + (f" and {len(layers) - 4} more" if layers[4:] else "")


def _stop_cause(history: History, start: int, ends: dict[int, int]) -> Cause | None:
    columns, last = list(ends)[::-1], max(ends.values()) - 1  # roughly in the order of backward
    is_zero = history.norms == 0
    if (
        start
        and (
            is_zero[max(0, start - _ACTIVE) : start].all(0) & ~is_zero[start : start + 3].any(0)
        ).any()
    ):
        return None  # other parameters have taken their turn
    step, row = int(history.steps[start]), history.norms[min(last, start + _STOPPED - 1)]
    present = int(((row != 0) | ~row.signbit()).sum() + row[columns].signbit().sum())
    which = f"{len(columns)} of {present} parameters, in {places_of(history.names, columns)}"
    totals = (history.total_norm * history.loss_scale)[start : last + 1]
    if row[columns].signbit().all():
        kind, why, text = "detached", "no gradient", f"backward did not reach {which}."
    elif totals.nanmedian() < _TINY:
        kind, why = "underflow", "all zeros"
        text = f"the gradients were all zeros for {which}, and the rest tiny, as fp16 leaves them."
    else:
        kind, why, text = "dead", "all zeros", f"the gradients were all zeros for {which}."
    evidence = dict.fromkeys(columns, f"{why} since step {step}")
    # Late layers may sit out a stage, as a decoder does, and a policy may wait for its critic.
    is_cut_off = start > 0 and not sum(columns) / len(columns) > (row != 0).nonzero().float().mean()
    is_large = len(columns) >= present * (STALLED_SHARE if is_cut_off else 2 * STALLED_SHARE)
    is_large &= not history.frozen[columns].all()
    has_stopped = is_large and last + 1 == len(history.steps)
    if has_stopped and last + 1 - start < 2 * _STOPPED:
        return None  # it will soon be a fact
    text = f"From step {step} {text}" + _STOPPED_LEARNING * has_stopped
    return Cause(kind, start, last, text, evidence, certain=has_stopped)


def _no_gradients(history: History) -> tuple[list[Cause], list[tuple[int, int]]]:
    """Also returns the first and the last row of each spell without gradients, sound or not.

    A batch of equal rewards gives none, and so does a hinge loss that is met. Such runs have short
    spells long before they have a long one.
    """
    causes, spells = [], spells_of((history.norms == 0).all(1, keepdim=True))
    for at, (_, start, end) in enumerate(spells):
        is_masked = bool((history.has_loss & history.loss.isnan())[start:end].all())
        is_long = end - start >= (_ALL_STOPPED if is_masked else _RECOVERED)
        if is_long and (is_masked or not at) and not history.norms[:end].signbit().all():
            text = f"From step {int(history.steps[start])} every gradient was zero or missing."
            if is_masked:
                text += " The loss was nan, as it is when all labels are masked."
            else:
                text += " Masked labels, a saturated output and fp16 underflow all look like this."
            # A discriminator's loss is often multiplied by 0 until the generator has learnt enough.
            certain = is_masked or not (history.takes_turns and start == 0)
            text += _STOPPED_LEARNING * certain
            causes.append(Cause("no_gradient", start, end - 1, text, certain=certain))
    return causes, [(start, end - 1) for _, start, end in spells]


def _collapses(history: History) -> list[Cause]:
    """Underflow need not leave any one gradient at zero for long."""
    totals, causes = history.total_norm * history.loss_scale, []
    for _, start, end in spells_of((totals < _TINY)[:, None] & (totals > 0)[:, None]):
        before = totals[max(0, start - _ACTIVE) : start]
        if start and end - start >= _STOPPED and before.min() > _COLLAPSE * totals[start]:
            zeros = int((history.norms[start] == 0).sum() - (history.norms[start - 1] == 0).sum())
            text = (
                f"At step {int(history.steps[start])} the total norm fell from {before[-1]:.2g} to "
                f"{totals[start]:.2g}, where fp16 underflows, and {zeros} more gradients were zero."
            )
            causes.append(Cause("underflow", start, end - 1, text))
    return causes


def stalls(history: History) -> list[Cause]:
    (whole, idle), collapses = _no_gradients(history), _collapses(history)
    whole, idle = whole + collapses, idle + [(cause.start, cause.last) for cause in collapses]
    stops: dict[int, dict[int, int]] = {}
    for start, ends in sorted(_stops(history).items()):
        if not any(
            first <= max(start, *ends.values()) - 1 and start <= last for first, last in idle
        ):
            stops.setdefault(next((at for at in stops if start - at <= 3), start), {}).update(ends)
    found = (_stop_cause(history, start, ends) for start, ends in stops.items())
    return whole + [cause for cause in found if cause]


def pile_ups(history: History) -> list[Cause]:
    rows = (~history.leftover.isnan()).nonzero()[:, 0].tolist()
    causes = []
    for _, first, end in spells_of(history.leftover[rows][:, None] > 0):
        looks = rows[first:end]
        if any(b - a == LEFTOVER_STEPS - 1 for a, b in zip(looks, looks[LEFTOVER_STEPS - 1 :])):
            start = max(0, looks[0] - 1)  # the probe looks once it has seen a tensor twice
            is_ongoing = end == len(rows) and len(history.steps) - looks[-1] <= _RECOVERED
            text = (
                f"From step {int(history.steps[start])} backward added to the gradients of the "
                "step before, so they piled up."
            )
            last = len(history.steps) - 1 if is_ongoing else looks[-1]
            causes.append(Cause("zero_grad", start, last, text, certain=True))
    return causes
