"""Connects a Clipper's history to the diagnosis, without waiting for a GPU on a sound step."""

import shlex
from collections.abc import Callable
from dataclasses import replace

import torch.distributed as dist
from torch import Tensor, nn

from ..backends.structs import Counters
from ..delayed import PERIOD, DelayedCopy
from ..diagnose.autosave import Autosave
from ..diagnose.explain import explain
from ..diagnose.history import History
from ..diagnose.order import BackwardOrder
from ..diagnose.stalls import STALLED_SHARE, has_stopped_learning
from ..stepping.ring import Ring, last_rows
from ..stepping.state import RunState
from ..tensors import is_capturing
from ..warn import warn_user
from .journal import Journal

_WINDOW = 256  # the steps that a look takes in, so that it costs no more under a long history
_STALL_PERIOD = 32  # steps between two looks for a run that has stopped learning
_STEPS = Counters._fields.index("steps")


class Diagnosis:
    """Reads the history, warns of a stall, and with a `history_dir` saves trouble.

    Attributes:
        calls: the steps so far, which the Recorder counts.
        due: the count at which `after_step` next has anything to do.
    """

    def __init__(self, state: RunState, module: nn.Module | None) -> None:
        settings = state.parameters.settings
        self._state, self._settings = state, settings
        self._window = min(_WINDOW, settings.history)
        self.journal = Journal(state, module)
        self.order = BackwardOrder(state.parameters.weights_in_model())
        self._autosave = None
        if settings.history_dir is not None and not (dist.is_initialized() and dist.get_rank()):
            self._autosave = Autosave(settings.history_dir, self._window)
        self.calls = self.due = 0
        self._has_warned = False
        self._forget(Counters())

    def restart(self, counters: Counters) -> None:
        self.journal.restart()
        self._forget(counters)

    def _forget(self, counters: Counters) -> None:
        self._seen, self._copy = counters, DelayedCopy()
        self._most_nonzero: int | None = None  # gradients in one step, at any look so far
        if self._autosave:
            self._autosave.restart()

    @property
    def _ring(self) -> Ring:
        assert self._state.ring
        return self._state.ring

    def history(self, length: int | None = None) -> History:
        """Return the history up to now, or its last steps. This waits for the device."""
        tensors, build = self._snapshot(length or self._settings.history)
        return build(*(each.cpu() for each in tensors))

    def recent(self) -> History:
        return self.history(self._window)

    def norms_history(self) -> History:
        """Return what the decide kernel has recorded, without the journal's part."""
        history = self._ring.read(self._state.read_counters().steps, self._settings.norm_type)
        return replace(history, backward_order=self.order.names)

    def _snapshot(self, length: int) -> tuple[list[Tensor], Callable[..., History]]:
        """Return tensors, the counters first, and what makes a History of their host copies."""
        ring, counters, order = self._ring, self._state.counters, self.order.names
        notes, complete = self.journal.snapshot(length)

        def build(counters: Tensor, rows: Tensor, *notes: Tensor) -> History:
            history = ring.with_rows(rows).read(int(counters[_STEPS]), self._settings.norm_type)
            return complete(replace(history, backward_order=order), *notes)

        return [counters, last_rows(ring.rows, counters[_STEPS], length), *notes], build

    def after_step(self, may_sync: bool) -> None:
        calls, on_host = self.calls, self._state.counters_on_host
        # A Clipper that was constructed after backward learns the order from the next pass.
        if calls == 2 or (calls == 1 and self.order.names):
            self.order.stop()
            self.journal.sees_backward = bool(self.order.names)
        is_stall_due = not self._has_warned and calls % _STALL_PERIOD == 0
        is_busy = self._autosave or calls < 2
        self.due = calls + (1 if is_busy else _STALL_PERIOD - calls % _STALL_PERIOD)
        if not (is_stall_due or self._autosave):
            return
        if on_host or may_sync:
            counters = Counters(*on_host) if on_host else self._state.read_counters()
            self._look(self._ring, counters, self.recent, is_stall_due)
        elif is_stall_due or calls % min(PERIOD, self._window) == 0:
            self._look_late(is_stall_due)

    def _look_late(self, is_stall_due: bool) -> None:
        """Look at the copy of a GPU's history that was started last time, and start the next."""
        if is_capturing():
            return
        if copies := self._copy.take():
            ring, build = self._copied
            counters = Counters(*copies[0].tolist())
            self._look(ring.with_rows(copies[1]), counters, lambda: build(*copies), is_stall_due)
        length = self._window if self._autosave else min(self._window, 3 * _STALL_PERIOD)
        tensors, build = self._snapshot(length)
        self._copied: tuple[Ring, Callable[..., History]] = self._ring, build
        self._copy.start(*tensors)

    def _look(
        self, ring: Ring, counters: Counters, recent: Callable[[], History], is_stall_due: bool
    ) -> None:
        is_suspect = is_stall_due and self._may_have_stalled(ring, counters.steps)
        if is_suspect and (finding := has_stopped_learning(recent())):
            self._has_warned = True
            warn_user(f"this run has stopped learning. {finding.summary} {finding.advice}")
        if self._autosave is None or counters.steps <= self._seen.steps:
            return
        seen, self._seen = self._seen, counters
        totals = ring.total_norms(seen.steps, counters.steps)
        if self._autosave.is_due(counters.steps - 1, totals, skipped=counters.skips > seen.skips):
            history = recent()
            is_whole = self._window == self._settings.history
            self._autosave.look(history, (lambda: history) if is_whole else self.history)

    def _may_have_stalled(self, ring: Ring, steps: int) -> bool:
        """Take one row's count of gradients, so that a sound run never has its history read."""
        if self._most_nonzero is None:
            self._most_nonzero = ring.count_nonzero(max(ring.first_step, steps - len(ring.rows)))
            if ring.count_zeros(steps - 1):  # a run may have been stalled from its first step
                return True
        nonzero = ring.count_nonzero(steps - 1)
        self._most_nonzero = max(self._most_nonzero, nonzero)
        return nonzero <= (1 - STALLED_SHARE) * self._most_nonzero

    def last_words(self, reason: str) -> str:
        """Save the history, and return the message of the error that ends the run."""
        history = self.history()
        finding = explain(history)
        finding = finding if finding and finding.ongoing else None
        lines = [f"{finding}\n{reason}." if finding else f"{reason}."]
        if self._autosave and (path := self._autosave.save(history, finding)):
            lines.append(f"`gradnorm report {shlex.quote(str(path))}` draws the last steps.")
        elif self._settings.history_dir is None:
            lines.append("With Clipper(..., history_dir=...), the next run saves its last steps.")
        return " ".join(lines)
