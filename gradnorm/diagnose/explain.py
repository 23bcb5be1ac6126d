"""From a history to the causes of its troubles. Each import knows one kind of evidence."""

import torch
from torch import Tensor

from .batches import has_passes, loss_spikes, odd_passes, place_of, rank_causes
from .experts import dead_experts
from .finding import Cause
from .growth import grown_weights, growth_causes
from .history import History
from .origin import LOCATE, nonfinite_cause, rise_cause
from .rates import after_resume, jumps, loss_bar, rate_causes
from .stalls import pile_ups, stalls
from .trouble import FEWEST_STEPS, USUAL_STEPS, logs_of, routine_overflows, troubled_steps
from .updates import large_updates, not_updating

_LONGEST_PAUSE = 3  # sound steps within one spell of trouble
_HARMLESS = 20  # times the usual total norm, if it was clipped and the loss took no notice
_HARMLESS_WHILE_LEARNING = 50  # the same, if the loss has fallen meanwhile
_LOOK_BACK = 1024  # steps before a spell at least, and else since the one before
_ROUTINE, _FIRST_STEPS = 3, 16  # earlier rises, not counting a run's first steps
_LASTING = 3  # steps of NaN in a row, which no single batch explains
_STALLS = "no_gradient", "underflow", "detached", "dead", "zero_grad"


def _is_harmless(history: History, rows: list[int]) -> bool:
    """Whether a rise stayed small, and the noted loss shows that it did no damage."""
    first, last = rows[0], rows[-1]
    if not history.has_loss[rows].all() or history.skipped[rows].any():
        return False
    usual = history.total_norm[max(0, first - USUAL_STEPS) : first].nanmedian()
    since = history.loss[last : last + 1 + _LONGEST_PAUSE]
    is_learning = since.max() < history.loss[max(0, first - USUAL_STEPS) : first].nanmedian()
    limit = usual * (_HARMLESS_WHILE_LEARNING if is_learning else _HARMLESS)
    if history.total_norm[rows].max() > limit or grown_weights(history, last)[1]:
        return False
    return len(since) < 2 or not since.min() > loss_bar(history, first)


def _broken(history: History, cause: Cause | None, broken: list[int]) -> Cause:
    """Return the cause of a spell with NaN or inf in these rows. `cause` is of an earlier rise."""
    step, scale = int(history.steps[broken[0]]), float(history.loss_scale[broken[0]])
    if cause:
        cause = cause._replace(text=f"{cause.text} At step {step} they turned to NaN or inf.")
    else:
        cause = nonfinite_cause(history, broken[0])
    if len(broken) < _LASTING or broken[_LASTING - 1] - broken[0] >= _LASTING:
        return cause
    text, grown = grown_weights(history, broken[0])
    if grown and cause.kind == "nan":
        cause = cause._replace(evidence=grown)
    if scale > history.loss_scale[broken[-1]] and (
        grown or cause.kind != "nan" or LOCATE in cause.text
    ):
        text += " A lower loss scale did not end it, as when fp16 overflows in forward."
        cause = cause._replace(kind="overflow")
    return cause._replace(text=cause.text + text)


def _has_diverged(history: History, row: int) -> bool:
    """Whether the weights were already on their way, so that any batch would have set it off."""
    return bool(grown_weights(history, row)[1]) or any(
        cause.start < row <= cause.last + USUAL_STEPS for cause in large_updates(history)
    )


