"""A run's findings so far. A step is judged at the first look after it, and that verdict stands."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from .explain import causes_in
from .finding import Finding, finding_of, told_in_full
from .history import History
from .rates import rates_of

# Later evidence may add a finding of these kinds over steps that already have another.
_DEEPER = "rank", "rate", "update", "overflow", "dead", "detached", "not_updating", "layer"
_LASTING = "not_updating", "update", "dead", "detached", "zero_grad", "rank"
_LOOKS_APART = 16  # steps; the evidence for a lasting trouble comes only now and then
_UPDATES_APART = 256  # the same, for steps whose size hovers around the bar
_CONTEXT = 32  # steps before a trouble, without which it cannot be judged


def _is_same(old: Finding, new: Finding) -> bool:
    apart = _UPDATES_APART if old.kind == "update" else _LOOKS_APART
    reach = old.last_step + apart * (old.kind == new.kind and old.kind in _LASTING)
    if new.step > reach or new.last_step < old.step:
        return False
    if old.certain != new.certain:
        return old.certain and old.kind == new.kind
    return old.kind == new.kind or (new.kind not in _DEEPER and old.kind not in _LASTING)


class Ledger:
    def __init__(self, entries: Iterable[Finding] = (), judged: float = -math.inf) -> None:
        self.entries = list(entries)  # in the order in which they were found
        self.judged = judged  # the last step that has been looked at
        self._peaks: list[tuple[int, Tensor]] = []  # the highest rates so far, and by which step

    def judge(self, history: History, past: History | None = None) -> list[int]:
        """Take in the steps that are new. Returns the positions of new or longer findings.

        `past` has the totals and the rates from before a resume.
        """
        if not len(history.steps) or (end := int(history.steps[-1])) <= self.judged:
            return []
        changed = []
        earlier = [rates for step, rates in self._peaks if step < history.steps[0]][-1:]
        for source, cause in causes_in(history, past, next(iter(earlier), None)):
            if (new := finding_of(source, cause)).last_step <= self.judged:
                continue
            same = [at for at, old in enumerate(self.entries) if _is_same(old, new)]
            # Once the steps before a trouble have left the history, nothing shows that it was one.
            is_stale = cause.start < _CONTEXT and 1 < new.step <= self.judged - 2 * _CONTEXT
            is_stale &= bool(history.steps[0] > 1)
            is_stale |= cause.began_earlier and self.judged > -math.inf
            if same and new.last_step > self.entries[same[-1]].last_step:
                self.entries[same[-1]] = replace(self.entries[same[-1]], last_step=new.last_step)
                changed.append(same[-1])
            elif not (same or is_stale):
                changed.append(len(self.entries))
                self.entries.append(new)
        self.judged, highest = end, rates_of(history).nan_to_num(0).amax(0)
        if self._peaks and self._peaks[-1][1].shape == highest.shape:
            highest = highest.maximum(self._peaks[-1][1])
        self._peaks = [
            *self._peaks[max(0, sum(at < history.steps[0] for at, _ in self._peaks) - 1) :],
            (end, highest),
        ]
        return changed

    def findings(self) -> list[Finding]:
        """Return all, oldest first."""
        ordered = sorted(self.entries, key=lambda each: each.step)
        return [told_in_full(each, self.judged) for each in ordered]


def findings(history: History) -> list[Finding]:
    """Judge all steps of a history in one look."""
    (ledger := Ledger()).judge(history)
    return ledger.findings()


def latest(found: Sequence[Finding]) -> Finding | None:
    """Return the trouble that showed last. One rank's many troubles say more than the last one."""
    return max(reversed(found), key=lambda f: (f.last_step, f.kind == "rank", f.step), default=None)


def most_pressing(found: Sequence[Finding]) -> Finding | None:
    """Return the latest fact, or else the latest hint that is still going on."""
    return latest([f for f in found if f.certain]) or latest([f for f in found if f.ongoing])


def first_damage(found: Sequence[Finding]) -> Finding | None:
    """Return the first fact, or else the first hint that is still going on, or else the first."""
    # Of two that begin together, the one that was found later has more to go by.
    ordered = sorted(
        reversed(found), key=lambda f: (not f.certain, not (f.certain or f.ongoing), f.step)
    )
    return next(iter(ordered), None)
