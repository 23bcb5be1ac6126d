"""Connects a Clipper's history to the diagnosis, without waiting for a GPU on a sound step."""

import atexit
import math
import os
import shlex
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from ..backends.structs import Counters
from ..delayed import PERIOD, DelayedCopy
from ..diagnose import log
from ..diagnose.finding import Finding
from ..diagnose.history import History
from ..diagnose.ledger import Ledger, most_pressing
from ..diagnose.order import BackwardOrder
from ..diagnose.stalls import STALLED_SHARE
from ..diagnose.updates import STILL_SHARE
from ..stepping.ring import Ring, last_rows
from ..stepping.step import Stepper
from ..tensors import is_capturing
from ..warn import OnceEach
from .journal import Journal
from .samples import Samples

_WINDOW = 256  # the steps that a look takes in, so that it costs no more under a long history
_GLANCE_PERIOD = 32  # steps between two cheap checks of whether to judge the window
_FIRST_LOOK = 64  # the step at which it is judged in any case, for faults of the set-up
_LOG_SECONDS = 2
_STEPS = Counters._fields.index("steps")
_logging: "weakref.WeakSet[Diagnosis]" = weakref.WeakSet()
Build = Callable[..., History]


class Diagnosis:
    """Judges the history, warns of facts, and with a `history_dir` writes the log.

    Judging takes milliseconds, so it waits for a sign of a fact, for the log, or for a question.

    Attributes:
        calls: the steps so far, which the Recorder counts.
        due: the count at which `after_step` next has anything to do, unless a step is skipped.
        is_adapted: whether a trainer's adapter numbers each step, and warns of its skip.
        are_skips_taken: False under a guard that only watches.
    """

    are_skips_taken, _takes_turns = True, False
    _latest: ClassVar[int] = 0  # the id of the one that has last come to `after_step`
    calls = due = _began_at = 0  # `flush` reads them also if the construction fails

    def __init__(self, stepper: Stepper) -> None:
        state, settings = stepper.state, stepper.state.parameters.settings
        self._state, self._settings = state, settings
        self._window = min(_WINDOW, settings.history)
        self.journal, self.samples = Journal(state, stepper.model.source.module), Samples(stepper)
        self.order = BackwardOrder(state.parameters.weights_in_model())
        self._warnings, self._process = OnceEach(), os.getpid()
        self.is_adapted = False
        self.ledger = Ledger()
        self._forget(Counters())
        if settings.history_dir is not None:
            _logging.add(self)

    def restart(self, counters: Counters) -> None:
        self.journal.restart()
        self.samples.restart()
        self._forget(counters)

    def _forget(self, counters: Counters) -> None:
        self.skips, self._copy = counters.skips, DelayedCopy()  # the skips that have been judged
        self._most_nonzero: int | None = None  # gradients in one step, at any glance so far
        self._judged_at, self._began_at, self._log_time = self.calls, self.calls, -math.inf
        self._writer: log.Writer | None = None
        self._unwritten: set[int] = set()  # findings
        self._past: History | None = None
        self._has_checked_set_up = False
        self.ledger, self.due = Ledger(), self.calls

    @property
    def _ring(self) -> Ring:
        assert self._state.ring
        return self._state.ring

    def history(self, length: int | None = None) -> History:
        """Return the history up to now, or its last steps. This waits for the device."""
        tensors, build = self._snapshot(length or self._settings.history)
        return build(*(each.cpu() for each in tensors))

    def norms_history(self) -> History:
        """Return what the decide kernel has recorded, without the journal's part."""
        history = self._ring.read(self._state.read_counters().steps, self._settings.norm_type)
        return replace(history, backward_order=self.order.names)

    def findings(self) -> list[Finding]:
        """Judge the steps that are left, and return all findings. This waits for the device."""
        self._copy = DelayedCopy()
        self._look(self.history(), judges=True, warns=False)
        return self.ledger.findings()

    def _snapshot(self, length: int) -> tuple[list[Tensor], Build]:
        """Return tensors, the counters first, and what makes a History of their host copies."""
        ring, counters, order = self._ring, self._state.counters, self.order.names
        notes, add_notes = self.journal.snapshot(length)
        samples, add_samples = self.samples.snapshot(length)

        def build(counters: Tensor, rows: Tensor, *rest: Tensor) -> History:
            history = ring.with_rows(rows).read(int(counters[_STEPS]), self._settings.norm_type)
            history.skipped.logical_and_(history.skipped.new_tensor(self.are_skips_taken))
            history = replace(history, backward_order=order, takes_turns=self._takes_turns)
            history = add_samples(history, *rest[len(notes) :])
            return add_notes(history, *rest[: len(notes)])

        return [counters, last_rows(ring.rows, counters[_STEPS], length), *notes, *samples], build

    def after_step(self, *, may_sync: bool = False, has_skipped: bool = False) -> None:
        """Look at the history if it is time. After a known skip, a GPU's copy starts at once."""
        calls, on_host = self.calls, self._state.counters_on_host
        self._takes_turns |= calls > 1 and Diagnosis._latest != id(self)
        Diagnosis._latest = id(self)
        # A Clipper that was constructed after backward learns the order from the next pass.
        if calls == 2 or (calls == 1 and self.order.names):
            self.order.stop()
            self.journal.sees_backward = bool(self.order.names)
        is_logging = self._settings.history_dir is not None
        period = min(_GLANCE_PERIOD, max(1, self._window // 2))
        self.due = calls + (1 if is_logging or calls < 2 else period - calls % period)
        is_glance_due = calls % period == 0
        must_judge = is_logging and calls - self._judged_at >= self._window // 2
        is_log_due = is_logging and time.monotonic() > self._log_time
        if on_host or may_sync:
            counters = Counters(*on_host) if on_host else self._state.read_counters()
            must_judge |= counters.skips > self.skips and counters.skips_in_a_row <= PERIOD
            still = self.samples.still_share
            must_judge |= is_glance_due and self._is_suspect(self._ring, counters, still)
            self.skips = counters.skips
            if must_judge or is_log_due:
                self._copy = DelayedCopy()
                self._look(self.history(self._window), judges=must_judge)
        elif not is_capturing():
            self._look_late(is_glance_due or is_log_due or must_judge or has_skipped, must_judge)

    def _look_late(self, starts_copy: bool, must_judge: bool) -> None:
        """Look at the copy of a GPU's history that was started last, if it is there by now."""
        if (starts_copy or not self._copy.is_on_its_way()) and (copies := self._copy.take()):
            ring, build, count, judges = self._copied
            counters, still = Counters(*copies[0].tolist()), next(iter(copies[count:]), None)
            judges |= self._is_suspect(ring.with_rows(copies[1]), counters, still)
            if judges or self._settings.history_dir is not None:
                self._look(build(*copies[:count]), judges=judges)
            self.skips = max(self.skips, counters.skips)
        if starts_copy:
            tensors, build = self._snapshot(self._window)
            self._copied: tuple[Ring, Build, int, bool] = (
                self._ring,
                build,
                len(tensors),
                must_judge,
            )
            still = self.samples.still_share
            self._copy.start(*tensors, *([] if still is None else [still]))
            self._log_time = time.monotonic() + _LOG_SECONDS
            self._judged_at = self.calls if must_judge else self._judged_at
            self.due = min(self.due, self.calls + PERIOD)

    def _is_suspect(self, ring: Ring, counters: Counters, still: Tensor | None) -> bool:
        """Whether there may be a fact, by a few figures. A sound run is seldom judged."""
        if self._most_nonzero is None:
            first = max(ring.first_step, counters.steps - len(ring.rows))
            self._most_nonzero = ring.count_nonzero(first)
        nonzero = ring.count_nonzero(counters.steps - 1)
        self._most_nonzero = max(self._most_nonzero, nonzero)
        age, since = self.calls - self._began_at, self.calls - self._judged_at
        is_first = not self._has_checked_set_up and age >= _FIRST_LOOK
        self._has_checked_set_up |= is_first
        if counters.skips > self.skips or is_first:
            return True
        has_stalled = nonzero <= (1 - STALLED_SHARE) * self._most_nonzero
        is_still = still is not None and bool(still >= STILL_SHARE / 2)
        has_signs = has_stalled or is_still or self.journal.has_signs_of_trouble()
        return has_signs and (age <= 4 * _FIRST_LOOK or since >= _WINDOW // 4)

    def _look(self, history: History, *, judges: bool, warns: bool = True) -> None:
        """Write the new steps to the log. They are judged if asked, or if a norm has leapt."""
        if not len(history.steps):
            return
        folder, known = self._settings.history_dir, len(self.ledger.entries)
        if folder is not None and self._writer is None:
            self._writer = log.Writer(folder, self._take_up_earlier_run(history))
            known = len(self.ledger.entries)
        totals = history.total_norm
        if judges or (totals[history.steps > self.ledger.judged] > 4 * totals.nanmedian()).any():
            self._unwritten.update(self.ledger.judge(history, self._past))
            self._judged_at = self.calls
        self._log_time = time.monotonic() + _LOG_SECONDS
        try:
            if self._writer:
                self._writer.append(history, self.ledger, sorted(self._unwritten))
            self._unwritten.clear()
        except OSError as error:
            self._warnings.warn("log", f"gradnorm cannot save its history: {error}")
        for fact in self.ledger.entries[known:] if warns else ():
            is_told = self.is_adapted and fact.kind in (
                "nan",
                "batch",
                "spike",
                "layer",
                "overflow",
            )
            if fact.certain and not is_told:
                self._warnings.warn(fact.kind, f"gradnorm: {self.in_brief(fact)}")

    def _take_up_earlier_run(self, history: History) -> Path | None:
        """After a resume, take the findings and the rates from the log of the steps before."""
        if not self._ring.first_step or self.journal.rank:
            return None
        with suppress(OSError, ValueError):
            if earlier := log.find_earlier_run(self._settings.history_dir, history):  # type: ignore[arg-type]
                path, run = earlier
                self._past = run.lines.last_with_rates(run.history)
                if not self.ledger.entries:
                    self.ledger = Ledger(run.ledger.entries, self.ledger.judged)
                return path
        return None

    def add_fact(self, fact: Finding) -> None:
        """Take one that the history does not show. It goes into the log with the next steps."""
        self._unwritten.add(len(self.ledger.entries))
        self.ledger.entries.append(fact)
        self._log_time = -math.inf
        self._warnings.warn(fact.kind, f"gradnorm: {self.in_brief(fact)}")

    @property
    def log_path(self) -> Path | None:
        return self._writer.path if self._writer else None

    def in_brief(self, finding: Finding, more: str = "") -> str:
        """Return a finding's first sentence, then `more`, and where to find the rest."""
        where = "clipper.explain() says more"
        if folder := self._settings.history_dir:
            where = f"`gradnorm report {shlex.quote(str(folder))}` says more"
        return f"{finding.summary.partition('. ')[0].rstrip('.')}.{more}\n{where}."

    def last_words(self, reason: str) -> str:
        """Write the log, and return the message of the error that ends the run."""
        finding = most_pressing(self.findings())
        lines = [f"{finding}\n{reason}." if finding and finding.ongoing else f"{reason}."]
        if self._writer and self._writer.path:
            folder = shlex.quote(str(self._writer.path.parent))
            lines.append(f"`gradnorm report {folder}` draws the run.")
        elif self._settings.history_dir is None:
            lines.append("With Clipper(..., history_dir=...), the next run keeps a log.")
        return " ".join(lines)

    def flush(self) -> None:
        """Write the steps that the log lacks, before they are lost."""
        is_behind = self._settings.history_dir is not None and self.calls > self._began_at
        if is_behind and os.getpid() == self._process and not is_capturing():
            with suppress(Exception):  # the device may have failed, or Python be shutting down
                self.findings()

    __del__ = flush


@atexit.register
def _flush_all() -> None:
    for diagnosis in list(_logging):
        diagnosis.flush()
        diagnosis.calls = 0  # so that nothing is tried once torch is gone