def _placed(history: History, cause: Cause, spikes: Tensor) -> Cause:
    """Blame the data if one pass stands out, or if the loss jumped for one step."""
    row, step = cause.start, int(history.steps[cause.start])
    rank, micro_batch, where = place_of(history, row, spikes)
    if cause.kind == "nan" and LOCATE not in cause.text:  # it arose in backward, in a known layer
        return cause._replace(
            text=f"{cause.text} {where}".strip(), rank=rank, micro_batch=micro_batch
        )
    if where and cause.kind != "overflow" and not _has_diverged(history, row):
        if cause.kind == "layer" and not spikes[row].any():
            text = f"{cause.text} {where} That may be its data, or that layer's answer to it."
            return cause._replace(kind="batch", text=text, rank=rank, micro_batch=micro_batch)
        how = "gave NaN or inf" if cause.kind == "nan" else "stood out"
        text = f"At step {step} a part of the batch {how}. {where}"
        return cause._replace(
            kind="batch", text=text, evidence={}, rank=rank, micro_batch=micro_batch
        )
    after = history.loss[row + 1 : row + 1 + _LONGEST_PAUSE]
    is_back = (after < (history.loss[row] + loss_bar(history, row)) / 2).any()
    if spikes[row].any() and is_back and cause.last == row and not cause.certain:
        text = f"At step {step} the loss jumped to {history.loss[row]:.3g}, and came back."
        return Cause("batch", row, cause.last, text + " That points to the batch.")
    if has_passes(history, row) and cause.kind == "spike":
        return cause._replace(text=f"{cause.text} No one pass stood out from the others.")
    return cause


def _is_routine(history: History, cause: Cause) -> bool:
    """Whether norms as large came several times before, as with a penalty in every 16th step."""
    column = next(iter(cause.evidence), None)
    norms = history.total_norm if column is None else history.norms[:, column]
    before = norms[: cause.start][history.steps[: cause.start] >= _FIRST_STEPS]
    own = norms[cause.start : cause.last + 1]
    has_risen = own.max() > norms[: cause.start].nanmedian() if cause.start else False
    # One step that the total hardly shows is worth telling once.
    usual = history.total_norm[max(0, cause.start - USUAL_STEPS) : cause.start].nanmedian()
    is_slight = len(own) == 1 and history.total_norm[cause.start] < 2 * usual
    is_known = (before > own.max() / 3).sum() >= (1 if is_slight else _ROUTINE)
    return bool(has_risen and is_known and "vanish" not in cause.text)


def _spells(rows: list[int], nonfinite: Tensor) -> list[list[int]]:
    """A rise may pause and go on. Bad batches with a sound step between them are two troubles."""
    spells: list[list[int]] = []
    for row in rows:
        may_pause = bool(spells) and len(spells[-1]) > 1 and not nonfinite[spells[-1][0]]
        if spells and row - spells[-1][-1] <= 1 + _LONGEST_PAUSE * may_pause:
            spells[-1].append(row)
        else:
            spells.append([row])
    return spells


def _loud_causes(history: History) -> list[Cause]:
    """Return the cause of each spell of large or non-finite norms or losses."""
    rows = (~routine_overflows(history)).nonzero()[:, 0]
    if not len(rows):
        return []
    logs = logs_of(torch.cat([history.norms, history.total_norm[:, None]], 1)[rows])
    nonfinite, spikes = ~history.total_norm[rows].isfinite(), loss_spikes(history)
    by_norm = troubled_steps(logs, nonfinite | history.skipped[rows], int(history.steps[0]))
    by_pass = odd_passes(history, spikes)[rows]
    causes: list[Cause] = []
    ended = 0
    for spell in _spells((by_norm | by_pass).nonzero()[:, 0].tolist(), nonfinite):
        # A rise that did no harm is no part of the damage that happens to follow it.
        damage = next((at for at, row in enumerate(spell) if by_pass[row] or nonfinite[row]), None)
        if damage != 0 and _is_harmless(history, rows[spell[:damage]].tolist()):
            if damage is None:
                continue
            spell = spell[damage:]
        first, last = int(rows[spell[0]]), int(rows[spell[-1]])
        since = max(0, min(ended, spell[0] - _LOOK_BACK))
        broken = [at for at in spell if nonfinite[at]]
        rising = [at - since for at in spell if by_norm[at] and (not broken or at < broken[0])]
        cause = rise_cause(history, rows[since:], logs[since:, :-1], rising) if rising else None
        logs[spell] = torch.nan  # trouble is no measure for what follows
        ended, step = spell[-1], int(history.steps[first])
        if by_pass[spell[0]] and spell[0] not in broken and not (cause and cause.start == first):
            cause = Cause("spike", first, last, f"At step {step} one backward pass stood out.")
        if broken:
            cause = _broken(history, cause, rows[broken].tolist())
        elif not cause:
            what = "was skipped for its norm" if history.skipped[first] else "had an unusual norm"
            cause = Cause("spike", first, last, f"Step {step} {what}.")
        elif skipped := [at for at in rows[spell].tolist() if history.skipped[at]]:
            seen = f"Step {int(history.steps[skipped[0]])} was skipped for its norm."
            cause = cause._replace(text=f"{seen} {cause.text}")  # a fact leads with what was seen
        is_fact = bool(broken) or bool(history.skipped[rows[spell]].any())
        while (
            causes
            and causes[-1].kind == "layer"
            and not causes[-1].certain
            and cause.start <= causes[-1].last
        ):
            causes.pop()  # a slow rise crosses the bar several times
        cause = cause._replace(last=last, certain=is_fact)
        if is_fact or by_pass[spell].any() or not _is_routine(history, cause):
            causes.append(_placed(history, cause, spikes))
    alarms = {row: place_of(history, row, spikes)[0] for row in rows[by_norm | by_pass].tolist()}
    return causes + rank_causes(history, {k: v for k, v in alarms.items() if v is not None})


