"""Connects a Clipper's ring to the diagnosis, without waiting for a GPU on a sound step."""

import shlex
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.structs import Counters
from ..diagnose.autosave import Autosave
from ..diagnose.explain import explain
from ..diagnose.history import History
from ..diagnose.order import BackwardOrder
from ..master.grads import model_weights
from .ring import Ring
from .settings import Settings

_PERIOD = 8  # steps between two copies of a GPU's ring


class _Copy(NamedTuple):
    """On the host, once `done` is."""

    ring: Ring
    counters: Tensor
    done: torch.Event


class Diagnosis:
    def __init__(self, ring: Ring, settings: Settings, named: Mapping[str, Tensor]) -> None:
        self._ring, self._norm_type = ring, settings.norm_type
        weights = zip(named.items(), model_weights(named.values()))
        self._order = BackwardOrder({n: p if half is None else half for (n, p), half in weights})
        self._has_folder = settings.history_dir is not None
        self._autosave = None
        if settings.history_dir is not None and not (dist.is_initialized() and dist.get_rank()):
            self._autosave = Autosave(settings.history_dir, settings.history)
        self.is_busy = True  # whether `after_step` has anything to do
        self._calls = 0
        self.restart(Counters())

    def restart(self, counters: Counters) -> None:
        self._seen = counters
        self._pending: _Copy | None = None
        if self._autosave:
            self._autosave.restart()

    def history(self, counters: Counters, ring: Ring | None = None) -> History:
        """Waits for the device."""
        history = (ring or self._ring).read(counters.steps, self._norm_type)
        return replace(history, backward_order=self._order.names)

    def after_step(self, counters: Tensor, may_sync: bool) -> None:
        self._calls += 1
        # A Clipper that was constructed after backward has the next pass to learn from.
        if self._calls == 2 or (self._calls == 1 and self._order.names):
            self._order.stop()
            self.is_busy = self._autosave is not None
        if self._autosave is None:
            return
        if counters.is_cpu or may_sync:
            self._look(self._ring, Counters(*counters.tolist()))
        elif self._calls % min(_PERIOD, len(self._ring.rows)) == 0:
            self._look_later(counters)

    def _look_later(self, counters: Tensor) -> None:
        """Start a copy to the host, and look at the one that was started the last time."""
        if counters.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        ring, done = copy(self._ring), torch.Event(counters.device)
        ring.rows, on_host = (t.to("cpu", non_blocking=True) for t in (ring.rows, counters))
        done.record(torch.accelerator.current_stream(counters.device))
        previous, self._pending = self._pending, _Copy(ring, on_host, done)
        if previous:
            previous.done.synchronize()  # long done, unless the host is that many steps ahead
            self._look(previous.ring, Counters(*previous.counters.tolist()))

    def _look(self, ring: Ring, counters: Counters) -> None:
        assert self._autosave
        if counters.steps <= self._seen.steps:
            return
        seen, self._seen = self._seen, counters
        totals = ring.total_norms(seen.steps, counters.steps)
        if self._autosave.is_due(counters.steps - 1, totals, skipped=counters.skips > seen.skips):
            self._autosave.look(self.history(counters, ring))

    def give_up(self, counters: Counters, reason: str) -> RuntimeError:
        """Save the history, and make the error that ends the run."""
        history = self.history(counters)
        finding = explain(history)
        finding = finding if finding and finding.ongoing else None
        lines = [f"{finding}\n{reason}." if finding else f"{reason}."]
        if finding and finding.step < finding.last_step:
            lines.append(f"Resume from a checkpoint from before step {finding.step}.")
        if self._autosave and (path := self._autosave.save(history, finding)):
            lines.append(f"`gradnorm report {shlex.quote(str(path))}` draws the last steps.")
        elif not self._has_folder:
            lines.append("With Clipper(..., history_dir=...), the next run saves its last steps.")
        return RuntimeError(" ".join(lines))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pending": None}
