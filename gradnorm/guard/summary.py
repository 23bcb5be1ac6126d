"""The few lines that tell, at exit, what `gradnorm run` has done in this process."""

import atexit
import math
import multiprocessing.util
import os
import shlex
import sys
import time
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from ..clipper.clipper import Clipper, parts_of
from ..integrations.patching import all_calls
from ..startup import sitecustomize as startup
from ..tensors import is_capturing
from .dropped import DroppedReads

_SECONDS = 2  # between two notes for the outermost process, in case this one is killed
_FEW_STEPS = 16  # within which only a skip is a fact, so that judging can be spared


@dataclass
class Figures:
    """What one Clipper has done so far."""

    is_guarding: bool
    steps: int = 0
    skips: int = 0
    overflows: int = 0  # of the skips, those that a loss scaler had decided on
    fact: str | None = None  # the first
    time_of_fact: float = math.inf
    log: Path | None = None


def _with_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Summary:
    """Collects the figures of all Clippers that the guard has had.

    Attributes:
        adamw: how many steps of AdamW were taken, by the reason to leave them to torch or None.
    """

    def __init__(self) -> None:
        self.is_guarding = False
        self.clear()

    def clear(self) -> None:
        self.adamw = Counter[str | None]()
        self.figures: list[Figures] = []
        self.tallies: weakref.WeakSet[Tally] = weakref.WeakSet()
        self._notes: list[str] = []
        self._process, self._due, self._rank, self._has_ended = 0, 0.0, startup.rank(), False

    def begin(self) -> None:
        """Make sure that this process, which may be a fork, leaves its summary."""
        if dist.is_available() and dist.is_initialized():
            self._rank = dist.get_rank()
        if self._process != os.getpid():
            self._process, self._has_ended = os.getpid(), False
            atexit.register(self.end)
            # multiprocessing ends its forks without atexit.
            multiprocessing.util.Finalize(None, self.end, exitpriority=0)

    def say(self, note: str) -> None:
        """Tell the user at once, and again at exit."""
        self.begin()
        if note not in self._notes:
            self._notes.append(note)
            if not self._rank:
                print(f"gradnorm: {note}", file=sys.stderr, flush=True)

    def note_if_due(self, *, is_urgent: bool = False) -> None:
        if is_urgent or time.monotonic() > self._due:
            self._due = time.monotonic() + _SECONDS
            self.begin()
            for tally in list(self.tallies):
                tally.update(waits=False)
            if text := self.text():
                startup.leave_summary("" if self._rank else text)

    def end(self) -> None:
        if self._process == os.getpid() and not self._has_ended:
            self._has_ended = True
            for tally in list(self.tallies):
                tally.update(waits=True)
            text = self.text()
            if text and not startup.leave_summary("" if self._rank else text) and not self._rank:
                print(text, end="", file=sys.stderr)

    def text(self) -> str:
        lines = self._guard_lines()
        if all_calls and not self.is_guarding:
            each = ", ".join(f"{name} {count}" for name, count in all_calls.items())
            where = "this process" if startup.is_outermost() else "rank 0"
            lines += [
                f"{_with_count(all_calls.total(), 'call')} reached gradnorm in {where} ({each})"
            ]
        for reason, count in self.adamw.items():
            where = f"torch's own code: {reason}" if reason else "gradnorm's kernel"
            lines.append(f"{_with_count(count, 'step')} of AdamW ran on {where}.")
        return "".join(f"{line}\n" for line in lines)

    def _guard_lines(self) -> list[str]:
        if not (self.figures or self._notes):
            return []
        guarded = [each for each in self.figures if each.is_guarding]
        steps, overflows = sum(x.steps for x in guarded), sum(x.overflows for x in guarded)
        skips = max(0, sum(each.skips for each in guarded) - overflows)
        least = "" if self._has_ended else "at least "  # what a process that is killed has left
        line = f"gradnorm guarded {least}{_with_count(steps, 'step')} and skipped {skips:,}."
        lines = [line if steps else startup.NOTHING_GUARDED, *self._notes]
        lines[0] += f" The loss scaler skipped {overflows:,}." * bool(overflows)
        logged = [each for each in self.figures if each.log]
        first = min(self.figures, key=lambda each: each.time_of_fact, default=Figures(False))
        lines += filter(None, [first.fact])
        if logged:
            log: Path = (first if first.fact and first.log else logged[-1]).log  # type: ignore[assignment]
            path = log.parent if len(logged) == 1 else log
            lines.append(f"`gradnorm report {shlex.quote(str(path))}` draws the run.")
        return lines


class Tally:
    """Reads one Clipper's figures, for the last time when either it or the process ends."""

    def __init__(self, clipper: Clipper, summary: Summary, *, is_guarding: bool) -> None:
        stepper, self._diagnosis = parts_of(clipper)
        self._state, self._summary, self._process = stepper.state, summary, os.getpid()
        self._first_step, self._figures = stepper.state.steps, Figures(is_guarding)
        self._overflows: Tensor | None = None
        self._findings, self.dropped = 0, DroppedReads(self._diagnosis)
        summary.figures.append(self._figures)
        summary.tallies.add(self)

    def after_step(self, overflow: Tensor | None = None) -> None:
        if overflow is not None and not is_capturing():
            count = (overflow != 0).long()
            self._overflows = count if self._overflows is None else self._overflows + count
        known, self._findings = self._findings, len(self._diagnosis.ledger.entries)
        self._summary.note_if_due(is_urgent=self._findings > known or not self._figures.steps)

    def update(self, *, waits: bool) -> None:
        """Without waiting, the figures of a GPU are those that the host has seen so far."""
        if os.getpid() != self._process:
            return
        figures, state = self._figures, self._state
        diagnosis, overflows = self._diagnosis, self._overflows
        figures.steps, figures.skips = state.steps - self._first_step, diagnosis.skips
        if waits and not is_capturing():
            with suppress(Exception):  # the device may have failed, or Python be shutting down
                self.dropped.look(waits=True)
                if (counters := state.read_counters()).skips or figures.steps > _FEW_STEPS:
                    diagnosis.findings()
                else:
                    diagnosis.flush()
                figures.steps, figures.skips = counters.steps - self._first_step, counters.skips
                figures.overflows = 0 if overflows is None else int(overflows)
            self._process = 0
        elif overflows is not None and overflows.is_cpu:
            figures.overflows = int(overflows)
        facts = [x for x in diagnosis.ledger.entries if x.certain and x.step >= self._first_step]
        if facts:
            figures.fact = min(facts, key=lambda each: each.step).summary
            figures.time_of_fact = min(figures.time_of_fact, time.monotonic())
        figures.log = diagnosis.log_path

    def __del__(self) -> None:
        self.update(waits=True)