def _follows_from(later: Cause, earlier: Cause) -> bool:
    """Whether `later` is a symptom of `earlier`, which is the better explanation."""
    if earlier.kind == "rate":
        is_own = later.kind in ("rank", "zero_grad", "detached", "not_updating")
        return (
            not is_own
            and earlier.start - 2 * _LONGEST_PAUSE <= later.start <= earlier.last + USUAL_STEPS
        )
    if earlier.kind in _STALLS:  # the other norms move when it begins, and when it ends
        edges = earlier.start, earlier.last
        is_near = any(abs(later.start - edge) <= _LONGEST_PAUSE for edge in edges)
        is_swamped = (
            earlier.kind in ("zero_grad", "underflow")
            and earlier.start <= later.start <= earlier.last
        )
        return (
            later.kind in ("layer", "spike", "batch")
            and not later.certain
            and (is_swamped or is_near)
            and (later.micro_batch is None or abs(later.start - earlier.start) <= _LONGEST_PAUSE)
        )
    return False


def causes_in(
    history: History, past: History | None, earlier_rates: Tensor | None
) -> list[tuple[History, Cause]]:
    """Return all troubles, oldest first, each with the history whose rows it speaks of."""
    if not history.names:
        return []
    causes: list[Cause] = []  # the better explanations come first
    resumed = []
    if past and len(past.steps) and history.steps[0] - past.steps[-1] <= _LOOK_BACK // 16:
        both, before = after_resume(past, history), len(past.steps)
        resumed = [
            (both, each) for each in jumps(both, None) if 0 <= each.start - before < FEWEST_STEPS
        ]
    for cause in (
        *rate_causes(history, earlier_rates),
        *pile_ups(history),
        *stalls(history),
        *not_updating(history),
        *dead_experts(history),
        *_loud_causes(history),
        *large_updates(history),
    ):
        at = next((at for at, each in enumerate(causes) if _follows_from(cause, each)), None)
        if at is None:
            causes.append(cause)
        elif causes[at].kind == "rate":
            text = causes[at].text
            if cause.kind in ("dead", "no_gradient", "underflow") or cause.certain:
                text += f" {cause.text}"
            last, certain = max(causes[at].last, cause.last), causes[at].certain or cause.certain
            causes[at] = causes[at]._replace(last=last, text=text, certain=certain)
    for cause in growth_causes(history):  # the gradients date it better, if they show it at all
        if not any(each.start <= cause.last and cause.start <= each.last for each in causes):
            causes.append(cause)
    return resumed + [(history, cause) for cause in sorted(causes, key=lambda each: each.start)]
